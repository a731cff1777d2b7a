"""The encode stage: gets the embedding of each media item into a pool, and holds a lease on it there.

If an embedding ends up in no pool, the item's pixels go to the worker that needs it, and that worker encodes it.
"""

import asyncio
from collections.abc import Collection
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple
from uuid import uuid4
from zlib import crc32

from msgspec import structs

from ray_epd.app.proxy.observe.trace import Trace
from ray_epd.app.proxy.pipeline.deadline import Deadline
from ray_epd.app.proxy.pipeline.errors import blaming, check_files
from ray_epd.app.proxy.pipeline.holds import Holds
from ray_epd.app.proxy.pipeline.quarantine import QuarantineCheck
from ray_epd.app.proxy.pipeline.request import Request
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.app.proxy.routing.policy import choose_encoder, encodes_sooner
from ray_epd.app.proxy.routing.route import Route, Targets
from ray_epd.connectors import messages as m
from ray_epd.connectors.layout.prefix_keys import embedding_key
from ray_epd.connectors.messages.engine_limits import Item
from ray_epd.connectors.rpc.wire import Call, CallError, Link, expect

_CLAIM_WAIT_S = 300.0  # the longest wait for another request that is encoding an item; then we encode it too
# How long to delay the first encode while the request's other items are being claimed (see `_OpenClaim`). Items are
# claimed in the order of their keys, but should be encoded in prompt order.
_MORE_CLAIMS_S = 0.05


class _OpenClaim(NamedTuple):
    """This request's exclusive right to encode one item. Other requests for the item wait until `call` is closed."""

    connector: m.Address  # the connector that queues all claims for this item
    call: Call


