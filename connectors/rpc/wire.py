"""Calls between our processes: msgpack over TCP, with no pickle.

A call stays open until the handler returns, the caller closes it, or the link breaks. The last two cancel the handler.
So a resource that a handler holds in a `with` block is released when its caller leaves or dies, and cannot leak:

    with link.open(Lease(keys, user)) as call:   # the pool holds the entries...
        extents = await call.next(timeout=5)
        ...                                      # ...until here, or until this process dies

A connection starts with the listener's token and one byte that says whether the link is *watched*. Both ends of a
watched link send a heartbeat every second. Each frame after that (see `frames.py`) is (operation, call id, body). There
are two special cases. A large job's request, and a large file, are sent as attachments. And an engine step's plain
outputs, which are those that have only tokens, are sent together in one frame.

While many bytes wait for a peer that reads slowly, new calls, handlers and results wait too, before they are encoded.
Only `reply` cannot wait, so a link breaks if replies pile up past a limit.
"""

import asyncio
import hmac
import itertools
import logging
import math
import secrets
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any, NoReturn, Self, TypeVar, Union, cast

import msgspec

from ray_epd.connectors import messages
from ray_epd.connectors.messages import Address, Message
from ray_epd.connectors.rpc.background import Background
from ray_epd.connectors.rpc.frames import PIECE_BYTES, Backlog, Reader

logger = logging.getLogger(__name__)

NO_REPLY = "no reply in"  # begins the error of a call that has timed out
CALL_TIMEOUT_S = 10.0
ASK_TIMEOUT_S = 2.0
SILENCE_LIMIT_S = 10  # a watched link breaks when its peer has said nothing, or read nothing, for this long

_FULL_BYTES = 16 << 20  # while this much waits for the peer, new calls, handlers and results are held back
_BACKLOG_LIMIT_BYTES = 1 << 30  # the link breaks if more than this waits, not counting the largest message
# The most writes per turn of the event loop. A peer that reads quickly never makes the transport pause, so without this
# limit a large message would block the loop.
_WRITES_PER_TURN = 8
_TOKEN_BYTES = 32
_BULKY_FIELDS: dict[type, str] = {messages.Job: "request", messages.HoldFile: "data"}  # these may be attachments
_ENOUGH = Message()  # wakes `Inbox.drain` when its `take` has returned something true
M = TypeVar("M", bound=Message)


class CallError(Exception):
    """The call failed, timed out, or was answered with something unexpected."""


class LinkError(CallError):
    """The peer is dead or hung."""


class UnreachableError(LinkError):
    """The peer never saw the call."""


class UnknownMessageError(CallError):
    """Raised by a handler for a kind of message that it does not answer."""

    def __init__(self, message: Message) -> None:
        super().__init__(f"this process does not answer {type(message).__name__}")


class CrashError(LinkError):
    """The peer's engine has crashed."""

    def __init__(self, crash: messages.Crashed) -> None:
        super().__init__(f"its engine crashed ({crash.cause})")
        self.crash = crash


@dataclass(frozen=True)
class Caller:
    """What a handler gets beside its message. `reply` sends the caller a message, and leaves the call open."""

    link: "Link"
    reply: Callable[[Message], None]


Handler = Callable[[Message, Caller], Coroutine[Any, Any, Message | None]]


async def until_closed() -> NoReturn:
    """Suspends a handler until its call is closed, so that the handler keeps its resources until then."""
    while True:
        await asyncio.Event().wait()


def expect(kind: type[M], message: Message | None) -> M:
    """Returns the reply if it is of that kind, and fails the call if not."""
    if not isinstance(message, kind):
        if isinstance(message, messages.Crashed):
            raise CrashError(message)
        raise CallError(f"expected {kind.__name__}, got {type(message).__name__}")
    return message


class _Op(IntEnum):
    OPEN = 0  # from the caller, with its message
    CLOSE = 1  # from the caller: cancel the handler
    REPLY = 2  # from the handler; more may follow
    RETURN = 3  # from the handler, with its result; ends the call
    RAISE = 4  # from the handler, with the text of its error; ends the call
    BEAT = 5  # a heartbeat
    OUTPUTS = 6  # from several handlers, a reply each


_DECODER = msgspec.msgpack.Decoder(tuple[_Op, int, Union[(*messages.ALL, str, None)]])  # type: ignore[valid-type]


