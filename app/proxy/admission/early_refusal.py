"""Lets a streaming request be refused with an error status, instead of an error inside a "200 OK" stream.

vLLM sends a stream's "200 OK" before it hands the request to its engine client. But some of our checks need the
request as the engine would get it, so they run only in that client. The start of a stream is therefore held back until
those checks have run. If the request has media files, it is held back until a worker has read those too.
"""

import asyncio
from collections import deque
from contextvars import ContextVar

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from ray_epd.app.proxy.admission.guard import error_response
from ray_epd.app.proxy.admission.request_budget import RefusedError, current_exchange


class HeldStream:
    """Holds back one streaming response until all its sequences have passed their checks, or one is refused."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._held: deque[Message] = deque()
        self._unchecked = 0
        self._has_unread_files, self._files_are_read = False, False
        self._holding, self._sending = True, False
        self._refusal: RefusedError | None = None
        self.errors: list[Exception] = []  # the errors that we gave vLLM to raise
        self._releasing: asyncio.Task[None] | None = None

    @property
    def refused(self) -> bool:
        """Whether a refusal came before anything was sent, so that an error response takes the stream's place."""
        return self._refusal is not None and bool(self._held) and not self._sending

    def announce(self) -> None:
        """Counts one more sequence whose checks the stream must wait for."""
        self._unchecked += 1

    def admit(self) -> None:
        """Notes that a sequence has passed its checks. After the last one, the stream starts in the loop's next turn.

        A refusal that follows in the same turn is therefore still in time.
        """
        self._unchecked -= 1
        self._release_if_checked()

    def await_files(self) -> None:
        """Holds the stream until `files_are_read`. Call before `admit`. All its sequences have the same media."""
        self._has_unread_files = not self._files_are_read

    def files_are_read(self) -> None:
        self._has_unread_files, self._files_are_read = False, True
        self._release_if_checked()

    def _release_if_checked(self) -> None:
        if not (self._unchecked or self._has_unread_files) and self._holding and not self._releasing:
            self._releasing = asyncio.create_task(self._release())

    def refuse(self, refusal: RefusedError) -> None:
        """Marks the request as refused.

        The refusal is also noted in the trace, since a stream that has already begun has the status 200 regardless.
        """
        self._refusal = self._refusal or refusal
        if exchange := current_exchange.get(None):
            exchange.trace.refuse(self._refusal.reason)

    async def send(self, message: Message) -> None:
        if self._holding and (self._held or _starts_stream(message)):
            self._held.append(message)
        else:
            await self._send(message)

    async def finish(self) -> None:
        """Sends what is still held, or the refusal instead. Call once vLLM's application has returned.

        vLLM's own errors keep the status 200, since it puts them inside the stream.
        """
        await (self._releasing or self._release())
        if self._refusal and self.refused:
            response = error_response(self._refusal.status, str(self._refusal))
            others = [header for header in self._held[0]["headers"] if not header[0].startswith(b"content-")]
            await self._send(
                {**self._held[0], "status": response.status_code, "headers": response.raw_headers + others}
            )
            await self._send({"type": "http.response.body", "body": response.body})

    def close(self) -> None:
        """Breaks the reference cycles through the task and the tracebacks, which would keep the request in memory."""
        self._releasing = self._refusal = None
        for error in self.errors:
            error.__traceback__ = None

    async def _release(self) -> None:
        if self._refusal is None:
            self._sending = True
            while self._held:
                await self._send(self._held[0])  # it stays in the queue meanwhile, so that nothing overtakes it
                self._held.popleft()
            self._holding = False


current_stream: ContextVar[HeldStream] = ContextVar("current_stream")


class HoldingStreams:
    """Wraps vLLM's application so that each response passes through a HeldStream, which is `current_stream`."""

    def __init__(self, app: Starlette) -> None:
        self._app, self.state = app, app.state

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        current_stream.set(stream := HeldStream(send))
        try:
            await self._app(scope, receive, stream.send)
        except Exception:
            was_refused = stream.refused  # some routes let the engine's error out of their stream
            await stream.finish()
            if not was_refused:
                raise
        else:
            await stream.finish()
        finally:
            stream.close()


def _starts_stream(message: Message) -> bool:
    is_start = message["type"] == "http.response.start"
    return is_start and Headers(raw=message["headers"]).get("content-type", "").startswith("text/event-stream")
