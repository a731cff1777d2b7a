"""The encode stage: gets each media item of a request into a pool, and keeps it leased there.

An item that is in no pool in the end travels as pixels, and the worker that needs it encodes it.
"""

import asyncio
from collections.abc import Collection
from contextlib import ExitStack, suppress
from typing import NamedTuple
from uuid import uuid4
from zlib import crc32

from ray_epd.app.observe.trace import Trace
from ray_epd.app.pipeline.dispatch import Dispatcher
from ray_epd.app.pipeline.errors import blaming
from ray_epd.app.pipeline.quarantine import Case
from ray_epd.app.pipeline.request import Request
from ray_epd.app.routing.policy import choose_encoder
from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.engine_limits import Item
from ray_epd.connectors.rpc.wire import Call, CallError, expect

_CLAIM_WAIT_S = 300.0  # after this, encoding an item twice is better than waiting for whoever claimed it


class _OpenClaim(NamedTuple):
    """Our turn to encode one item. Others who want it wait until the call is closed."""

    connector: m.Address  # the one that keeps the queue for this key
    call: Call


class Media:
    """One attempt's media. Its leases last until `held` closes, and its claims at most that long."""

    def __init__(
        self, dispatcher: Dispatcher, request: Request, case: Case, trace: Trace, held: ExitStack, attempt: str
    ) -> None:
        self._case, self._attempt = case, attempt
        self._dispatcher, self._request, self._trace, self._held = dispatcher, request, trace, held
        self._membership = dispatcher.membership
        self._claims: dict[str, _OpenClaim] = {}
        self.pooled: dict[str, m.Address] = {}  # the keys that we have leased, and in which pool

    @property
    def pixels(self) -> list[str]:
        """The keys of the items that must travel as pixels, since no pool holds their embedding for us."""
        return [key for key in self._request.media if key not in self.pooled]

    async def gather(self, use_encoders: bool, cached: int, avoid: Collection[str]) -> None:
        """Leases each item's embedding, and first has it computed, by an encoder not in `avoid`, if no pool has it.

        Items within the first `cached` tokens are not encoded, since the worker has their KV. They travel as pixels,
        in case it has lost that KV by then.
        """
        encodes: list[asyncio.Task[None]] = []
        try:
            for key, item in sorted(self._request.media.items()):  # one order for all, so that claims cannot deadlock
                if await self._claim(key) or item.stop <= cached:
                    self._trace.media_reused += 1
                elif use_encoders:
                    encodes.append(asyncio.create_task(self._encode(item, avoid)))
                    if self._case.trial:  # one at a time, or each item could crash an encoder of its own
                        await encodes[-1]
            await asyncio.gather(*encodes)
        finally:  # not a TaskGroup: when a child fails just as the client leaves, that swallows the cancellation
            for encode in encodes:
                encode.cancel()

    async def published(self, worker: m.Member, published: m.Published) -> None:
        """Leases what a worker has stored. Call it before closing that job, which keeps the entries until then."""
        self._trace.media_encoded += len(published.sizes)
        if pool := self._membership.pool_of(worker):
            for key in published.sizes:
                await self._lease(key, pool)

    def stop_claiming(self) -> None:
        """Lets those who wait for our items go on, also for the items that never reached a pool."""
        while self._claims:
            _, claim = self._claims.popitem()
            claim.call.close()

    def lose(self, keys: tuple[str, ...]) -> None:
        """A worker could not get these embeddings, so from now on they travel as pixels."""
        for key in keys:
            self.pooled.pop(key, None)
        self._trace.recomputes += len(keys)

    async def _claim(self, key: str) -> bool:
        """Waits for whoever is encoding the item, and returns whether a pool has it and we have leased it.

        If not, we keep the claim, and others who want the item wait for us.
        """
        connectors = self._membership.members.connectors
        if not connectors:
            return False
        # Every proxy picks the same connector for a key, and few keys move when nodes come and go.
        home = max(connectors, key=lambda connector: crc32((connector.node + key).encode())).address
        with suppress(CallError):
            claim = self._held.enter_context(await self._membership.peers.open(home, m.Claim(key)))
            self._claims[key] = _OpenClaim(home, claim)
            # The last claimant says where it put the item, which our cache index may not have heard yet.
            announced = expect(m.Claimed, await claim.next(_CLAIM_WAIT_S)).pool
            pools = [c.address for c in connectors if c.address == announced] + self._membership.view.pools_with(key)
            for pool in dict.fromkeys(pools):
                if await self._lease(key, pool):
                    return True
        return False

    async def _lease(self, key: str, pool: m.Address) -> bool:
        """Returns whether the pool has the embedding. If so, tells those who wait for our claim, and ends it."""
        peers = self._membership.peers
        with suppress(CallError):
            lease = self._held.enter_context(await peers.open(pool, m.Lease((key,), self._attempt)))
            if not expect(m.Extents, await lease.next()).found:
                return False
            self.pooled[key] = pool
            if claim := self._claims.pop(key, None):
                with claim.call:
                    await peers.call(claim.connector, m.Announce(key, pool))
        return key in self.pooled

    async def _encode(self, item: Item, avoid: Collection[str]) -> None:
        """Has an encoder put the item into its pool, and leases it. Without a ready encoder, it does nothing."""
        if (chosen := choose_encoder(item, self._membership.view.snapshot(avoid))) is None:
            return
        encoder, key, tokens = chosen.member, item.key, item.stop - item.start
        name = uuid4().hex  # a fresh one, so that the encoder's own cache cannot hide the item from the pool
        job = m.Job(
            id=name,
            stage="encoder",
            request=self._request.for_encoder(key, name),
            pool=self._membership.pool_of(encoder),
            publish={name: key},
            attempt=self._attempt,
            tokens=tokens,
        )
        with (
            blaming(encoder),
            ExitStack() as held,
            self._membership.view.booked(chosen, tokens=tokens, jobs=1),
            self._trace.stage("encode", encoder.id) as stage,
        ):
            call = await self._dispatcher.open(held, encoder, self._case.stamped(job))
            published = expect(m.Published, await call.next(timeout=None))
            stage.bytes = sum(published.sizes.values())
            await self.published(encoder, published)
        if key not in self.pooled:
            self._trace.recomputes += 1
        elif encoder.id not in self._trace.route.encode:
            self._trace.route.encode.append(encoder.id)
