"""What the reconciler can ask for. Each shows in the roster as soon as it is begun, so none is asked for twice."""

from dataclasses import dataclass

from ray_epd.actors.control.state import Version
from ray_epd.configs.schema import Role


@dataclass(frozen=True)
class StartWorker:
    role: Role


@dataclass(frozen=True)
class LetIn:
    """Has a worker that was held back ask Ray for its devices."""

    worker: str


@dataclass(frozen=True)
class Advance:
    """Takes a starting worker to its next step, or from the last to ready."""

    worker: str


@dataclass(frozen=True)
class GiveUp:
    """Ends a start that has found no room."""

    worker: str
    reason: str


@dataclass(frozen=True)
class Relabel:
    worker: str
    role: Role


@dataclass(frozen=True)
class Dismiss:
    """Lets a worker drain."""

    worker: str
    reason: str
    in_favour_of: str | None = None  # the worker that needs its devices


@dataclass(frozen=True)
class Remove:
    """Kills a worker, and takes it off the roster."""

    worker: str


@dataclass(frozen=True)
class StartPool:
    node: str


@dataclass(frozen=True)
class RemovePool:
    node: str


@dataclass(frozen=True)
class CheckUpdate:
    """Has vLLM check the update's config, and chooses its transport. No worker is touched."""


@dataclass(frozen=True)
class ChooseTransport:
    """For the first start, whose workers check their own configs."""


@dataclass(frozen=True)
class Declare:
    """Has Serve run this version."""

    version: Version


@dataclass(frozen=True)
class EndUpdate:
    error: str | None = None


WorkerAction = StartWorker | LetIn | Advance | GiveUp | Relabel | Dismiss | Remove
Action = WorkerAction | StartPool | RemovePool | CheckUpdate | ChooseTransport | Declare | EndUpdate
