"""The supervisor's `Launcher` on Ray. Calls that would block run on threads, so that the fleet's loop never stalls."""

import asyncio
import re
import time
from collections.abc import Awaitable, Collection, Mapping, Sequence
from typing import Any, TypeVar
from uuid import uuid4

import ray
from ray._private.state import available_resources_per_node, state
from ray.exceptions import ActorDiedError, OutOfMemoryError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_epd.actors import placement
from ray_epd.actors.connector import Connector
from ray_epd.actors.control.launcher import SupersededError
from ray_epd.actors.control.state import Survey, Version
from ray_epd.actors.fleet import owner, serve_config
from ray_epd.actors.transport_choice import Choice, Obstacles, after_trial, choose, trial_pair
from ray_epd.actors.worker.actor import WORKERS, Worker
from ray_epd.actors.worker.spec import Configured, MediaSample, Started, Whereabouts, WorkerSpec
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import ROLES, Config, Role
from ray_epd.connectors import messages as m

_T = TypeVar("_T")
_PLACEMENT_POLL_S = 0.2
_PACKING_WAIT_S = 1.0  # the longest wait for Ray to place a worker on a node that has room
_CONNECTOR_START_S = 120.0
_CAUSE_WAIT_S = 1.0  # the longest wait for Ray to give the cause of a death; recovery waits for it
_ON_THE_HEAD = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}


