"""Receives a request's body within the gateway's limits, and reads its fields without stalling other streams."""

import asyncio
import json
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from http import HTTPStatus

from starlette.requests import Request

from ray_epd.app.gateway import fields
from ray_epd.app.proxy.admission import upload
from ray_epd.app.proxy.admission.request_budget import RefusedError
from ray_epd.configs.platform.gateway import GatewayConfig

_UPLOAD_TIMEOUT_S = 20
# Python's JSON parser holds the GIL, so a thread would not protect the event loop. A body within both of these bounds
# takes it milliseconds. Any other is parsed in a child process.
_INLINE_BYTES = 4 << 20
_INLINE_COMMAS = 20_000
_CHILDREN = 2
_CHILD_TIMEOUT_S = 60
_LONGEST_CONTENT_TYPE = 1024


class Bodies:
    def __init__(self, config: GatewayConfig) -> None:
        self._config, self._held_bytes = config, 0
        self._threads = ThreadPoolExecutor(_CHILDREN, "gateway-body")

    @asynccontextmanager
    async def received(self, request: Request) -> AsyncIterator[list[bytes]]:
        """Yields the body in chunks, which count against `memory` until the block ends. Raises RefusedError."""
        chunks, size = list[bytes](), 0
        if (declared := request.headers.get("content-length", "")).isdecimal():
            self._check_size(int(declared))
        try:
            async for chunk in upload.chunks(request, _UPLOAD_TIMEOUT_S):
                size += len(chunk)
                self._held_bytes += len(chunk)
                self._check_size(size)
                if self._held_bytes > self._config.memory:
                    problem = "The requests in the gateway fill its `memory`; try again in a moment."
                    raise RefusedError(HTTPStatus.TOO_MANY_REQUESTS, problem)
                if chunk:
                    chunks.append(chunk)
            yield chunks
        finally:
            self._held_bytes -= size

    async def read_fields(self, chunks: Sequence[bytes], content_type: str) -> fields.RoutingFields:
        content_type, loop = content_type[:_LONGEST_CONTENT_TYPE], asyncio.get_running_loop()
        if sum(map(len, chunks)) <= _INLINE_BYTES:
            body = b"".join(chunks)
            if fields.is_form(body, content_type):  # this parser is written in Python, so it shares the GIL
                return await loop.run_in_executor(self._threads, fields.read, body, content_type)
            if body.count(b",") <= _INLINE_COMMAS:
                return fields.read(body, content_type)
        return await loop.run_in_executor(self._threads, _read_in_child, chunks, content_type)

    def _check_size(self, size: int) -> None:
        if size > self._config.body_size:
            problem = f"The body is over the gateway's `body_size`, which is {self._config.body_size}."
            raise RefusedError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, problem)


def _read_in_child(chunks: Sequence[bytes], content_type: str) -> fields.RoutingFields:
    command = [sys.executable, "-P", fields.__file__, content_type]
    try:
        with os.fdopen(os.memfd_create("body"), "w+b") as file:
            file.writelines(chunks)
            file.seek(0)
            printed = subprocess.check_output(command, stdin=file, timeout=_CHILD_TIMEOUT_S)
    except (OSError, subprocess.SubprocessError) as error:
        problem = f"The gateway could not read the body ({type(error).__name__}); try again."
        raise RefusedError(HTTPStatus.SERVICE_UNAVAILABLE, problem) from error
    return fields.RoutingFields(*json.loads(printed))
