"""Opens jobs on workers, and keeps prefill from running far ahead of decode."""

import asyncio
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Protocol
from weakref import WeakValueDictionary

from ray_epd.app.routing.membership import Membership
from ray_epd.app.routing.policy import Demand
from ray_epd.connectors import messages as m
from ray_epd.connectors.layout.prefix_keys import Hashing
from ray_epd.connectors.messages.engine_limits import Item
from ray_epd.connectors.rpc.wire import Call, CallError


class UnservableError(Exception):
    """The request was given up. The message is for the client."""


class WorkerError(Exception):
    def __init__(self, worker: m.Member, cause: CallError) -> None:
        self.worker, self.cause = worker, cause


@contextmanager
def blaming(worker: m.Member) -> Iterator[None]:
    try:
        yield
    except CallError as error:
        raise WorkerError(worker, error) from None


class Request(Protocol):
    """One sequence to generate. Its media items go by key; all but those in `pixels` are sent without their data.

    After tokens were delivered, prefill and decode are asked for what comes after them.
    """

    preamble: int  # tokens of system prompt and tools, if known
    engine: int | None  # the data-parallel rank that the client asked for

    @property
    def media(self) -> Mapping[str, Item]:
        """The items that may travel as embeddings, and where each occurs last."""

    @property
    def demand(self) -> Demand: ...
    @property
    def sent(self) -> int: ...
    @property
    def replayed(self) -> int: ...
    def hashes(self, hashing: Hashing) -> Sequence[str]: ...
    def for_encoder(self, key: str, name: str) -> m.Frames: ...
    def for_prefill(self, pixels: Collection[str]) -> m.Frames: ...
    def for_decode(self, pixels: Collection[str]) -> m.Frames: ...
    def deliver(self, output: m.Output, kv: m.HeldKV | None, worker: m.Member) -> None: ...


class _Window:
    """Tokens that one prefill worker computes or holds for one decode worker."""

    def __init__(self) -> None:
        self._tokens = 0
        self._queue = asyncio.Lock()
        self._shrunk = asyncio.Event()

    async def enter(self, held: ExitStack, tokens: int, limit: int) -> None:
        async with self._queue:
            while self._tokens and self._tokens + tokens > limit:
                self._shrunk.clear()
                await self._shrunk.wait()
            self._tokens += tokens
            held.callback(self._leave, tokens)

    def _leave(self, tokens: int) -> None:
        self._tokens -= tokens
        self._shrunk.set()


class Dispatcher:
    def __init__(self, membership: Membership, proxies: int) -> None:
        self.membership, self._proxies = membership, proxies
        self._windows: WeakValueDictionary[tuple[str, str], _Window] = WeakValueDictionary()

    async def pace(self, held: ExitStack, prefill: m.Member, decode: m.Member, tokens: int) -> None:
        """Half of prefill's cache is shared out, so a decode worker that is full cannot starve the others."""
        share = prefill.kv_tokens // (2 * self._proxies * max(1, len(self.membership.ready("decode"))))
        await self._windows.setdefault((prefill.id, decode.id), _Window()).enter(held, tokens, share)

    async def open(self, held: ExitStack, worker: m.Member, job: m.Job) -> Call:
        assert worker.address is not None
        return held.enter_context(await self.membership.peers.open(worker.address, job))