class Media:
    """One attempt's media items, and where the embedding of each is.

    A *lease* keeps an embedding from being evicted from its pool, and lasts until the attempt ends. A *claim* is the
    exclusive right to encode an item, and is released at the latest when the attempt ends.
    """

    def __init__(
        self,
        membership: Membership,
        request: Request,
        quarantine: QuarantineCheck,
        trace: Trace,
        deadline: Deadline,
        holds: Holds,
        attempt: str,
        *,
        trusts_caches: bool = False,
    ) -> None:
        self._trusts_caches = trusts_caches
        self._quarantine, self._attempt, self._deadline = quarantine, attempt, deadline
        self._membership, self._request, self._trace = membership, request, trace
        self._held, self._until_computed = holds.until_end, holds.until_computed
        self._claims: dict[str, _OpenClaim] = {}
        self._sent_files: set[tuple[Link, str]] = set()  # those that a worker holds for us now
        self._weights = ""  # the weights fingerprint of the route's workers
        self._counted: set[str] = set()  # the items that the trace already counts as encoded; an image's tiles are one
        self.encoders: set[str] = set()  # those that have been given a job
        self.has_lost = False  # an embedding had to be computed again
        self.pooled: dict[str, m.Address] = {}  # the keys that we have leased, and in which pool
        self.left_out: list[str] = []  # keys sent neither as embeddings nor as pixels, since their KV is cached
        self.awaited = set(request.media)  # keys whose lookup or encoding has not finished yet
        self.changed = asyncio.Event()  # set when encodes start, and when one ends

    @property
    def pixels(self) -> list[str]:
        """The keys of the items that must travel as pixels, since no pool holds their embedding for us."""
        return [key for key in self._request.media if key not in self.pooled and key not in self.left_out]

    async def gather(self, route: Route, own: m.Burden, avoid: Collection[str]) -> None:
        """Leases each item's embedding. If no pool has it, an encoder that is not in `avoid` computes it first.

        Items within the route's cached prefix are not encoded, since the worker has their KV. Their pixels
        travel only if the attempt does not trust caches. `own` is the load that this attempt has booked on the worker
        that computes the prompt.
        """
        self._weights = route.decode.member.weights
        claimed: list[Item] = []  # ours to encode, and not yet started
        encodes: list[asyncio.Task[None]] = []
        timer: asyncio.TimerHandle | None = None

        def start() -> None:
            """Starts encoding the claimed items in prompt order, so that the prompt's start is ready first."""
            for item in sorted(claimed, key=lambda item: item.start):
                encodes.append(asyncio.create_task(self._encode(item, route, own, avoid)))
                encodes[-1].add_done_callback(partial(self._settled, item.key))
            claimed.clear()
            self.changed.set()

        reused = {item.whole for item in self._request.media.values()}
        try:
            # every request claims in the same order, so that claims cannot deadlock
            for key, item in sorted(self._request.media.items()):
                is_reused = await self._claim(key) or item.stop <= route.prompt.cached
                if not is_reused:
                    reused.discard(item.whole)
                elif key not in self.pooled and self._trusts_caches:
                    self.left_out.append(key)
                if is_reused or not route.use_encoders:
                    self.awaited.discard(key)
                    continue
                claimed.append(item)
                if self._quarantine.trial:  # one at a time, or each item could crash an encoder of its own
                    start()
                    await encodes[-1]
                elif len(claimed) == 1:
                    timer = asyncio.get_running_loop().call_later(_MORE_CLAIMS_S, start)
            self._trace.media_reused += len(reused)
            start()
            await asyncio.gather(*encodes)
        finally:  # a TaskGroup would swallow the cancellation if an encode failed just as the client left
            if timer:
                timer.cancel()
            for encode in encodes:
                encode.cancel()

    async def open(self, worker: m.Member, job: m.Job) -> Call:
        """Opens the job. First it sends the job's files, but each only once to a worker, however many jobs need it."""
        assert worker.address is not None
        link = await self._membership.peers.link(worker.address)
        for name in (work.recipe.file for work in job.files):
            if (link, name) not in self._sent_files:
                self._until_computed.enter_context(link.open(m.HoldFile(name, [self._request.file(name)])))  # type: ignore[list-item]
                self._sent_files.add((link, name))
                self._until_computed.callback(self._sent_files.discard, (link, name))
        return link.open(self._quarantine.stamped(job))

    async def published(self, worker: m.Member, published: m.Published) -> None:
        """Leases the embeddings that a worker's job has *published*, that is, stored in its node's pool.

        Call this before closing that job, since only the open job keeps them from being evicted.
        """
        encoded = {self._request.media[key].whole for key in published.sizes} - self._counted
        self._counted |= encoded
        self._trace.media_encoded += len(encoded)
        if pool := self._membership.pool_of(worker):
            for key in published.sizes:
                await self._lease(key, pool)

    def stop_claiming(self) -> None:
        """Releases all our claims, so that waiting requests go on, even if an item never reached a pool."""
        while self._claims:
            _, claim = self._claims.popitem()
            claim.call.close()

    def lose(self, keys: tuple[str, ...]) -> None:
        """Records that a worker could not fetch these embeddings, so that their pixels are sent from now on."""
        for key in keys:
            self.pooled.pop(key, None)
            self._counted.discard(self._request.media[key].whole)
        self._trace.recomputes += len(keys)
        self.has_lost = True

    def _settled(self, key: str, encode: asyncio.Task[None]) -> None:
        if not (encode.cancelled() or encode.exception()):  # a failure ends the attempt
            self.awaited.discard(key)
            self.changed.set()

    async def _claim(self, key: str) -> bool:
        """Claims the item, which means waiting for any other request that is encoding it, and then tries to lease it.

        Returns whether we now have a lease. If not, we keep the claim, and other requests for the item wait for us.
        """
        connectors = self._membership.members.connectors
        if not connectors:
            return False
        # An item that the fleet knows needs no claim. Agents send all their earlier images again at each turn.
        for pool in (tried := self._membership.view.pools_with(self.pool_key(key))[:1]):
            if await self._lease(key, pool):
                return True
        # Every proxy picks the same connector for a key, and few keys move when nodes come and go.
        home = max(connectors, key=lambda connector: crc32((connector.node + key).encode())).address
        with suppress(CallError):
            claim = self._held.enter_context(await self._membership.peers.open(home, m.Claim(self._claim_name(key))))
            self._claims[key] = _OpenClaim(home, claim)
            # The last claimant says where it put the item, which our cache index may not have heard yet.
            announced = expect(m.Claimed, await claim.next(_CLAIM_WAIT_S)).pool
            pools = [c.address for c in connectors if c.address == announced]
            pools += [pool for pool in self._membership.view.pools_with(self.pool_key(key)) if pool not in tried]
            for pool in dict.fromkeys(pools):
                if await self._lease(key, pool):
                    return True
        return False

    def pool_key(self, key: str) -> str:
        return embedding_key(key, self._weights)

    def _claim_name(self, key: str) -> str:
        """Returns the name under which an item is claimed.

        The name includes the priority, so that no request waits for the encode of a less urgent request.
        """
        return f"{self.pool_key(key)}@{priority}" if (priority := self._deadline.priority) else self.pool_key(key)

    async def _lease(self, key: str, pool: m.Address) -> bool:
        """Tries to lease the embedding in `pool`, and returns whether it did.

        On success it also announces the pool to the requests that wait for our claim, and releases the claim.
        """
        peers = self._membership.peers
        with suppress(CallError):
            lease = m.Lease((self.pool_key(key),), self._attempt, reads_disk=True)
            leased = expect(m.Extents, await self._held.enter_context(await peers.open(pool, lease)).next())
            if leased.fetched.error:
                self._trace.recomputes, self._trace.last_loss = self._trace.recomputes + 1, leased.fetched.error
            if not leased.found:
                return False
            self._trace.media_from_disk += bool(leased.fetched.disk_bytes)
            self.pooled[key] = pool
            if claim := self._claims.pop(key, None):
                with claim.call:
                    await peers.call(claim.connector, m.Announce(self._claim_name(key), pool))
        return key in self.pooled

    async def _encode(self, item: Item, route: Route, own: m.Burden, avoid: Collection[str]) -> None:
        """Has an encoder compute the item's embedding into its pool, and leases it.

        The item is left to the worker that computes the prompt if no encoder is ready, or if the encoder would be late
        and that worker would finish sooner. A video's segments are not, since it would need all their pixels at once.
        """
        view, deadline, prompt = self._membership.view, self._deadline, route.prompt
        chosen = choose_encoder(item, view.snapshot(avoid, self._weights))
        targets = Targets(deadline.left - prompt.work, deadline.targets.token_gap)
        may_move = route.flexible and not item.is_segment
        if chosen is None or (may_move and encodes_sooner(item, prompt.worker, chosen, own, targets)):
            self._until_computed.enter_context(view.booked(prompt.worker, embeddings=item.embeddings))
            return
        encoder, key = chosen.member, item.key
        self.encoders.add(encoder.id)
        # With partial prefill, only the prompt from this item on remains to be computed after the encode. Counting only
        # that part also keeps the items in prompt order in the encoder's queue.
        rest = 1 - item.start / self._request.demand.tokens if route.flexible else 1
        # The engine gets the item under a unique name, since an encoder cache hit would store nothing in the pool.
        name = uuid4().hex
        job = m.Job(
            id=name,
            stage="encoder",
            request=self._request.for_encoder(key, name),
            pool=self._membership.pool_of(encoder),
            publish={name: key},
            attempt=self._attempt,
            urgency=deadline.yielding() if item.is_segment else deadline.urgency(afterwards=prompt.work * rest),
            files=tuple(structs.replace(work, item=name) for work in self._request.files([key])),
            embeddings=item.embeddings,
        )
        with (
            blaming(encoder),
            ExitStack() as held,
            view.booked(chosen, embeddings=item.embeddings),
            self._trace.stage("encode", encoder.id) as stage,
        ):
            call = held.enter_context(await self.open(encoder, job))
            while isinstance(reply := await call.next(timeout=None), m.Queued | m.Waited):
                if isinstance(reply, m.Waited):
                    self._trace.waited(stage, reply.seconds)
                else:
                    self._trace.queued(stage)
            published = expect(m.Published, check_files(reply))
            stage.bytes = sum(published.sizes.values())
            await self.published(encoder, published)
        if key not in self.pooled:
            self._trace.recomputes += 1
            self.has_lost = True
        elif encoder.id not in self._trace.route.encode:
            self._trace.route.encode.append(encoder.id)
