"""Opens jobs on workers, and keeps prefill from running far ahead of decode."""

import asyncio
from contextlib import ExitStack
from weakref import WeakValueDictionary

from ray_epd.app.routing.membership import Membership
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import Call


class _Window:
    """Bounds the tokens that one prefill worker computes or holds for one decode worker."""

    def __init__(self) -> None:
        self._tokens = 0
        self._queue = asyncio.Lock()
        self._shrunk = asyncio.Event()

    async def enter(self, held: ExitStack, tokens: int, limit: int) -> None:
        """Waits for room, in order of arrival, and keeps it until `held` closes. An empty window takes any prompt."""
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
        """Waits until prefill may take `tokens` more for this decode worker. They count until `held` closes.

        Prefill holds KV until decode has room for it. Each pair of a proxy and a decode worker gets an equal share of
        half of prefill's cache, so that a decode worker that is full cannot fill prefill and starve the others.
        """
        share = prefill.kv_tokens // (2 * self._proxies * max(1, len(self.membership.ready("decode"))))
        await self._windows.setdefault((prefill.id, decode.id), _Window()).enter(held, tokens, share)

    async def open(self, held: ExitStack, worker: m.Member, job: m.Job) -> Call:
        """Sends the job. It runs until `held` closes."""
        assert worker.address is not None
        return held.enter_context(await self.membership.peers.open(worker.address, job))
