"""The scheduler's record of the embeddings that its ranks have fetched from the pool for each job."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from uuid import uuid4

from ray_epd.connectors import messages as m

# The pinned memory that fetches may take on each rank. Beyond it, requests that have not started wait.
BUDGET_BYTES = 512 << 20


@dataclass(frozen=True)
class _Fetch:
    id: str
    sizes: Mapping[str, int]
    done: Future[m.Message | None]


@dataclass
class _JobFetches:
    started: bool = False  # `ready` has returned True for the job
    fetches: list[_Fetch] = field(default_factory=list)


class Fetches:
    def __init__(self, send: Callable[[m.Message], Future[m.Message | None]]) -> None:
        """`send` asks the worker to make the ranks fetch. Its future's result is a reply on success, and else None."""
        self._send = send
        self._jobs: dict[str, _JobFetches] = {}
        self._bytes = 0
        self._dropped: list[str] = []
        self._failed: set[str] = set()

    def ready(self, job: str, needed: Mapping[str, int]) -> bool:
        """Returns whether the ranks have all of `needed`, and starts to fetch what is missing. Never waits.

        `needed` has the size in bytes of each embedding that the job still needs. If it is empty, the job's fetches are
        dropped. The budget never blocks a job that was ready before, since that job may hold KV pages that the others
        wait for.
        """
        state = self._jobs.setdefault(job, _JobFetches())
        if not needed:
            self._drop(state)
        elif missing := {name: n for name, n in needed.items() if not any(name in f.sizes for f in state.fetches)}:
            if self._bytes >= BUDGET_BYTES and not (state.started or state.fetches):
                return False
            order = m.FetchEmbeddings(uuid4().hex, job, tuple(missing))
            state.fetches.append(_Fetch(order.id, missing, self._send(order)))
            self._bytes += sum(missing.values())
        if not all(fetch.done.done() for fetch in state.fetches):
            return False
        if any(fetch.done.exception() or not fetch.done.result() for fetch in state.fetches):
            self._failed.add(job)
            return False
        state.started = True
        return True

    def is_idle(self, job: str) -> bool:
        """Whether the job has been ready, and holds no fetch any more."""
        state = self._jobs.get(job)
        return state is not None and state.started and not state.fetches

    def fail(self, job: str) -> None:
        self._failed.add(job)

    def holding(self, job: str, name: str) -> str:
        """The id of the fetch that brought this embedding. Call only after `ready` has returned True for the job."""
        return next(fetch.id for fetch in self._jobs[job].fetches if name in fetch.sizes)

    def end(self, job: str) -> None:
        """Forgets the job. Its fetches no longer count against the budget, and `take_dropped` returns them."""
        self._drop(self._jobs.pop(job, _JobFetches()))
        self._failed.discard(job)

    def take_dropped(self) -> list[str]:
        """Returns the fetches that the ranks may free, each only once."""
        dropped, self._dropped = self._dropped, []
        return dropped

    def take_failed(self) -> set[str]:
        """Returns the jobs that have failed, by `fail` or by a failed fetch, since the last call."""
        failed, self._failed = self._failed, set()
        return failed

    def _drop(self, state: _JobFetches) -> None:
        while state.fetches:
            fetch = state.fetches.pop()
            self._bytes -= sum(fetch.sizes.values())
            self._dropped.append(fetch.id)
