"""Downloads media with vLLM's timeouts and retries.

Unlike vLLM, it charges each download's memory to the request, and keeps URLs out of error messages.
"""

import asyncio
import time
from functools import partial
from http import HTTPStatus

import aiohttp
from vllm.connections import HTTPConnection, _async_retry, _is_retryable

from ray_epd.app.proxy.admission.request_budget import RefusedError, current_exchange, too_large

_AT_ONCE = 8  # concurrent downloads per conversation, so that no conversation waits for another's connections
_COPIES = 2  # copies of a download in memory: the buffer that it arrives in, and the bytes made from that


class _TransientError(RefusedError, ConnectionError):
    """A refusal that is worth another try. vLLM retries after any ConnectionError, and logs its text."""


class Downloads(HTTPConnection):
    """The downloads of one conversation."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        super().__init__()
        self._session = session
        self._slots = asyncio.Semaphore(_AT_ONCE)

    def get_sync_client(self) -> None:
        raise RefusedError(HTTPStatus.BAD_REQUEST, "This route takes media only as data URLs.")

    async def get_async_client(self) -> aiohttp.ClientSession:
        return self._session

    async def async_get_bytes(
        self,
        url: str,
        *,
        timeout: float,
        allow_redirects: bool,
        max_bytes: int | None,
        request_budget: object = None,
        deadline: float | None = None,
    ) -> bytes:
        """Downloads one item, or raises RefusedError.

        `timeout` is for the first try. `deadline` ends all tries, and is a time of `time.monotonic`. `request_budget`
        is not used: `limits.body_size` and `limits.memory` take the place of vLLM's limits on a request's downloads.
        """
        exchange, reserved = current_exchange.get(), 0
        body_size = exchange.limits.body_size

        def make_room(size: int) -> None:
            """Reserves memory for `size` bytes in all. A retry uses what the earlier tries have reserved."""
            nonlocal reserved
            if max_bytes and max_bytes < min(size, body_size):
                reason = f"its size is over vLLM's limit for a download of this kind, which is {max_bytes}."
                raise RefusedError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, reason)
            if size > body_size:
                raise too_large("its size", "body_size", body_size)
            if size > reserved:
                exchange.reserve(_COPIES * (size - reserved))
                reserved = size

        request = partial(self.get_async_response, url, allow_redirects=allow_redirects)

        async def attempt(*, url: str, timeout: float, deadline: float | None) -> bytes:
            """vLLM's retry loop logs `url`, and has already shortened `timeout` to meet `deadline`."""
            data = bytearray()
            try:
                async with await request(timeout=timeout) as reply:
                    reply.raise_for_status()
                    async for chunk in reply.content.iter_any():
                        make_room(len(data) + len(chunk))
                        data += chunk
            except (aiohttp.ClientError, OSError, ValueError) as error:
                raise _without_url(error) from None
            return bytes(data)

        queued_at = time.monotonic()
        async with self._slots:
            if deadline is not None:  # the wait for a slot is ours, so it does not count against the item
                deadline += time.monotonic() - queued_at
            # vLLM would restate either of these errors, and add the URL.
            try:
                data: bytes = await _async_retry(attempt)(url="a media item", timeout=timeout, deadline=deadline)
            except _TransientError as error:
                raise RefusedError(error.status, str(error)) from None
            except ValueError:  # only the deadline's, since `attempt` restates all others
                raise RefusedError(HTTPStatus.UNPROCESSABLE_ENTITY, "its URL cannot be fetched in time") from None
        return data


def _without_url(error: Exception) -> RefusedError:
    """Restates a download's error without the URL, which may hold a signature or a password."""
    problem = f"its URL cannot be fetched ({type(error).__name__})"
    if isinstance(error, aiohttp.ClientResponseError) and error.status:
        problem = f"its URL answers with HTTP {error.status}"
    return (_TransientError if _is_retryable(error) else RefusedError)(HTTPStatus.UNPROCESSABLE_ENTITY, problem)
