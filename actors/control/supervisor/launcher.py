"""The supervisor's interface to Ray. `actors/fleet/ray_launcher.py` and the simulation implement it."""

from collections.abc import Collection, Sequence
from typing import Protocol

from ray_epd.actors.control.spec import Version
from ray_epd.actors.control.status import Survey
from ray_epd.actors.transport_choice import Choice
from ray_epd.actors.worker.spec import Configured, MediaSample, Started, Whereabouts
from ray_epd.configs.schema import Role
from ray_epd.connectors import messages as m


class Launcher(Protocol):
    """Starts, calls and removes actors for the supervisor.

    An actor's failure raises DeploymentError, in one line that names the actor. While Ray's head node does not answer,
    a call waits. Every call may be repeated, by this fleet or the next: it then joins or repeats the work of the first.
    `commit` is the hub's commit of the version's model, if that has been pinned.
    """

    async def survey(self) -> Survey: ...

    async def actors(self) -> Collection[str]:
        """The ids of all of the application's workers and connectors that Ray has an actor or placement group for."""

    # A worker's start, in order

    async def reserve(self, workers: Sequence[str], role: Role, version: Version, commit: str | None) -> None:
        """Waits for as long as it takes Ray to find room for a worker, or a whole gang, and creates the actors.

        The room is held in the name of the first worker, until that is removed.
        """

    async def locate(self, worker: str) -> Whereabouts: ...

    async def choose_transport(self, version: Version, workers: Sequence[m.Member]) -> Choice:
        """Chooses the KV transport from what works on these workers' nodes, and a timed read between two of them."""

    async def configure(self, worker: str, choice: Choice, rendezvous: tuple[str, int] | None) -> Configured | None:
        """Has the worker resolve its vLLM config. Returns None if the model needs no worker of this role."""

    async def load(self, worker: str, weights: str) -> Started: ...
    async def probe_kv(self, prefill: m.Member, decode: m.Member) -> None: ...
    async def probe_media(self, worker: str, sample: MediaSample | None) -> MediaSample | None: ...

    async def add_adapter(self, worker: str, adapter: m.Adapter) -> m.Adapter:
        """Loads a LoRA on a worker, and returns it with the id of the files that the worker found.

        If the adapter already has an id, the files must match it.
        """

    # Everything else

    async def check(self, role: Role, version: Version, commit: str | None, node: str) -> Configured | None:
        """Like `configure`, but in a process of its own that takes no device, and ends afterwards."""

    async def files_written(self, worker: str) -> str:
        """Returns `ModelFiles.written` for the model's files as they are now on the worker's node."""

    async def relabel(self, worker: str, role: Role) -> None: ...
    async def start_connector(self, connector: str, node: str, version: Version) -> m.ConnectorInfo: ...

    async def cause_of_death(self, actor: str) -> str | None:
        """Why Ray says that the actor has died, if it does."""

    async def remove(self, actor: str) -> None:
        """Kills a worker or connector, and frees its resources."""
