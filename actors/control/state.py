"""All of the control plane's state, and the questions that its parts ask of it.

A state is immutable. The methods that return a changed copy are for `transitions/` alone.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any, Self

from msgspec.structs import replace

from ray_epd.actors.control.spec import FleetSpec, Version
from ray_epd.actors.control.status import FleetLog, FleetStatus, Rollout, TrackedPool, TrackedWorker
from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.fleet import EventKind
from ray_epd.connectors.records import Record

_EVENTS_KEPT = 100


class State(Record, frozen=True, kw_only=True):
    spec: FleetSpec = FleetSpec()
    status: FleetStatus = FleetStatus()
    log: FleetLog = FleetLog()

    @property
    def now(self) -> float:
        return self.status.now

    @property
    def workers(self) -> Mapping[str, TrackedWorker]:
        return self.status.workers

    @property
    def members(self) -> dict[str, m.Member]:
        """Every worker by its id, with each rank of a gang by itself."""
        return {member.id: member for worker in self.workers.values() for member in worker.members}

    @property
    def current(self) -> Version | None:
        return self.spec.current

    @property
    def target(self) -> Version | None:
        return self.spec.target

    @property
    def update(self) -> Rollout | None:
        """The rollout, unless it only undoes an update that has failed."""
        return self.status.rollout if self.target else None

    @property
    def goal(self) -> Version | None:
        """The version that workers should have. An update's version becomes the goal once it has been checked."""
        return self.target if self.update and self.update.phase != "checking" else self.current

    @property
    def versions(self) -> list[Version]:
        return [version for version in (self.current, self.target) if version]

    @property
    def needs_new_proxies(self) -> bool:
        update, target, current = self.update, self.target, self.current
        return bool(update and target and (update.by_serve or current is None or target.api != current.api))

    @property
    def serving_proxies(self) -> list[m.ProxyReport]:
        return [proxy.report for proxy in self.status.proxies.values() if proxy.report.phase == "serving"]

    @property
    def last_event(self) -> int:
        return self.log.events[-1].id if self.log.events else 0

    def generators(self, model: str) -> list[TrackedWorker]:
        """The ready workers that can answer a proxy of this model. Prefill too can run a whole request."""
        return [w for w in self.workers.values() if w.ready and w.member.role != "encoder" and w.member.model == model]

    def workers_ready(self, version: Version) -> bool:
        """Whether each role has as many ready workers with this version's settings as it wants."""
        ready = Counter(w.member.role for w in self.workers.values() if w.ready and not outdated(w, version))
        return ready >= Counter(version.wanted)

    def node_deadline(self, worker: TrackedWorker) -> float | None:
        """When the first of the worker's nodes will go, by the wall clock. None unless Ray is draining one."""
        draining = self.status.survey.draining
        return min((draining[node] for node in worker.nodes if node in draining), default=None) if draining else None

    def loses_a_node(self, worker: TrackedWorker) -> bool:
        return self.node_deadline(worker) is not None

    def is_new(self, member: m.Member) -> bool:
        """Whether only the update under way wants this worker."""
        target, current, role = self.target, self.current, member.role
        if target is None or self.goal is not target or member.settings != target.settings[role]:
            return False
        if current is None or member.settings != current.settings[role]:
            return True
        if target.weights_name != current.weights_name and member.weights != current.weights_name:
            return True
        return member.state != "ready" and target.replicas[role] > current.replicas[role]

    def mps_neighbours(self, member: m.Member) -> list[TrackedWorker]:
        """Returns the other workers that use this worker's GPU under MPS.

        A worker that is still loading has not reported how it shares the GPU, and counts if `member` uses MPS.
        """
        place = member.node, member.devices
        beside = [w for w in self.workers.values() if (w.member.node, w.member.devices) == place and not w.gone]
        under_mps = [w for w in beside if w.member.sharing == "mps" or (member.sharing == "mps" and w.tests_its_device)]
        return [w for w in under_mps if w.member.id != member.id]

    # Changed copies

    def with_spec(self, **changes: Any) -> Self:
        return replace(self, spec=replace(self.spec, **changes))

    def with_status(self, **changes: Any) -> Self:
        return replace(self, status=replace(self.status, **changes))

    def with_log(self, **changes: Any) -> Self:
        return replace(self, log=replace(self.log, **changes))

    def with_version(self, version: Version, **changes: Any) -> Self:
        """Changes the current version or the target, whichever has the number of `version`."""
        name, known = ("target", self.target) if self._is_target(version) else ("current", self.current)
        assert known is not None and known.number == version.number
        return self.with_spec(**{name: replace(known, **changes)})

    def with_rollout(self, **changes: Any) -> Self:
        assert self.status.rollout is not None
        return self.with_status(rollout=replace(self.status.rollout, **changes))

    def with_worker(self, worker_id: str, **changes: Any) -> Self:
        return self.with_status(workers={**self.workers, worker_id: replace(self.workers[worker_id], **changes)})

    def with_member(self, worker_id: str, **changes: Any) -> Self:
        """Changes every rank of a gang."""
        first, *others = (replace(member, **changes) for member in self.workers[worker_id].members)
        return self.with_worker(worker_id, member=first, other_ranks=tuple(others))

    def with_rank(self, worker_id: str, rank: int, **changes: Any) -> Self:
        members = list(self.workers[worker_id].members)
        members[rank] = replace(members[rank], **changes)
        return self.with_worker(worker_id, member=members[0], other_ranks=tuple(members[1:]))

    def with_pool(self, node: str, pool: TrackedPool) -> Self:
        return self.with_status(pools={**self.status.pools, node: pool})

    def with_trouble(self, place: str, error: str) -> Self:
        return self.with_status(troubles={**self.status.troubles, place: error})

    def noting(self, kind: EventKind, message: str, worker: str | None = None, *, failure: bool = False) -> Self:
        """Adds an event for operators."""
        event = m.FleetEvent(
            id=self.last_event + 1, time=self.status.wall, kind=kind, message=message, worker=worker, failure=failure
        )
        counts = Counter({(of_kind, failed): count for of_kind, failed, count in self.log.event_counts})
        counts[kind, failure] += 1
        return self.with_log(
            events=(*self.log.events, event)[-_EVENTS_KEPT:],
            event_counts=tuple((*key, count) for key, count in counts.items()),
        )

    def _is_target(self, version: Version) -> bool:
        return self.target is not None and self.target.number == version.number


def outdated(worker: TrackedWorker, version: Version) -> bool:
    """Whether the worker's settings or weights are not this version's.

    So is a gang whose model has turned out to have no experts. It makes way for workers that are placed one by one.
    """
    member = worker.member
    if worker.other_ranks and version.is_moe is False:
        return True
    return member.settings != version.settings[member.role] or member.weights not in ("", version.weights_name)
