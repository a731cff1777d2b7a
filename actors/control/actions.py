"""The actions that the reconciler returns.

The supervisor records each action in the roster as soon as it begins it, so none is returned twice.
"""

from dataclasses import dataclass

from ray_epd.actors.control.state import Version
from ray_epd.configs.schema import Role


@dataclass(frozen=True)
class StartWorker:
    role: Role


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
    """Fails the start of a worker that could not be placed."""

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
    """Chooses the KV transport at the first start.

    The first start has no CheckUpdate, since each worker then checks its own config.
    """


@dataclass(frozen=True)
class Declare:
    """Deploys this version to Serve, as `serve deploy` would."""

    version: Version


@dataclass(frozen=True)
class EndUpdate:
    error: str | None = None


WorkerAction = StartWorker | LetIn | Advance | GiveUp | Relabel | Dismiss | Remove
Action = WorkerAction | StartPool | RemovePool | CheckUpdate | ChooseTransport | Declare | EndUpdate
