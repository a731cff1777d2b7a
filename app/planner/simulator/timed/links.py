"""Calls between simulated processes: the interface of `connectors/rpc/wire.py`, without latency or serialisation."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, cast

from ray_epd.app.planner.simulator.clock import VirtualLoop
from ray_epd.connectors.messages import Address, Message
from ray_epd.connectors.rpc.wire import Call, Caller, Handler, Inbox, Link

# Answers a call that holds no resource directly, which saves a task. Returns None if the handler must run.
Shortcut = Callable[[Message], Message | None]


class _Mailbox:
    """A faster replacement for `asyncio.Queue`. It supports one reader, and only the methods that `Inbox` uses."""

    __slots__ = ("items", "reader")

    def __init__(self) -> None:
        self.items: deque[Any] = deque()
        self.reader: asyncio.Future[None] | None = None

    def put_nowait(self, item: object) -> None:
        self.items.append(item)
        if self.reader and not self.reader.done():
            self.reader.set_result(None)

    def get_nowait(self) -> Any:
        return self.items.popleft()

    def qsize(self) -> int:
        return len(self.items)

    async def get(self) -> Any:
        while not self.items:
            self.reader = asyncio.Future()
            await self.reader
        return self.items.popleft()


class DirectCall(Call):
    """A call that never times out, since no simulated process fails. That saves a timer for each wait."""

    def __init__(self) -> None:
        self._items, self._take, self.close = cast(Any, _Mailbox()), None, lambda: None

    def next(self, timeout: float | None = None) -> Coroutine[Any, Any, Message | None]:
        return Inbox.next(self, None)


class DirectLink(Link):
    """Hands each message straight to the peer's handler. An error there is raised in the caller as it is."""

    def __init__(self, peer: Handler, at_once: Shortcut = lambda _: None) -> None:
        super().__init__(None, "", dialing=True, watched=False)
        self._peer, self._at_once = peer, at_once

    def open(self, message: Message) -> Call:
        call = DirectCall()
        if reply := self._at_once(message):
            call.put(reply)
            return call
        call.close = self._running.start(self._answer(message, call)).cancel  # type: ignore[assignment]
        return call

    async def call(self, message: Message, timeout: float | None = None) -> Message | None:
        """Runs the handler in the caller's task, for speed. The handler must return its result, not send replies."""
        return await self._peer(message, Caller(self, _no_reply))

    def close(self) -> None:
        """Does nothing: a simulated worker leaves only when it has no open call."""

    async def _answer(self, message: Message, call: Call) -> None:
        try:
            call.put(await self._peer(message, Caller(self, call.put)))
            call.put(None)
        except Exception as error:
            call.put(error)


def _no_reply(message: Message) -> NoReturn:
    raise RuntimeError(f"{type(message).__name__} is a reply, which needs a call that stays open")


class Network(VirtualLoop):
    """An event loop without sockets. `serve` gives a handler an address, and `wire.dial` links straight to it."""

    def __init__(self) -> None:
        super().__init__()
        self._handlers: list[tuple[Handler, Shortcut]] = []

    def serve(self, node: str, handler: Handler, at_once: Shortcut = lambda _: None) -> Address:
        self._handlers.append((handler, at_once))
        return Address(node, len(self._handlers) - 1, "")

    async def create_connection(self, _: Any, host: str, port: int) -> tuple[None, asyncio.Protocol]:  # type: ignore[override]
        return None, DirectLink(*self._handlers[port])
