"""Opens jobs on workers, and counts how many each has."""

import random
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Protocol

from ray_epd.app.membership import Membership
from ray_epd.app.routing import Demand, Snapshot
from ray_epd.connectors import messages as m
from ray_epd.connectors.wire import Call


class Request(Protocol):
    """One sequence to generate. Its media items go by key; all but those in `pixels` are sent without their data."""

    demand: Demand
    media: tuple[str, ...]  # the items that may travel as embeddings, each once
    engine: int | None  # the data-parallel rank that the client asked for
    started: bool  # the client has had output

    def for_encoder(self, key: str, name: str) -> m.Frames: ...
    def for_prefill(self, pixels: Collection[str]) -> m.Frames: ...
    def for_decode(self, pixels: Collection[str]) -> m.Frames: ...
    def deliver(self, output: m.Output, kv: m.HeldKV | None) -> None: ...


class Dispatcher:
    def __init__(self, membership: Membership) -> None:
        self.membership = membership
        self._load: Counter[str] = Counter()

    def snapshot(self, avoid: Collection[str]) -> Snapshot:
        """Shuffled, so that proxy replicas do not all break ties the same way."""
        workers = [w for w in self.membership.members.workers if w.state == "ready" and w.id not in avoid]
        random.shuffle(workers)
        return Snapshot(workers, self._load)

    @contextmanager
    def booked(self, worker: m.Member) -> Iterator[None]:
        self._load[worker.id] += 1
        try:
            yield
        finally:
            self._load[worker.id] -= 1
            if not self._load[worker.id]:
                del self._load[worker.id]

    async def open(self, held: ExitStack, worker: m.Member, job: m.Job) -> Call:
        assert worker.address is not None
        return held.enter_context(await self.membership.peers.open(worker.address, job))
