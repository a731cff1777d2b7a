"""Receives a request's body, with a timeout for clients that stall or send too slowly."""

import asyncio
from collections.abc import AsyncIterator
from http import HTTPStatus

from starlette.requests import Request

from ray_epd.app.proxy.admission.request_budget import RefusedError

_SLOWEST_BYTES_PER_S = 4096


async def chunks(request: Request, timeout_s: float) -> AsyncIterator[bytes]:
    """Yields the body as it arrives. Raises RefusedError if the client stalls or sends too slowly.

    The deadline starts `timeout_s` ahead. Each chunk moves it on by the time that the chunk would take at the slowest
    allowed rate, but never to more than `timeout_s` from now.
    """
    stream, clock = request.stream(), asyncio.get_running_loop().time
    deadline = clock() + timeout_s
    while True:
        try:
            async with asyncio.timeout_at(deadline):
                chunk = await anext(stream, None)
        except TimeoutError:
            problem = f"The body stalled for longer than `limits.upload_timeout_s`, which is {timeout_s:g}."
            raise RefusedError(HTTPStatus.REQUEST_TIMEOUT, problem) from None
        if chunk is None:
            return
        deadline = min(deadline + len(chunk) / _SLOWEST_BYTES_PER_S, clock() + timeout_s)
        yield chunk
