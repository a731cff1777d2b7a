"""A proxy's part in judging a rollout: it gives the new workers their share of requests, and reports how those fare.

A worker is *unproven* while its version is being rolled out. `actors/control/canary.py` does the judging.
"""

import random
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from ray_epd.connectors import messages as m


def passed_over(members: m.Members, usable: Sequence[m.Member]) -> list[str]:
    """The workers that a new request should avoid, so that the canaries get at least an even share.

    Routing alone might send them nothing, since it prefers the workers that have a prefix cached.
    """
    draw, avoided = random.random(), []  # one draw, so that the canaries of several roles meet
    for role in members.canary_roles:
        ready = [worker.id for worker in usable if worker.role == role and worker.state == "ready"]
        old = [worker for worker in ready if worker not in members.unproven]
        if old and draw >= len(old) / len(ready):
            avoided += old
    return avoided


class AttemptTallies:
    """Counts the attempts that have ended on each worker, until the heartbeat takes the counts."""

    def __init__(self) -> None:
        self._open_requests = 0
        self._by_worker: dict[str, m.Tally] = {}

    @contextmanager
    def request(self) -> Iterator[None]:
        """A request counts as traffic also while it waits for a worker."""
        self._open_requests += 1
        try:
            yield
        finally:
            self._open_requests -= 1

    def count(self, workers: Iterable[str], *, recomputed: bool, erred: str | None) -> None:
        """A recompute counts for every worker of the attempt, since either end of a transfer may have caused it."""
        for worker in workers:
            tally = m.Tally(requests=1, errors=int(worker == erred), recomputes=int(recomputed))
            self._by_worker[worker] = self._by_worker.get(worker, m.Tally()).plus(tally)

    def take(self, busy: Collection[str]) -> m.Tallies | None:
        """`busy` are the workers that have open attempts. Returns None if there has been no traffic."""
        counts, self._by_worker = dict.fromkeys(busy, m.Tally()) | self._by_worker, {}
        return m.Tallies(counts) if counts or self._open_requests else None