class Inbox:
    """A queue of messages, which ends with None or with an error."""

    def __init__(self) -> None:
        self._items: asyncio.Queue[Message | Exception | None] = asyncio.Queue()
        self._take: Callable[[Message], object] | None = None

    def put(self, item: Message | Exception | None) -> None:
        """Adds a message, or ends the queue with None or an error. During a `drain`, messages go straight to `take`."""
        if self._take is not None and isinstance(item, Message):
            try:
                if not self._take(item):
                    return
                item = _ENOUGH
            except Exception as error:
                item = error
        self._take = None
        self._items.put_nowait(item)

    async def next(self, timeout: float | None = CALL_TIMEOUT_S) -> Message | None:
        """Returns the next message. Once the queue has ended, returns None or raises the error that ended it.

        Raises CallError if nothing comes within `timeout` seconds. A timeout does not close a `Call`.
        """
        item = await (self._items.get() if timeout is None else self._get_within(timeout))
        if isinstance(item, Message):
            return item
        self._items.put_nowait(item)
        if item is not None:
            raise item
        return None

    async def _get_within(self, timeout: float) -> Message | Exception | None:
        """Returns the next item. Waits a second at a time, so that our own stall is not blamed on the peer."""
        for waited in range(math.ceil(timeout)):
            with suppress(TimeoutError):
                async with asyncio.timeout(min(1, timeout - waited)):
                    return await self._items.get()
        if self._items.empty():
            raise CallError(f"{NO_REPLY} {timeout:g} s")
        return self._items.get_nowait()

    async def drain(self, take: Callable[[Message], object]) -> None:
        """Passes each message to `take` as it arrives, with no switch of tasks, until `take` returns something true.

        Raises what `take` raises, or the error that ends the queue. Raises CallError if the queue ends with None first.
        """
        earlier = [self._items.get_nowait() for _ in range(self._items.qsize())]
        self._take = take
        try:
            for item in earlier:
                self.put(item)
            if await self.next(timeout=None) is not _ENOUGH:
                raise CallError("the replies ended early")
        finally:
            self._take = None


