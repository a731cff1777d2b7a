"""Finds a client's API keys, and sends the operator's credentials: the admin key and the proof of a local caller."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Any

import aiohttp
from aiohttp.connector import Connection

from ray_epd.app.proxy.http import local_proof


def find_api_keys(config_keys: Sequence[str] = ()) -> list[str]:
    """Returns the API keys in the order in which to try them: VLLM_API_KEY, those of a config, and EPD_READ_KEY."""
    candidates = [os.environ.get("VLLM_API_KEY"), *config_keys, os.environ.get("EPD_READ_KEY")]
    return [key for key in dict.fromkeys(candidates) if key]


def find_admin_key() -> str | None:
    return os.environ.get("EPD_ADMIN_KEY")


@asynccontextmanager
async def as_operator(
    admin_key: str | None, method: str, url: str, **options: Any
) -> AsyncIterator[aiohttp.ClientResponse]:
    """Like `aiohttp.request`, with the operator's credentials. They go only to `url`, never to a redirect's target."""
    is_first = True

    class WithCredentials(aiohttp.ClientRequest):
        async def send(self, conn: Connection) -> aiohttp.ClientResponse:
            """Adds the credentials after connecting, so that the local proof names the server that receives it."""
            nonlocal is_first
            if is_first and conn.transport:
                if admin_key:
                    self.headers["X-Admin-Key"] = admin_key
                own, server = (conn.transport.get_extra_info(end) for end in ("sockname", "peername"))
                if own and server and local_proof.is_on_this_machine(own[0], server[0]):
                    with suppress(OSError):  # /tmp is read-only; a server that needs the proof will say so
                        self.headers[local_proof.HEADER] = proofs.enter_context(local_proof.offered(server[:2]))
            is_first = False
            return await super().send(conn)

    with ExitStack() as proofs:
        async with (
            aiohttp.ClientSession(request_class=WithCredentials) as session,
            session.request(method, url, **options) as reply,
        ):
            yield reply
