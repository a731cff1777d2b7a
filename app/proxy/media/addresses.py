"""Which addresses media may be fetched from.

The address is checked as each socket is made, so neither a host name nor a redirect can get around the check.
"""

import asyncio
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address
from typing import Any

import aiohttp

from ray_epd.app.proxy.admission.request_budget import RefusedError

Network = IPv4Network | IPv6Network
LOOPBACK: tuple[Network, ...] = (IPv4Network("127.0.0.0/8"), IPv6Network("::1/128"))
_NAT64 = IPv6Network("64:ff9b::/96")
_LOOKUPS_AT_ONCE = 256


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ip_address(host or "").is_loopback
    except ValueError:
        return False


def is_allowed(host: str, networks: Sequence[Network]) -> bool:
    """Whether this IP address is public, or in one of `networks`. IPv4 that is wrapped in IPv6 is judged as IPv4."""
    address = ip_address(host.partition("%")[0])
    if isinstance(address, IPv6Address):
        translated = IPv4Address(int(address) & 0xFFFF_FFFF) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    return (address.is_global and not address.is_multicast) or any(address in network for network in networks)


class _Resolver(aiohttp.abc.AbstractResolver):
    """Resolves host names in a thread pool of its own.

    A DNS lookup cannot be cancelled, so a few slow ones would fill the event loop's default executor, which other work
    needs.
    """

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_LOOKUPS_AT_ONCE, "lookup")

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[aiohttp.abc.ResolveResult]:
        found = await asyncio.get_running_loop().run_in_executor(
            self._threads, socket.getaddrinfo, host, port, family, socket.SOCK_STREAM, 0, socket.AI_ADDRCONFIG
        )
        flags = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV
        return [
            {"hostname": host, "host": str(address[0]), "port": port, "family": kind, "proto": protocol, "flags": flags}
            for kind, _, protocol, _, address in found
        ]

    async def close(self) -> None:
        self._threads.shutdown(wait=False)


def guarded_session(
    networks: Sequence[Network], resolver: aiohttp.abc.AbstractResolver | None = None
) -> aiohttp.ClientSession:
    """Returns a session that raises RefusedError instead of connecting to an address that is not allowed.

    It uses no HTTP proxy, which would hide the real address, and keeps no cookies between users.
    """

    def open_socket(target: Any) -> socket.socket:
        family, kind, protocol, _, (host, *_) = target
        if not is_allowed(host, networks):
            raise RefusedError(HTTPStatus.BAD_REQUEST, "its address is not public; see `limits.media_networks`")
        return socket.socket(family, kind, protocol)

    resolver = resolver or _Resolver()
    # A limit on all connections would let one client's slow URLs hold up the others. `Downloads` limits each request.
    connector = aiohttp.TCPConnector(limit=0, resolver=resolver, socket_factory=open_socket, happy_eyeballs_delay=None)
    return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
