"""The point-to-point transport: it pairs two ranks on demand, and one rank sends the bytes that the other asks for.

The request goes over our RPC link (see `connectors/messages/p2p.py`), and the bytes over the pair's Channel. NCCL, HCCL
and gloo touch only a staging buffer, never the cache. So a read that has ended, in whatever way, writes nothing more to
its targets.
"""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar
from uuid import uuid4
from weakref import WeakValueDictionary

import msgspec
import numpy as np
import torch

from ray_epd.connectors import messages as m
from ray_epd.connectors.device.memory import Memory
from ray_epd.connectors.device.streams import SideStream
from ray_epd.connectors.layout.copies import Copies, TransferError
from ray_epd.connectors.rpc import wire
from ray_epd.connectors.rpc.background import Background
from ray_epd.connectors.transports import collectives, p2p_channel
from ray_epd.connectors.transports.p2p_channel import Staging

T = TypeVar("T")

_SLOTS = 2  # staging slots for each direction, so that one slow peer does not stop the others
_CONNECT_LIMIT_S = 90.0


class _End:
    """One end of a channel, and the thread that uses it."""

    channel: p2p_channel.Channel

    def __init__(self, side: SideStream) -> None:
        self.name = uuid4().hex
        self._thread = side.thread()

    async def connect(self, store: Callable[[], Any], name: str, end: int, host: str, staging: Staging) -> None:
        """Makes the channel, or raises TransferError after `_CONNECT_LIMIT_S`.

        NCCL waits for ever for a peer that dies while connecting. The thread then leaks, but it holds no staging slot.
        """

        def connect() -> None:
            self.channel = p2p_channel.Channel(store(), name, end, host, staging)

        try:
            await asyncio.wait_for(asyncio.wrap_future(self._thread.submit(connect)), _CONNECT_LIMIT_S)
        except (TimeoutError, RuntimeError) as error:
            raise TransferError(f"p2p could not connect: {str(error) or 'the peer did not answer'}") from None

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        """Runs `function` on this end's thread. Even if cancelled, it waits for `function`, which may touch memory."""
        work = asyncio.wrap_future(self._thread.submit(function, *args))
        try:
            return await asyncio.shield(work)
        finally:
            await asyncio.gather(work, return_exceptions=True)

    def close(self) -> None:
        """Returns at once. The channel closes when the thread has finished its earlier work."""

        def close() -> None:
            if hasattr(self, "channel"):  # checked on the thread: a `connect` that timed out may succeed later
                self.channel.close()

        self._thread.submit(close)
        self._thread.shutdown(wait=False)


class P2P:
    name = "p2p"
    endpoint: str

    def __init__(self, host: str, cache: Memory, buffer: torch.Tensor) -> None:
        """Call it on the model's thread, after vLLM has made its process groups. `buffer` is cut into staging slots."""
        collectives.prepare(cache.device)
        self._host, self._cache, self._side = host, cache, SideStream(cache.device)
        self._outgoing, self._incoming = (Staging(half, _SLOTS) for half in buffer.chunk(2))
        self._senders: dict[str, _End] = {}  # by the name of the pair
        self._receivers: dict[str, tuple[_End, wire.Link]] = {}  # by the sender's endpoint
        self._peer_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._watchers = Background()

    async def listen(self) -> None:
        """Starts to answer other ranks, and sets `endpoint`."""
        self.endpoint = msgspec.json.encode(await wire.listen(self._host, self._handle)).decode()

    async def read(self, endpoint: str, copies: Copies, into: Memory | None = None) -> None:
        """Copies from the peer's cache to ours, or to `into`, and returns when all targets are written.

        Reads from one peer go one at a time. After a failure, the next read opens a new channel.
        """
        async with self._peer_locks.setdefault(endpoint, asyncio.Lock()):
            end, link = self._receivers.get(endpoint) or await self._pair(endpoint)
            try:
                with link.open(m.Send(end.name, copies.source.tobytes(), copies.size.tobytes())) as sent:
                    await end.run(end.channel.receive, into or self._cache, copies)
                    await sent.next()
            except Exception as error:
                self._receivers.pop(endpoint, None)
                link.close()
                raise TransferError(f"p2p could not read: {error}") from None

    async def settled(self, copies: Copies) -> None:
        """Returns at once, since a read that has ended writes nothing more."""

    async def _pair(self, endpoint: str) -> tuple[_End, wire.Link]:
        """Opens a channel from the rank at `endpoint` to this one. It lasts as long as the returned link."""
        address, end = msgspec.json.decode(endpoint, type=m.Address), _End(self._side)
        with ExitStack() as undo:
            undo.callback(end.close)
            link = await wire.dial(address)
            undo.callback(link.close)
            pairing = link.open(m.Pair(end.name))  # stays open for as long as the link
            meet = wire.expect(m.Meet, await pairing.next())
            store = partial(p2p_channel.join_store, address.host, meet.port)
            await end.connect(store, end.name, p2p_channel.RECEIVER, self._host, self._incoming)
            wire.expect(m.Paired, await pairing.next())
            undo.pop_all()
        self._receivers[endpoint] = (end, link)
        self._watchers.start(self._unpair_with_link(endpoint, end, link))
        return end, link

    async def _unpair_with_link(self, endpoint: str, end: _End, link: wire.Link) -> None:
        await link.closed.wait()
        if self._receivers.get(endpoint) == (end, link):
            del self._receivers[endpoint]
        end.close()

    async def _handle(self, message: m.Message, caller: wire.Caller) -> None:
        """The sender's side of `_pair` and `read`."""
        match message:
            case m.Pair(name=name):
                store, end = p2p_channel.host_store(self._host), _End(self._side)
                try:
                    caller.reply(m.Meet(store.port))
                    await end.connect(lambda: store, name, p2p_channel.SENDER, self._host, self._outgoing)
                    self._senders[name] = end
                    caller.reply(m.Paired())
                    await wire.until_closed()
                finally:
                    self._senders.pop(name, None)
                    end.close()
            case m.Send(pair=name, addresses=addresses, sizes=sizes):
                end, source = self._senders[name], np.frombuffer(addresses, np.int64)
                pieces = Copies(source, source, np.frombuffer(sizes, np.int64))  # a send ignores the targets
                try:
                    await end.run(end.channel.send, self._cache, pieces)
                except TransferError:
                    caller.link.close()  # ends the pair on both sides
            case _:
                raise wire.UnknownMessageError(message)
