"""Everything that can change the control plane's state. `transitions/` says how.

These are not the events that `epd status` shows. Those are `m.FleetEvent`s, which the transitions add to the log.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from ray_epd.actors.control.spec import Version
from ray_epd.actors.control.status import Cause, ServeStatus, Survey
from ray_epd.actors.transport_choice import Choice
from ray_epd.actors.worker.spec import Configured, Started, Whereabouts
from ray_epd.configs.schema import Role
from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.fleet import RolloutPhase

# What operators and the autoscaler ask for. A request that cannot be met raises DeploymentError, and changes nothing.


@dataclass(frozen=True)
class Deployed:
    """An operator has given Serve this version. `replaces_proxies` is false if it came as a `user_config`."""

    deploy: str
    version: Version
    replaces_proxies: bool = True


@dataclass(frozen=True)
class Proposed:
    """Begins an update for `epd apply` or `epd rollback`, and keeps the answer to that request."""

    version: Version
    cause: Cause
    request: str
    answer: m.Applied
    check: bool = False  # check the config even if it has not changed


@dataclass(frozen=True)
class ScaleAsked:
    replicas: Mapping[Role, int]


@dataclass(frozen=True)
class Autoscaled:
    replicas: Mapping[Role, int]
    reason: str


@dataclass(frozen=True)
class AdapterAsked:
    change: m.SetAdapter


# What the reconciler decides. Each decision changes the state so that it is not due a second time.


@dataclass(frozen=True)
class StartWorker:
    role: Role
    stopgap_for: str | None = None  # a model that is not the goal's; see `stopgaps.py`


@dataclass(frozen=True)
class LetIn:
    """Lets a worker ask Ray for its devices, after `autoscale.max_devices` has held it back."""

    worker: str


@dataclass(frozen=True)
class Advance:
    """Takes a starting worker to its next step, or from the last to ready."""

    worker: str


@dataclass(frozen=True)
class GiveUp:
    """Fails the start of a worker that could not be placed, or whose step has taken too long."""

    worker: str
    reason: str


@dataclass(frozen=True)
class Relabel:
    worker: str
    role: Role


@dataclass(frozen=True)
class Dismiss:
    """Drains a worker: it finishes its requests, and gets no new ones."""

    worker: str
    reason: str
    in_favour_of: str | None = None  # the worker that needs its devices


@dataclass(frozen=True)
class CutDrainShort:
    """Ends a drain whose time is up. The proxies resume the worker's requests on other workers."""

    worker: str


@dataclass(frozen=True)
class Remove:
    """Takes a worker off the list, and has its actor killed."""

    worker: str


@dataclass(frozen=True)
class StartPool:
    node: str


@dataclass(frozen=True)
class RemovePool:
    node: str


@dataclass(frozen=True)
class ForgetProxy:
    proxy: str


@dataclass(frozen=True)
class ClearTrouble:
    place: str


@dataclass(frozen=True)
class NoteProgress:
    phase: RolloutPhase
    progress: int


@dataclass(frozen=True)
class BeginCanary:
    role: Role


@dataclass(frozen=True)
class PassCanary:
    role: Role
    reason: str


@dataclass(frozen=True)
class EndUpdate:
    error: str | None = None


@dataclass(frozen=True)
class EndUndoing:
    error: str | None = None


# What the supervisor observes. An event about a worker, pool or update that has gone meanwhile is ignored.


@dataclass(frozen=True)
class TookOver:
    """Another fleet leads from now on."""


@dataclass(frozen=True)
class Ticked:
    seconds: float  # how far `FleetStatus.now` advances
    ray_is_silent: bool = False


@dataclass(frozen=True)
class Surveyed:
    survey: Survey


@dataclass(frozen=True)
class ServeSeen:
    serve: ServeStatus


@dataclass(frozen=True)
class ConfigResolved:
    """vLLM has checked a role's config. `configured` is None if the model needs no worker of this role."""

    configured: Configured | None
    node: str
    rewritten: bool = False  # the files on the serving workers' nodes have been written to since they were read


@dataclass(frozen=True)
class StepDone:
    """A worker has done the present step of its start. Raises DeploymentError if it cannot serve with what it found."""

    worker: str
    found: Whereabouts | ConfigResolved | Started | None = None
    found_by_other_ranks: tuple[Whereabouts | ConfigResolved | Started | None, ...] = ()


@dataclass(frozen=True)
class StartFailed:
    worker: str
    error: str
    amid_kernels: bool = False  # its engine may have left kernels running


@dataclass(frozen=True)
class PeerUnfit:
    """A test hand-off has failed between this worker and an outdated one with these settings."""

    worker: str
    settings: str


@dataclass(frozen=True)
class WorkerDied:
    worker: str
    cause: str
    rank: int = 0  # the one of a gang that has died


@dataclass(frozen=True)
class Drained:
    worker: str


@dataclass(frozen=True)
class PoolStarted:
    info: m.ConnectorInfo


@dataclass(frozen=True)
class PoolFailed:
    """A connector did not start. The reconciler decides this too, if the start takes too long."""

    pool: str
    error: str


@dataclass(frozen=True)
class PoolDied:
    pool: str
    cause: str


@dataclass(frozen=True)
class ActorKilled:
    actor: str


@dataclass(frozen=True)
class TransportChosen:
    update: int
    choice: Choice


@dataclass(frozen=True)
class Checked:
    """The update's config has been checked for these roles. Raises DeploymentError if the results do not agree."""

    update: int
    results: Mapping[Role, ConfigResolved]


@dataclass(frozen=True)
class CheckFailed:
    update: int
    error: str


@dataclass(frozen=True)
class AdapterLost:
    """A starting worker cannot load a LoRA any more."""

    adapter: m.Adapter
    worker: str
    error: str


@dataclass(frozen=True)
class AdapterChanged:
    """A LoRA's files have changed, and every serving worker has loaded the new ones."""

    old: m.Adapter
    new: m.Adapter


@dataclass(frozen=True)
class ProxyHeard:
    report: m.ProxyReport
    verdict: m.Admitted | m.Refused | None = None


@dataclass(frozen=True)
class TrafficHeard:
    tallies: Mapping[str, m.Tally]  # by worker


@dataclass(frozen=True)
class HistoryTaken:
    judged: int
    within: int


WorkerDecision = StartWorker | LetIn | Advance | GiveUp | Relabel | Dismiss | CutDrainShort | Remove
RolloutDecision = NoteProgress | BeginCanary | PassCanary | EndUpdate | EndUndoing
FleetDecision = WorkerDecision | RolloutDecision | StartPool | RemovePool | PoolFailed | ForgetProxy | ClearTrouble
Asked = Deployed | Proposed | ScaleAsked | Autoscaled | AdapterAsked
OfActors = StepDone | StartFailed | PeerUnfit | WorkerDied | Drained | PoolStarted | PoolDied | ActorKilled
OfUpdates = TransportChosen | Checked | CheckFailed | AdapterLost | AdapterChanged
OfSurroundings = TookOver | Ticked | Surveyed | ServeSeen | ProxyHeard | TrafficHeard | HistoryTaken
Event = Asked | FleetDecision | OfActors | OfUpdates | OfSurroundings