class RayLauncher:
    """`actors/control/launcher.py` says what each public method promises."""

    def __init__(self, application: str, *, served: bool = True) -> None:
        """Call `take_over` next.

        `served=False` is for use without a Serve application. The owner actor then does not end by itself.
        """
        self._application, self._served = application, served
        self.actors: dict[str, Any] = {}
        self._notes: dict[str, Any] = {}
        self._reconnecting, self._placing = asyncio.Lock(), asyncio.Lock()
        self._settled_at = 0.0  # when Ray will have reported the devices of the last removed actor as free

    async def take_over(self, address: m.Address | None) -> bytes | None:
        """Makes this the only fleet that may act, and the one that proxies find. Returns the saved roster, if any."""
        self._notes["address"] = address
        await self._connect()
        roster: bytes | None = await _named("the owner", self._owner.read.remote("roster"))
        return roster

    async def _connect(self) -> None:
        """Finds or creates the owner."""
        options = {"name": owner.name_of(self._application), "lifetime": "detached", "get_if_exists": True}
        create = ray.remote(owner.Owner).options(**options, **_ON_THE_HEAD).remote
        found: Any = await asyncio.to_thread(create, self._application if self._served else None)
        self._term, self._inherited = await _named("the owner", found.take_over.remote())
        self._owner: Any = found
        await _named("the owner", found.write.remote(self._term, self._notes))

    async def _ask_owner(self, method: str, *args: Any) -> Any:
        """Calls a method of the owner. If the owner has died, and every worker with it, creates a new one first."""
        asked = self._owner
        try:
            return await getattr(asked, method).remote(self._term, *args)
        except SupersededError:
            raise SupersededError from None
        except (ActorDiedError, OutOfMemoryError):
            async with self._reconnecting:
                if self._owner is asked:
                    await self._connect()
            return await _named("the owner", getattr(self._owner, method).remote(self._term, *args))
        except RayError as error:
            raise _plain("the owner", error) from None

    async def survey(self) -> Survey:
        def ask_ray() -> Survey:
            nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
            return Survey(nodes, frozenset(state.get_draining_nodes()), build_error)

        build_error = await self._ask_owner("build_error")
        return await _named("Ray", asyncio.to_thread(ask_ray))

    async def save(self, roster: bytes, front_ends: Mapping[str, bytes]) -> None:
        self._notes |= {"roster": roster, "front_ends": front_ends}
        await self._ask_owner("write", self._notes)

    async def declare(self, entry: Mapping[str, Any]) -> None:
        await _named("Serve", asyncio.to_thread(serve_config.put, self._application, entry))

    async def reserve(self, worker: str, role: Role, version: Version) -> None:
        async with self._placing:  # one at a time and in order, so that each sees what those before it have taken
            spec = await self._spec(worker, role, version, number=int(worker.split("-")[1]))
            where = placement.place(version.config, role, spec.device)
            if spec.device != "cpu":
                await asyncio.sleep(self._settled_at - time.monotonic())
            node = await _named(worker, asyncio.to_thread(_node_for, where, version.config))
            options = where.actor_options()
            group = await self._create(worker, WORKERS[role], (spec,), options, version, where.bundles, node)
            if node:
                await _named(worker, asyncio.to_thread(group.wait, _PACKING_WAIT_S))
        while True:
            table = await _named(worker, asyncio.to_thread(ray.util.placement_group_table, group))
            if table["state"] in ("CREATED", "REMOVED"):  # in the second case, the next step says why
                return
            await asyncio.sleep(_PLACEMENT_POLL_S)

    async def locate(self, worker: str) -> Whereabouts:
        found: Whereabouts = await self._call(worker, "whereabouts")
        return found

    async def choose_transport(self, version: Version, workers: Sequence[m.Member]) -> Choice:
        config, device, ids = version.config, placement.resolve_device(version.config), [w.id for w in workers]
        found: list[Obstacles] = await asyncio.gather(*(self._call(worker, "obstacles", config) for worker in ids))
        choice = choose(config, device, dict(zip(ids, found, strict=True)))
        if not (config.prefill.replicas and (pair := trial_pair(config.transfer, choice, workers))):
            return choice
        ends = [worker.id for worker in pair]
        try:
            sources = await asyncio.gather(*(self._call(end, "open_trial") for end in ends))
            readings = await self._call(ends[1], "read_in_trial", sources[0]) if all(sources) else None
        finally:
            await asyncio.gather(*(self._call(end, "close_trial") for end in ends), return_exceptions=True)
        return after_trial(config, device, " and ".join(ends), *readings) if readings else choice

    async def configure(self, worker: str, choice: Choice) -> Configured | None:
        configured: Configured | None = await self._call(worker, "configure", choice)
        return configured

    async def load(self, worker: str, weights: str) -> Started:
        started: Started = await self._call(worker, "load", weights)
        return started

    async def probe_kv(self, prefill: m.Member, decode: m.Member) -> None:
        """Tests a KV hand-off between two workers.

        They also measure their speeds, but only if both are starting. A later worker takes its peers' speeds.
        """
        fitting = [
            min(worker.limits.sequence // 2, worker.limits.prompt, worker.limits.load) for worker in (prefill, decode)
        ]
        both_start = "ready" not in (prefill.state, decode.state)
        await self._call(decode.id, "probe", prefill.address, min(fitting) if both_start else 0)

    async def probe_media(self, worker: str, sample: MediaSample | None) -> MediaSample | None:
        made: MediaSample | None = await self._call(worker, "probe_media", sample)
        return made

    async def add_adapter(self, worker: str, adapter: m.Adapter) -> m.Adapter:
        loaded: m.Adapter = await self._call(worker, "add_lora", adapter)
        return loaded

    async def files_written(self, worker: str) -> str:
        written: str = await self._call(worker, "files_written")
        return written

    async def relabel(self, worker: str, role: Role) -> None:
        await self._call(worker, "relabel", role)

    async def check(self, role: Role, version: Version, node: str) -> Configured | None:
        checker = f"check-{role}-{uuid4().hex[:4]}"
        options: dict[str, Any] = {
            "num_cpus": 0,
            "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=True),
        }
        if placement.resolve_device(version.config) != "cpu":  # vLLM queries the devices, but opens none
            options["runtime_env"] = placement.SEEING_ALL_DEVICES
        try:
            await self._create(checker, Worker, (await self._spec(checker, role, version, 0),), options, version)
            configured: Configured | None = await _named(role, self.actors[checker].configure.remote(version.choice))
            return configured
        finally:
            await asyncio.shield(self.remove(checker))

    async def start_connector(self, connector: str, node: str, version: Version) -> m.ConnectorInfo:
        """Starts a node's connector.

        It reserves the pool's size in Ray, or the node's free memory if that is less. Reserving less is acceptable,
        since a pool takes memory only as it fills.
        """
        config = version.config
        free = (await _named(connector, asyncio.to_thread(available_resources_per_node))).get(node, {}).get("memory", 0)
        options = {
            "num_cpus": 0,
            "memory": int(min(config.transfer.pool_size, free)) or None,
            "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False),
        }
        args = (connector, config, placement.resolve_device(config), version.choice)
        await self._create(connector, Connector, args, options, version)
        try:
            async with asyncio.timeout(_CONNECTOR_START_S):
                info: m.ConnectorInfo = await self._call(connector, "start")
        except TimeoutError:
            raise DeploymentError(f"{connector}: still starting after {_CONNECTOR_START_S:g} s") from None
        return info

    async def cause_of_death(self, actor: str) -> str | None:
        try:
            async with asyncio.timeout(_CAUSE_WAIT_S):
                await self.actors[actor].__ray_ready__.remote()
        except RayError as error:
            return _why_dead(error)
        except (TimeoutError, KeyError):
            return None
        return None

    async def remove(self, actor: str) -> None:
        await self._ask_owner("remove", self._name(actor))
        self.actors.pop(actor, None)
        self._settled_at = time.monotonic() + _PACKING_WAIT_S

    async def adopt(self, known: Collection[str]) -> None:
        for name, handle in (await self._ask_owner("actors")).items():
            self.actors[actor := name.rpartition("/")[2]] = handle
            if actor not in known:
                await self.remove(actor)

    async def _spec(self, worker: str, role: Role, version: Version, number: int) -> WorkerSpec:
        config = version.config
        cpus = (await _named(worker, asyncio.to_thread(ray.cluster_resources))).get("CPU", 1)
        given = version.runtime_env.get("env_vars", {}).get("OMP_NUM_THREADS", "")
        fixed = int(given) if given.isdecimal() else 0
        return WorkerSpec(
            id=worker,
            role=role,
            # It is added to the seed. ROLES is reversed so that the first decode worker gets 0, the seed unchanged.
            index=number * len(ROLES) + ROLES[::-1].index(role),
            config=config,
            device=placement.resolve_device(config),
            threads=fixed or placement.cpu_threads(config, role, cpus),
            cores=fixed or max(1, int(cpus)),
            unset=tuple(name for name in self._inherited if name not in version.runtime_env.get("env_vars", {})),
            commit=version.commits.get(version.revision),
            checks_adapters=not version.front_end,
        )

    async def _create(
        self,
        actor: str,
        cls: type,
        args: tuple[Any, ...],
        options: dict[str, Any],
        version: Version,
        bundles: Collection[placement.Bundle] = (),
        node: str | None = None,
    ) -> Any:
        """Has the owner create an actor in the version's `runtime_env`. Returns its placement group, if any."""
        variables = version.runtime_env.get("env_vars", {}) | options.get("runtime_env", {}).get("env_vars", {})
        options = options | {"runtime_env": {**version.runtime_env, "env_vars": variables}}
        name = self._name(actor)
        self.actors[actor], group = await self._ask_owner("create", name, cls, args, options, [*bundles], node)
        return group

    async def _call(self, actor: str, method: str, *args: Any) -> Any:
        if actor not in self.actors:
            raise DeploymentError(f"{actor}: it has left")
        return await _named(actor, getattr(self.actors[actor], method).remote(*args))

    def _name(self, actor: str) -> str:
        return f"{self._application}/{actor}"


def _node_for(where: placement.Placement, config: Config) -> str | None:
    """Chooses the node for a worker whose devices are all on one node. None leaves the choice to Ray.

    Ray also chooses if workers share devices. It reports only the sum of a node's free fractions, which does not tell
    whether any one device has room.
    """
    shares = any(config.role(role).device_fraction < 1 for role in ROLES)
    if shares or where.spans_nodes or not placement.devices(where.bundles[0]):
        return None
    draining, free = state.get_draining_nodes(), available_resources_per_node()
    usable = {node: has for node, has in free.items() if node not in draining and placement.devices(has) % 1 == 0}
    return placement.fullest_node(where.bundles[0], usable)


async def _named(who: str, call: Awaitable[_T]) -> _T:
    try:
        return await call
    except RayError as error:
        raise _plain(who, error) from None


def _plain(who: str, error: RayError) -> DeploymentError:
    """Turns a failure of Ray or of an actor into a DeploymentError of one line."""
    if not isinstance(error, RayTaskError):
        return DeploymentError(f"{who}: {_why_dead(error)}")
    return DeploymentError(f"{who}: {error.cause if isinstance(error.cause, DeploymentError) else repr(error.cause)}")


def _why_dead(error: RayError) -> str:
    """Shortens Ray's report, which runs to many lines of ids and general advice."""
    report = " ".join(str(error).split())
    if isinstance(error, OutOfMemoryError) or "running low on memory" in report:
        return "Ray's out-of-memory killer ended it, since its node was running low on memory"
    if re.search(r"node (has died|was terminated|died)|its node", report):
        return "its node has died or was taken away"
    if "its owner has died" in report:
        return "the owner actor has died"
    if "connection error code 2" in report:
        return "its process was killed or has crashed"
    return report.rpartition("The actor is dead because ")[2][-400:]