class Call(Inbox):
    """The caller's end of a call. It receives the handler's replies, and then the handler's result.

    Leaving the `with` block closes it, and closing twice is harmless. Closing does not wait for the handler, which may
    still be running when `close` returns.
    """

    def __init__(self, close: Callable[[], None]) -> None:
        super().__init__()
        self.close = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Link(asyncio.Protocol):
    """One connection, on which either side may call. Small messages from one event loop turn share a write."""

    def __init__(self, handler: Handler | None, token: str, *, dialing: bool, watched: bool = True) -> None:
        self._handler = handler
        self._token = token.encode()
        self._greeted = dialing  # the listening end takes no frame before it has seen the token
        self._watched = watched
        self._loop = asyncio.get_running_loop()
        self._greeting = b""
        self._reader = Reader(self._take_frame)
        self._outputs = messages.Outputs([], [])  # replies that are not yet in the backlog
        self._backlog = Backlog()
        self._unopened: dict[int, Message] = {}  # calls that wait for room in the backlog
        self._has_room = asyncio.Event()
        self._paused = False  # the transport takes no more until the peer has read some
        self._ids = itertools.count()
        self._calls: dict[int, Call] = {}  # our open calls to the peer
        self._served: dict[int, asyncio.Task[None]] = {}  # the handlers of the peer's open calls to us
        self._running = Background()  # those handlers, and the cancelled ones that are still cleaning up
        self._silent_s = self._paused_s = 0
        self.closed = asyncio.Event()

    def open(self, message: Message) -> Call:
        """Starts a call without waiting; the caller must close it. On a closed link, its `next` raises LinkError."""
        call_id = next(self._ids)
        call = Call(partial(self._close_call, call_id))
        if self.closed.is_set():
            call.put(LinkError("the link is closed"))
        elif self._unopened or self._is_full():
            self._calls[call_id], self._unopened[call_id] = call, message
        else:
            self._send(_Op.OPEN, call_id, message)
            self._calls[call_id] = call
        return call

    async def call(self, message: Message, timeout: float | None = CALL_TIMEOUT_S) -> Message | None:
        """Returns a call's first reply, or its result, and closes it. Use `open` if the call is to hold something."""
        with self.open(message) as call:
            return await call.next(timeout)

    def close(self) -> None:
        """Breaks the link, and drops what is unsent. Open calls fail, and the handlers on both ends are cancelled."""
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self._greeted:
            self._transport.write(self._token + bytes([self._watched]))
        self._loop.call_later(1, self._tick)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()
        self._backlog = Backlog()
        self._unopened.clear()
        while self._calls:
            self._calls.popitem()[1].put(LinkError("the link broke"))
        while self._served:
            self._served.popitem()[1].cancel()

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused, self._paused_s = False, 0
        self._loop.call_soon(self._flush)

    def data_received(self, data: bytes) -> None:
        if not self._greeted:
            data = self._greeting = self._greeting + data
            if len(data) <= _TOKEN_BYTES:
                return
            if not hmac.compare_digest(data[:_TOKEN_BYTES], self._token):
                self.close()
                return
            self._greeted, self._greeting, self._watched = True, b"", bool(data[_TOKEN_BYTES])
            data = data[_TOKEN_BYTES + 1 :]
        self._silent_s = 0
        self._reader.feed(data)

    def _take_frame(self, frame: bytearray, attachments: list[memoryview]) -> None:
        op, call_id, body = _DECODER.decode(frame)
        if isinstance(body, messages.Outputs):
            for call, output in zip(map(self._calls.get, body.calls), body.outputs, strict=True):
                if call is not None:
                    call.put(output)
        elif attachments and isinstance(body, Message):
            self._dispatch(op, call_id, msgspec.structs.replace(body, **{_BULKY_FIELDS[type(body)]: attachments}))
        else:
            self._dispatch(op, call_id, body)

    def _dispatch(self, op: _Op, call_id: int, body: Any) -> None:
        if op is _Op.OPEN:
            self._served[call_id] = self._running.start(self._serve(call_id, body))
        elif op is _Op.CLOSE:
            if served := self._served.pop(call_id, None):
                served.cancel()
        elif op is not _Op.BEAT and (call := self._calls.get(call_id)):
            call.put(CallError(body) if op is _Op.RAISE else body)
            if op is not _Op.REPLY:
                call.put(None)
                del self._calls[call_id]

    async def _serve(self, call_id: int, message: Message) -> None:
        try:
            if self._handler is None:
                raise CallError("this end of the link takes no calls")
            await self._room()
            result = await self._handler(message, Caller(self, partial(self._reply, call_id)))
            await self._room()
            self._send(_Op.RETURN, call_id, result)
        except Exception as error:
            if not isinstance(error, CallError):
                logger.exception("%s failed", type(message).__name__)
            self._send(_Op.RAISE, call_id, f"{type(error).__name__}: {error}")
        finally:
            self._served.pop(call_id, None)

    def _close_call(self, call_id: int) -> None:
        if call := self._calls.pop(call_id, None):
            call.put(None)
            if self._unopened.pop(call_id, None) is None:
                self._send(_Op.CLOSE, call_id)

    def _is_full(self) -> bool:
        return self._backlog.size >= _FULL_BYTES

    async def _room(self) -> None:
        """Waits until the backlog is no longer full."""
        while self._is_full():
            self._has_room.clear()
            await self._has_room.wait()

    def _reply(self, call_id: int, message: Message) -> None:
        """Sends a reply. Plain outputs, which carry every token, are batched per turn of the event loop."""
        if type(message) is not messages.Output or message.frames:
            return self._send(_Op.REPLY, call_id, message)
        if not self._outputs.calls:
            self._loop.call_soon(self._flush)
        self._outputs.calls.append(call_id)
        return self._outputs.outputs.append(message)

    def _send_outputs(self) -> None:
        if (gathered := self._outputs).calls:
            self._outputs = messages.Outputs([], [])
            self._add_frame(_Op.OUTPUTS, 0, gathered)

    def _send(self, op: _Op, call_id: int = 0, body: Message | str | None = None) -> None:
        if not self._backlog.size:
            self._loop.call_soon(self._flush)
        self._send_outputs()  # the batched outputs came first, so they must be sent first
        self._add_frame(op, call_id, body)

    def _add_frame(self, op: _Op, call_id: int, body: Message | str | None) -> None:
        if self._transport.is_closing():
            return
        attachments: list[memoryview] = []
        if isinstance(body, Message) and (field := _BULKY_FIELDS.get(type(body))):
            parts = getattr(body, field)
            if sum(memoryview(part).nbytes for part in parts) >= PIECE_BYTES:
                attachments = [memoryview(part).cast("B") for part in parts]
                body = msgspec.structs.replace(body, **{field: []})
        self._backlog.add(msgspec.msgpack.encode((op, call_id, body)), attachments)
        if self._backlog.size - self._backlog.largest > _BACKLOG_LIMIT_BYTES:
            self._give_up()

    def _flush(self) -> None:
        self._send_outputs()
        writes = 0
        while self._backlog.size and not self._paused and not self._transport.is_closing():
            if (writes := writes + 1) > _WRITES_PER_TURN:
                self._loop.call_soon(self._flush)
                break
            self._transport.write(self._backlog.take())
        if not self._is_full():
            self._has_room.set()
            self._open_waiting()

    def _open_waiting(self) -> None:
        while self._unopened and not self._is_full():
            call_id = next(iter(self._unopened))
            try:
                self._send(_Op.OPEN, call_id, self._unopened.pop(call_id))
            except Exception as error:  # it cannot be encoded, which `open` would have raised
                self._calls.pop(call_id).put(error)

    def _give_up(self) -> None:
        logger.warning("Closing a link whose peer does not read; %d bytes wait for it", self._backlog.size)
        self.close()

    def _tick(self) -> None:
        """Sends a heartbeat each second, and breaks the link if the peer has been silent or not read for too long.

        It counts ticks and not seconds, so that a stall of our own is not blamed on the peer.
        """
        if self.closed.is_set() or not self._watched:
            return
        self._silent_s += 1
        if self._silent_s > SILENCE_LIMIT_S:
            self.close()
            return
        self._paused_s += self._paused
        if self._paused_s > SILENCE_LIMIT_S:
            self._give_up()
            return
        if self._greeted:
            self._send(_Op.BEAT)
        self._loop.call_later(1, self._tick)


