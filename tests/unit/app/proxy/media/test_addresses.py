"""No test here opens a connection: names are resolved by a stub, and sockets are refused before they connect."""

import asyncio
import socket
import threading
from ipaddress import ip_network
from unittest.mock import patch

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Site

from ray_epd.app.proxy.admission.request_budget import Capacity, Exchange, RefusedError
from ray_epd.app.proxy.media import addresses
from ray_epd.configs.schema import LimitsConfig

PRIVATE = ["10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.0.7", "100.64.0.1", "127.0.0.1", "0.0.0.0", "224.0.0.1"]
PRIVATE += ["::1", "::", "fe80::1%eth0", "fd00::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::"]


@pytest.mark.parametrize("host", PRIVATE)
def test_addresses_that_are_not_public_are_refused(host):
    assert not addresses.is_allowed(host, [])


def test_public_addresses_and_configured_networks_are_allowed():
    assert addresses.is_allowed("93.184.216.34", []) and addresses.is_allowed("2606:2800:220:1::1", [])
    assert addresses.is_allowed("::ffff:10.0.0.1", [ip_network("10.0.0.0/8")])
    assert not addresses.is_allowed("192.168.0.1", [ip_network("10.0.0.0/8"), *addresses.LOOPBACK])


def test_a_server_on_all_interfaces_is_not_on_loopback():
    assert [addresses.is_loopback(host) for host in ("127.0.0.1", "::1", "0.0.0.0", None)] == [True, True, False, False]


class Resolver(aiohttp.abc.AbstractResolver):
    async def resolve(self, host, port=0, family=socket.AF_INET):
        return [{"hostname": host, "host": "10.0.0.1", "port": port, "family": socket.AF_INET, "proto": 0, "flags": 0}]

    async def close(self):
        pass


def test_slow_lookups_hold_up_neither_other_lookups_nor_the_loops_threads():
    waiting, released = threading.Semaphore(0), threading.Event()

    def look_up(host, port, *_):
        if host.startswith("slow"):
            waiting.release()
            released.wait()
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", port))]

    async def main():
        async with (
            Site(web.Application(), host="127.0.0.1") as site,
            addresses.guarded_session(addresses.LOOPBACK) as session,
        ):
            with patch.object(socket, "getaddrinfo", look_up):
                slow = asyncio.gather(*(session.get(f"http://slow{n}.test") for n in range(64)), return_exceptions=True)
                try:
                    for _ in range(64):
                        assert await asyncio.wait_for(asyncio.to_thread(waiting.acquire, timeout=60), 60)
                    async with session.get(f"http://quick.test:{site.port}") as reply:
                        assert reply.status == 404
                finally:
                    released.set()
                assert all(isinstance(error, aiohttp.ClientConnectorError) for error in await slow)

    asyncio.run(main())


@pytest.mark.parametrize("redirected", [False, True])
def test_a_name_that_resolves_to_a_private_address_is_refused_before_connecting(redirected):
    async def redirect(_):
        raise web.HTTPFound("http://inside.test/image")

    async def main():
        loop = asyncio.get_running_loop()
        connect = loop.sock_connect

        async def loopback_only(sock, address):
            assert address[0] == "127.0.0.1", "the guard let it through"
            await connect(sock, address)

        app = web.Application()
        app.router.add_get("/", redirect)
        async with (
            Site(app, host="127.0.0.1") as site,
            addresses.guarded_session(addresses.LOOPBACK, Resolver()) as session,
        ):
            with patch.object(loop, "sock_connect", loopback_only), pytest.raises(RefusedError, match="not public"):
                await session.get(site.make_url("/") if redirected else "http://inside.test/image")

    asyncio.run(main())


def refusal(action, **limits):
    async def main():
        capacity = Capacity(LimitsConfig(**limits))
        try:
            with Exchange(capacity) as exchange:
                action(exchange, capacity)
        except RefusedError as error:
            return error.status
        finally:
            assert (capacity.requests, capacity.memory) == (0, 0)
        return None

    return asyncio.run(main())


def test_memory_that_others_hold_means_try_later_and_too_much_for_anyone_means_never():
    def beside_another(exchange, capacity):
        exchange.reserve(60)
        with Exchange(capacity) as other:
            other.reserve(60)

    assert refusal(beside_another, memory=100) == 429
    assert refusal(beside_another, memory=200, requests=1) == 429
    assert refusal(beside_another, memory=50) == 413
    assert refusal(beside_another, memory=200) is None
