"""The supervisor's interface to the cluster. `actors/fleet/ray_launcher.py` and the simulation implement it."""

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
    """Starts, calls and removes actors for the supervisor.

    A failure raises DeploymentError, in one line that names the actor. Any method may raise SupersededError.
    """

    async def survey(self) -> Survey: ...

    async def save(self, roster: bytes, front_ends: Mapping[str, bytes]) -> None:
        """Saves the roster for the next fleet, and the versions' resolved vLLM configs for the proxies.

        `front_ends` maps each `Version.api` to its `Version.front_end`.
        """

    async def declare(self, entry: Mapping[str, Any]) -> None:
        """Gives Serve this entry for our application, as `serve deploy` would."""

    # A worker's start, in order

    async def reserve(self, worker: str, role: Role, version: Version) -> None:
        """Creates the actor, and waits for as long as it takes Ray to find room."""

    async def locate(self, worker: str) -> Whereabouts: ...

    async def choose_transport(self, version: Version, workers: Sequence[m.Member]) -> Choice:
        """Chooses the KV transport from what works on these workers' nodes, and a timed read between two of them."""

    async def configure(self, worker: str, choice: Choice) -> Configured | None:
        """Has the worker resolve its vLLM config. Returns None if the model needs no worker of this role."""

    async def load(self, worker: str, weights: str) -> Started: ...
    async def probe_kv(self, prefill: m.Member, decode: m.Member) -> None: ...
    async def probe_media(self, worker: str, sample: MediaSample | None) -> MediaSample | None: ...

    async def add_adapter(self, worker: str, adapter: m.Adapter) -> m.Adapter:
        """Loads a LoRA on a worker, and returns it with the id of the files that the worker found.

        If the adapter already has an id, the files must match it.
        """

    # Everything else

    async def check(self, role: Role, version: Version, node: str) -> Configured | None:
        """Like `configure`, but in a process of its own that takes no device, and ends afterwards."""

    async def files_written(self, worker: str) -> str:
        """Returns `ModelFiles.written` for the model's files as they are now on the worker's node."""

    async def relabel(self, worker: str, role: Role) -> None: ...
    async def start_connector(self, connector: str, node: str, version: Version) -> m.ConnectorInfo: ...

    async def cause_of_death(self, actor: str) -> str | None:
        """Why Ray says that the actor has died, if it does."""

    async def remove(self, actor: str) -> None:
        """Kills a worker or connector, and frees its resources. It may be called twice."""

    async def adopt(self, known: Collection[str]) -> None:
        """Takes over these actors from an earlier fleet, and ends any others."""
