"""All that the supervisor needs of the world. `actors/fleet/ray_launcher.py` provides it, as does the simulation."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

from ray_epd.actors.control.state import Survey, Version
from ray_epd.actors.transport_choice import Choice
from ray_epd.actors.worker.spec import Configured, MediaSample, Started, Whereabouts
from ray_epd.configs.schema import Role
from ray_epd.connectors import messages as m


class SupersededError(Exception):
    """A newer fleet has taken over, and this one may change nothing any more."""


class Launcher(Protocol):
    """A failure raises DeploymentError, in one line that names the actor. Any method may raise SupersededError."""

    async def survey(self) -> Survey: ...

    async def save(self, roster: bytes, front_ends: Mapping[str, bytes]) -> None:
        """Leaves the roster for a successor, and each version's `front_end` for the proxies, by its `api`."""

    async def declare(self, entry: Mapping[str, Any]) -> None:
        """Gives Serve this entry for our application, as `serve deploy` would."""

    # A worker's start, in order

    async def reserve(self, worker: str, role: Role, version: Version) -> None:
        """Creates the actor, and waits for as long as it takes Ray to find room."""

    async def locate(self, worker: str) -> Whereabouts: ...

    async def choose_transport(self, version: Version, workers: Sequence[m.Member]) -> Choice:
        """Chooses by what works on the nodes of these workers, and by a timed read between two of them."""

    async def configure(self, worker: str, choice: Choice) -> Configured | None:
        """None if the model needs no worker of this role."""

    async def load(self, worker: str, weights: str) -> Started: ...
    async def probe_kv(self, prefill: m.Member, decode: m.Member) -> None: ...
    async def probe_media(self, worker: str, sample: MediaSample | None) -> MediaSample | None: ...

    async def add_adapter(self, worker: str, adapter: m.Adapter) -> m.Adapter:
        """Returns it with the id of the files that the worker has found. If it has an id, they must fit that."""

    # Everything else

    async def check(self, role: Role, version: Version, node: str) -> Configured | None:
        """Like `configure`, but in a process of its own that takes no device, and ends afterwards."""

    async def files_written(self, worker: str) -> str:
        """`ModelFiles.written`, as the worker's node has it now."""

    async def relabel(self, worker: str, role: Role) -> None: ...
    async def start_connector(self, connector: str, node: str, version: Version) -> m.ConnectorInfo: ...

    async def cause_of_death(self, actor: str) -> str | None:
        """Why Ray says that the actor has died, if it does."""

    async def remove(self, actor: str) -> None:
        """Kills a worker or connector, and frees its resources. It may be called twice."""

    async def adopt(self, known: Collection[str]) -> None:
        """Takes over these actors from an earlier fleet, and ends any others."""
