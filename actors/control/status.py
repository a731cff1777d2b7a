"""What the fleet is: its workers, pools and proxies, the rollout's progress, and a log for operators.

These records are saved, so a change to them must still open the older ones; see `store.py`. Times are those of
`FleetStatus.now`, unless a comment says otherwise.
"""

from collections.abc import Mapping
from enum import IntEnum
from math import inf
from typing import Literal

from ray_epd.actors.control.spec import Weights
from ray_epd.configs.schema import Role
from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.fleet import EventKind, RolloutPhase
from ray_epd.connectors.records import Record

Cause = Literal["serve deploy", "epd apply", "epd rollback", "new weights"]

ROOM_WAIT_S = 5.0  # Ray places a group well within this time if there is room


class Step(IntEnum):
    """The steps of a worker's start, in order."""

    RESERVE = 0
    START = 1
    CONFIGURE = 2
    LOAD = 3
    PROBE_KV = 4
    PROBE_MEDIA = 5


class TrackedWorker(Record, frozen=True, kw_only=True):
    """A worker: what the proxies know of it, and what only the fleet needs.

    A *gang*, the data-parallel ranks of an MoE model, is tracked as one worker under the id of its rank 0. So its ranks
    are always in the same step of their life.
    """

    member: m.Member
    devices: float  # how many devices it takes
    enlisted: float = 0.0  # when it was first wanted
    since: float  # when its step or its drain began, or when its start failed
    step: Step = Step.RESERVE
    step_done: bool = False
    gone: bool = False  # it has died, or has drained
    held_back: bool = False  # it has not asked Ray for devices, since `autoscale.max_devices` has not allowed it yet
    is_relabelled: bool = False  # it was started in another role
    freed_for_it: tuple[tuple[str | None, float], ...] = ()  # the node and devices of each worker that made room for it
    other_ranks: tuple[m.Member, ...] = ()  # of a gang
    rendezvous: tuple[str, int] | None = None  # the host and port at which they meet rank 0

    @property
    def members(self) -> tuple[m.Member, ...]:
        return self.member, *self.other_ranks

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys(member.node for member in self.members if member.node))

    @property
    def ready(self) -> bool:
        return self.member.state == "ready" and not self.gone

    @property
    def starting(self) -> bool:
        return self.member.state not in ("ready", "draining", "failed")

    @property
    def tests_its_device(self) -> bool:
        """Whether it is amid a step of its start that runs kernels."""
        return self.starting and self.step >= Step.LOAD and not self.step_done

    @property
    def waits_for_room(self) -> bool:
        return self.starting and self.step == Step.RESERVE and not self.step_done

    def finds_no_room(self, now: float) -> bool:
        return self.waits_for_room and now >= self.since + ROOM_WAIT_S


class TrackedPool(Record, frozen=True, kw_only=True):
    """A node's connector."""

    id: str
    settings: str  # `Version.pool`
    since: float  # when its start began or failed, or when a worker last left its node
    info: m.ConnectorInfo | None = None  # once it has started
    failed: bool = False
    gone: bool = False


class TrackedProxy(Record, frozen=True, kw_only=True):
    report: m.ProxyReport
    heard: float
    is_linked: bool = True  # False while it still routes by the list of an earlier fleet


class Survey(Record, frozen=True):
    """What Ray says of the cluster."""

    nodes: Mapping[str, Mapping[str, float]] = {}  # each live node's resources
    draining: Mapping[str, float] = {}  # when each node that Ray drains will go, by the wall clock; inf if unknown


class ServeStatus(Record, frozen=True, kw_only=True):
    """What Serve says of the application. The first two are empty unless Serve builds it from a config of ours."""

    deploy: str = ""  # names the last `serve deploy`
    entry: str = ""  # a digest of the application's entry
    has_its_fleet: bool = True  # Serve runs the fleet that it has built from that entry, and no other
    error: str | None = None  # why Serve has given that entry up
    failed: Literal["build", "fleet", "proxies"] | None = None


class Rollout(Record, frozen=True, kw_only=True):
    """An update to `FleetSpec.target`, or the undoing of one that has failed. The first start is an update too."""

    id: int
    cause: Cause
    phase: RolloutPhase
    by_serve: bool = False  # Serve is replacing the proxies with this version's, since an operator has deployed it
    began: float
    progress: int | None = None  # the furthest that it has come; see `rollout.progress`
    deadline: float  # only progress renews it
    canaries: Mapping[Role, float] = {}  # when each running canary test began; see `canary.py`
    passed: tuple[Role, ...] = ()  # the roles whose test is over


class FleetStatus(Record, frozen=True, kw_only=True):
    # Seconds in which the control plane could act. So nothing expires while it is stalled, or Ray does not answer.
    now: float = 0.0
    wall: float = 0.0  # the wall clock at the last event
    serial: int = 0  # numbers the actors

    workers: Mapping[str, TrackedWorker] = {}  # oldest first
    pools: Mapping[str, TrackedPool] = {}  # by node
    proxies: Mapping[str, TrackedProxy] = {}
    removing: tuple[str, ...] = ()  # the actors that have left those lists, and are yet to be killed
    survey: Survey = Survey()
    serve: ServeStatus = ServeStatus()
    rollout: Rollout | None = None
    room_freed: float = 0.0  # when a worker last gave back its devices
    start_seconds: Mapping[Role, float] = {}  # how long each role's last worker took to start
    tallies: Mapping[str, m.Tally] = {}  # how requests have fared, by `canary.kind` of worker
    traffic_at: float = -inf  # when a proxy last had a request
    busy_at: Mapping[str, float] = {}  # when a worker of each kind last had one

    # What has gone wrong
    ray_is_silent: bool = False
    failed_starts: Mapping[Role, int] = {}  # consecutive failures
    failed_stopgaps: int = 0  # the same for the workers of `stopgaps.py`, which say nothing of the goal's
    troubles: Mapping[str, str] = {}  # the last error of a role, a node or a rollback, until it recovers
    left_with_serve: str = ""  # the id of a version that failed, which Serve keeps so that `serve status` shows that
    proxy_lost: bool = False  # a serving proxy has died since the last update began
    failed_weights: tuple[Weights, float] | None = None  # the last new weights whose update has failed, and when


class FleetLog(Record, frozen=True, kw_only=True):
    """The past, for operators. Each list keeps only its latest entries."""

    updates: int = 0  # how many have begun
    outcome: m.UpdateStatus | None = None  # of the last update that has ended
    versions: tuple[m.ServedVersion, ...] = ()
    answers: Mapping[str, m.Applied] = {}  # by request, so that one that is sent again begins no second update
    events: tuple[m.FleetEvent, ...] = ()
    event_counts: tuple[tuple[EventKind, bool, int], ...] = ()  # by kind and `failure`
    departed: tuple[m.Member, ...] = ()
    history: tuple[m.HistoryPoint, ...] = ()
