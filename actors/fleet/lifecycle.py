"""The steps that bring one actor to life or end it. `supervisor.py` decides when to take them."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import count
from typing import Any
from uuid import uuid4

import ray
from msgspec.structs import replace
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_epd.actors import placement
from ray_epd.actors.connector import Connector
from ray_epd.actors.fleet.registry import Roster
from ray_epd.actors.fleet.scaling import PARTNER
from ray_epd.actors.transport_choice import Choice, Obstacles, choose
from ray_epd.actors.worker.actor import WORKERS
from ray_epd.actors.worker.spec import MediaSample, Started, Whereabouts, WorkerSpec
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import ROLES, Config, Role
from ray_epd.connectors import messages as m

_PLACEMENT_POLL_S = 0.2
_PEER_REMOVAL_S = 1.0  # time for the fleet to notice that a worker has died, and to take it off the roster


class Launcher:
    """A worker goes through `enlist`, `place`, `configure`, `load` and `probe`. Failures raise DeploymentError."""

    def __init__(self, application: str, config: Config, owner: Any, roster: Roster) -> None:
        self._application, self._config, self._owner, self._roster = application, config, owner, roster
        self._device = placement.resolve_device(config)
        self._sample: MediaSample | None = None
        self.actors: dict[str, Any] = {}

    def enlist(self, role: Role) -> str:
        """Adds a new worker to the roster and returns its id, such as `decode-0-1a2b`. Creates no actor yet.

        The number is the lowest that is free among the ids of that role. A relabelled worker keeps its id.
        """
        taken = {known.rpartition("-")[0] for known in self._roster.workers}
        number = next(n for n in count() if f"{role}-{n}" not in taken)
        worker_id = f"{role}-{number}-{uuid4().hex[:4]}"
        self._roster.workers[worker_id] = m.Member(
            id=worker_id, role=role, state="placing", actor=self._name(worker_id)
        )
        self._roster.announce()
        return worker_id

    async def place(self, worker_id: str) -> None:
        """Creates the worker's actor, and waits until Ray has found room for it."""
        role, name = self._roster.workers[worker_id].role, self._name(worker_id)
        threads = placement.cpu_threads(self._config, role, ray.cluster_resources().get("CPU", 1))
        # The index is added to the seed. ROLES is reversed so that the first decode worker gets 0, the seed unchanged.
        number = int(worker_id.split("-")[1])
        index = number * len(ROLES) + ROLES[::-1].index(role)
        spec = WorkerSpec(
            id=worker_id, role=role, index=index, config=self._config, device=self._device, threads=threads
        )
        where = placement.place(self._config, role, self._device)
        create = self._owner.create.remote(name, WORKERS[role], (spec,), where.actor_options(), list(where.bundles))
        self.actors[worker_id] = await create
        group = ray.util.get_placement_group(name)
        deadline = time.monotonic() + self._config.placement_timeout_s
        while ray.util.placement_group_table(group)["state"] != "CREATED":
            if any(w.state == "draining" for w in self._roster.workers.values()):  # its devices will be free
                deadline = time.monotonic() + self._config.placement_timeout_s
            elif time.monotonic() > deadline:
                raise DeploymentError(self._why_unplaced(worker_id))
            await asyncio.sleep(_PLACEMENT_POLL_S)
        async with self._step(worker_id):
            found: Whereabouts = await self.actors[worker_id].whereabouts.remote()
        self.update(worker_id, state="configuring", node=found.node, pid=found.pid, devices=found.devices)

    async def choose_transport(self) -> Choice:
        """Chooses by what works on the nodes of all prefill and decode workers. Call once they are placed."""

        async def ask(worker_id: str) -> Obstacles:
            async with self._step(worker_id):
                found: Obstacles = await self.actors[worker_id].obstacles.remote()
            return found

        ids = [worker.id for worker in self._roster.workers.values() if worker.role != "encoder"]
        found = dict(zip(ids, await asyncio.gather(*map(ask, ids)), strict=True))
        return choose(self._config.transfer, self._device, found)

    async def configure(self, worker_id: str, choice: Choice) -> str | None:
        """Returns the worker's dtype, or None if the model needs no worker of its role."""
        async with self._step(worker_id):
            dtype: str | None = await self.actors[worker_id].configure.remote(choice)
        return dtype

    async def load(self, worker_id: str) -> None:
        self.update(worker_id, state="loading")
        async with self._step(worker_id):
            started: Started = await self.actors[worker_id].load.remote()
        facts = {name: getattr(started, name) for name in ("address", "kv_tokens", "cache", "takes_media", "limits")}
        self.update(worker_id, state="probing", **facts)

    async def probe(self, worker_id: str) -> None:
        """Has the worker pass its test requests, and then marks it ready, so that proxies route to it."""
        await self._probe_kv(worker_id)
        if self._roster.workers[worker_id].takes_media:
            await self._probe_media(worker_id)
        self.update(worker_id, state="ready")

    async def _probe_media(self, worker_id: str) -> None:
        """Each encoder encodes a picture, and the other workers load the result. With no result, they encode it."""
        workers = self._roster.workers
        encodes = workers[worker_id].role == "encoder"

        def sample_is_coming() -> bool:
            return not self._sample and any(w.role == "encoder" and w.state == "probing" for w in workers.values())

        while not encodes and sample_is_coming():
            await self._roster.changed()
        async with self._step(worker_id):
            made = await self.actors[worker_id].probe_media.remote(None if encodes else self._sample)
        self._sample = made or self._sample

    async def _probe_kv(self, worker_id: str) -> None:
        """Tests a hand-off with one worker of the partner role, if any has loaded. If that one dies, tries another."""
        worker = self._roster.workers[worker_id]
        partner, workers = PARTNER.get(worker.role), self._roster.workers.values()
        while peer := next((w for w in workers if w.role == partner and w.state in ("probing", "ready")), None):
            prefill, decode = (worker, peer) if worker.role == "prefill" else (peer, worker)
            try:
                async with self._step(worker_id):
                    await self.actors[decode.id].probe.remote(prefill.address)
                break
            except DeploymentError:
                await asyncio.sleep(_PEER_REMOVAL_S)
                if peer.id in self._roster.workers:  # if not, it was the peer that failed
                    raise

    def relabel(self, worker_id: str, role: Role) -> None:
        self.update(worker_id, role=role)
        self.actors[worker_id].relabel.remote(role)

    async def start_connector(self, node: str, choice: Choice) -> m.ConnectorInfo:
        connector_id = f"connector-{node[:4]}-{uuid4().hex[:4]}"
        options = {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}
        args = (connector_id, self._config, self._device, choice)
        self.actors[connector_id] = await self._owner.create.remote(
            self._name(connector_id), Connector, args, options, []
        )
        try:
            async with self._step(connector_id):
                connector: m.ConnectorInfo = await self.actors[connector_id].start.remote()
        except DeploymentError:
            await self.remove(connector_id)
            raise
        return connector

    async def adopt(self, known: set[str]) -> None:
        """Takes over the actors with these ids from an earlier fleet, and ends any others."""
        for name, actor in (await self._owner.actors.remote()).items():
            actor_id = name.rpartition("/")[2]
            self.actors[actor_id] = actor
            if actor_id not in known:
                await self.remove(actor_id)

    async def remove(self, actor_id: str) -> None:
        """Kills a worker or connector at once, and frees its resources. A worker also leaves the roster."""
        self.actors.pop(actor_id, None)
        self._roster.workers.pop(actor_id, None)
        self._roster.announce()
        await self._owner.remove.remote(self._name(actor_id))

    def update(self, worker_id: str, **changes: Any) -> None:
        """Changes fields of the worker's entry in the roster, and tells the proxies."""
        self._roster.workers[worker_id] = replace(self._roster.workers[worker_id], **changes)
        self._roster.announce()

    def _name(self, actor_id: str) -> str:
        return f"{self._application}/{actor_id}"

    def _why_unplaced(self, worker_id: str) -> str:
        wanted = {w.id: placement.place(self._config, w.role, self._device) for w in self._roster.workers.values()}
        lack = placement.shortage(wanted.values(), [node["Resources"] for node in ray.nodes() if node["Alive"]])
        busy = f"{worker_id} needs {placement.describe(wanted[worker_id].bundles[0])}, and no node has that much free"
        return (
            f"the cluster is too small: {lack or busy}. Add nodes or lower `replicas`; "
            f"if an autoscaler needs more than {self._config.placement_timeout_s:g} s, raise `placement_timeout_s`"
        )

    @asynccontextmanager
    async def _step(self, actor_id: str) -> AsyncIterator[None]:
        """Limits a remote call to `start_timeout_s`, and turns its failure into one line that names the actor."""
        limit = self._config.start_timeout_s
        try:
            async with asyncio.timeout(limit):
                yield
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            raise DeploymentError(
                f"{actor_id}: {cause if isinstance(cause, DeploymentError) else repr(cause)}"
            ) from None
        except TimeoutError:
            raise DeploymentError(f"{actor_id}: still starting after {limit:g} s; see `start_timeout_s`") from None