async def listen(host: str, handler: Handler) -> Address:
    """Serves on a free port for as long as the event loop runs."""
    token = secrets.token_hex(_TOKEN_BYTES // 2)
    server = await asyncio.get_running_loop().create_server(lambda: Link(handler, token, dialing=False), host, 0)
    return Address(host, server.sockets[0].getsockname()[1], token)


async def dial(address: Address, handler: Handler | None = None, *, watched: bool = True) -> Link:
    """Connects, or raises UnreachableError. `handler` answers the calls that the peer makes over this link.

    A link that is not `watched` does not break when the peer is silent, so its calls keep their resources in a stall.
    """
    try:
        async with asyncio.timeout(CALL_TIMEOUT_S):
            _, link = await asyncio.get_running_loop().create_connection(
                lambda: Link(handler, address.token, dialing=True, watched=watched), address.host, address.port
            )
    except OSError as error:
        raise UnreachableError(f"cannot reach {address}: {error!r}") from None
    return link


class Peers:
    """One link to each address, dialed on first use and again after it breaks."""

    def __init__(self, *, watched: bool = True) -> None:
        self._watched = watched
        self._links: dict[Address, Link] = {}
        self._dialing: dict[Address, asyncio.Task[Link | UnreachableError]] = {}

    async def link(self, address: Address) -> Link:
        if (link := self._links.get(address)) and not link.closed.is_set():
            return link
        if address not in self._dialing:  # callers share one dial, since a burst of dials would overrun the listener
            self._dialing[address] = asyncio.create_task(self._dial(address))
        if isinstance(dialed := await asyncio.shield(self._dialing[address]), UnreachableError):
            raise UnreachableError(*dialed.args)
        return dialed

    async def _dial(self, address: Address) -> Link | UnreachableError:
        """Dials an address, and returns any error instead of raising it.

        All callers may have been cancelled meanwhile, and asyncio would then log an exception that nobody retrieved.
        """
        try:
            link = await dial(address, watched=self._watched)
        except UnreachableError as error:
            return error
        finally:
            del self._dialing[address]
        self._links = {known: other for known, other in self._links.items() if not other.closed.is_set()}
        self._links[address] = link
        return link

    async def open(self, address: Address, message: Message) -> Call:
        return (await self.link(address)).open(message)

    async def call(self, address: Address, message: Message, timeout: float = CALL_TIMEOUT_S) -> Message | None:
        return await (await self.link(address)).call(message, timeout)

    async def ask(self, address: Address | None, message: Message) -> Message | None:
        """Like `call`, but returns None on any failure or after ASK_TIMEOUT_S.

        This keeps one hung process from blocking a status request.
        """
        with suppress(CallError, TimeoutError):
            async with asyncio.timeout(ASK_TIMEOUT_S):
                return await self.call(address, message) if address else None
        return None

    def drop(self, address: Address) -> None:
        """Fails every call that is open to this address."""
        if link := self._links.pop(address, None):
            link.close()
