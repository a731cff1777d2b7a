"""The supervisor's `Launcher` on Ray. Calls that would block run on threads, so that the fleet's loop never stalls."""

import asyncio
import re
import time
from collections.abc import Awaitable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from math import inf
from typing import Any, TypeVar
from uuid import uuid4

import ray
from ray._private.state import available_resources_per_node, state
from ray.exceptions import ActorUnavailableError, OutOfMemoryError, RayError, RayTaskError
from ray.util.placement_group import get_placement_group, placement_group, placement_group_table
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from ray_epd.actors import placement
from ray_epd.actors.connector import Connector
from ray_epd.actors.control.spec import Version
from ray_epd.actors.control.status import Survey
from ray_epd.actors.control.store import MUST_RESTART
from ray_epd.actors.fleet import janitor, ray_calls
from ray_epd.actors.fleet.ray_calls import ask_ray
from ray_epd.actors.transport_choice import Choice, Obstacles, after_trial, choose, trial_pair
from ray_epd.actors.worker.actor import WORKERS, Worker
from ray_epd.actors.worker.spec import Configured, MediaSample, Started, Whereabouts, WorkerSpec
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import ROLES, Config, Role
from ray_epd.connectors import messages as m

_T = TypeVar("_T")
_PLACEMENT_POLL_S = 0.2
_PACKING_WAIT_S = 1.0  # the longest wait for Ray to place a worker on a node that has room
_CAUSE_WAIT_S = 1.0  # the longest wait for Ray to give the cause of a death; recovery waits for it
_RETRY_S = 1.0
_SEEDS_PER_RANK = 1 << 18  # more than there are workers, so that no two have the same seed


class RayLauncher:
    """`actors/control/supervisor/launcher.py` says what each public method promises.

    Workers, connectors and placement groups are named and detached. So they outlive the fleet that has created them,
    and the next fleet finds them by name.
    """

    def __init__(self, application: str) -> None:
        self._application = application
        self._handles: dict[str, Any] = {}
        self._placing = asyncio.Lock()
        self._settled_at = 0.0  # when Ray will have reported the devices of the last removed actor as free

    async def prepare(self) -> None:
        """Makes sure that the actors will end with the application. Call it before any is created."""
        names = await ask_ray(ray_calls.actor_names)
        if self._name("owner") in names:
            raise DeploymentError(
                f"an earlier release of ray-epd runs this application, and has no state to take over: {MUST_RESTART}"
            )
        if self._name("janitor") not in names:
            started = await ask_ray(lambda: janitor.start(self._application))
            await _named("the janitor, on the head node", started.__ray_ready__.remote())

    async def survey(self) -> Survey:
        def look() -> Survey:
            nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
            return Survey(nodes, {node: end_ms / 1000 or inf for node, end_ms in state.get_draining_nodes().items()})

        return await ask_ray(look)

    async def actors(self) -> Collection[str]:
        # The janitor of a deleted application of this name may have ended since `prepare`.
        await ask_ray(lambda: janitor.start(self._application))
        found = await ask_ray(lambda: ray_calls.actors_of(self._application))
        for actor in found:  # only a handle from before an actor's death can ask for its cause
            with suppress(DeploymentError):
                await self._handle(actor)
        return found

    async def reserve(self, workers: Sequence[str], role: Role, version: Version, commit: str | None) -> None:
        first, where = workers[0], version.placement_of(role)
        async with self._placing:  # one at a time and in order, so that each sees what those before it have taken
            if placement.resolve_device(version.config) != "cpu":
                await asyncio.sleep(self._settled_at - time.monotonic())
            node = await ask_ray(lambda: _node_for(where, version.config))
            group = await _named(first, ask_ray(lambda: _group(self._name(first), where, node)))
            if node:
                await ask_ray(lambda: group.wait(_PACKING_WAIT_S))
        while (table := await ask_ray(lambda: placement_group_table(group)))["state"] != "CREATED":
            if table["state"] == "REMOVED":
                raise DeploymentError(f"{first}: its placement group has been removed")
            await asyncio.sleep(_PLACEMENT_POLL_S)
        spec = await self._spec(first, role, version, commit, number=int(first.split("-")[1]))
        bundles = _node_by_node(table["bundles_to_node_id"])
        for rank, worker in enumerate(workers):
            bundle = bundles[rank // where.neighbours]
            own = replace(spec, id=worker, rank=rank, index=spec.index + rank * _SEEDS_PER_RANK)
            options = where.actor_options() | {"scheduling_strategy": PlacementGroupSchedulingStrategy(group, bundle)}
            await self._create(worker, WORKERS[role], (own,), options | {"lifetime": "detached"}, version)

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

    async def configure(self, worker: str, choice: Choice, rendezvous: tuple[str, int] | None) -> Configured | None:
        configured: Configured | None = await self._call(worker, "configure", choice, rendezvous)
        return configured

    async def load(self, worker: str, weights: str) -> Started:
        started: Started = await self._call(worker, "load", weights)
        return started

    async def probe_kv(self, prefill: m.Member, decode: m.Member) -> None:
        """Tests a KV hand-off between two workers.

        They also measure their speeds, but only if both are starting. A later worker takes its peers' speeds, and
        a gang's ranks take those of their rank 0.
        """
        fitting = [
            min(worker.limits.sequence // 2, worker.limits.prompt, worker.limits.load) for worker in (prefill, decode)
        ]
        both_start = "ready" not in (prefill.state, decode.state) and not any(
            w.gang and w.rank for w in (prefill, decode)
        )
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

    async def check(self, role: Role, version: Version, commit: str | None, node: str) -> Configured | None:
        """The process is not detached, so it ends with this fleet too."""
        checker = f"check-{role}-{uuid4().hex[:4]}"
        options: dict[str, Any] = {
            "num_cpus": 0,
            "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=True),
        }
        if placement.resolve_device(version.config) != "cpu":  # vLLM queries the devices, but opens none
            options["runtime_env"] = placement.SEEING_ALL_DEVICES
        try:
            await self._create(
                checker, Worker, (await self._spec(checker, role, version, commit, 0),), options, version
            )
            configured: Configured | None = await self._call(checker, "configure", version.choice, None, who=role)
            return configured
        finally:
            await asyncio.shield(self.remove(checker))

    async def start_connector(self, connector: str, node: str, version: Version) -> m.ConnectorInfo:
        """Starts a node's connector.

        It reserves the pool's size in Ray, or the node's free memory if that is less. Reserving less is acceptable,
        since a pool takes memory only as it fills.
        """
        config = version.config
        free = (await ask_ray(available_resources_per_node)).get(node, {}).get("memory", 0)
        options = {
            "lifetime": "detached",
            "num_cpus": 0,
            "memory": int(min(config.transfer.pool_size, free)) or None,
            "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False),
        }
        args = (connector, self._application, config, placement.resolve_device(config), version.choice)
        await self._create(connector, Connector, args, options, version)
        info: m.ConnectorInfo = await self._call(connector, "start")
        return info

    async def cause_of_death(self, actor: str) -> str | None:
        try:
            async with asyncio.timeout(_CAUSE_WAIT_S):
                await self._handles[actor].__ray_ready__.remote()
        except RayError as error:
            return _why_dead(error)
        except (TimeoutError, KeyError):
            return None
        return None

    async def remove(self, actor: str) -> None:
        await ask_ray(lambda: ray_calls.kill(self._name(actor)))
        self._handles.pop(actor, None)
        self._settled_at = time.monotonic() + _PACKING_WAIT_S

    async def _spec(self, worker: str, role: Role, version: Version, commit: str | None, number: int) -> WorkerSpec:
        config = version.config
        cpus = (await ask_ray(ray.cluster_resources)).get("CPU", 1)
        given = version.runtime_env.get("env_vars", {}).get("OMP_NUM_THREADS", "")
        inherited = ray.get_runtime_context().runtime_env.get("env_vars", {})  # ours, which may be another version's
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
            unset=tuple(name for name in inherited if name not in version.runtime_env.get("env_vars", {})),
            commit=commit,
            checks_adapters=not version.front_end,
        )

    async def _create(
        self, actor: str, cls: type, args: tuple[Any, ...], options: dict[str, Any], version: Version
    ) -> None:
        """Creates an actor in the version's `runtime_env`, unless it exists. Returns before Ray has placed it."""
        variables = version.runtime_env.get("env_vars", {}) | options.get("runtime_env", {}).get("env_vars", {})
        options = options | {"runtime_env": {**version.runtime_env, "env_vars": variables}}
        options |= {"name": self._name(actor), "namespace": ray_calls.NAMESPACE, "get_if_exists": True}
        self._handles[actor] = await _named(actor, ask_ray(lambda: ray.remote(cls).options(**options).remote(*args)))

    async def _handle(self, actor: str) -> Any:
        if actor not in self._handles:
            try:
                self._handles[actor] = await ask_ray(lambda: ray.get_actor(self._name(actor), ray_calls.NAMESPACE))
            except ValueError:
                raise DeploymentError(f"{actor}: its process has ended") from None
        return self._handles[actor]

    async def _call(self, actor: str, method: str, *args: Any, who: str | None = None) -> Any:
        """Ray calls an actor unavailable while it cannot ask its head node whether the actor has died."""
        while True:
            try:
                return await getattr(await self._handle(actor), method).remote(*args)
            except ActorUnavailableError:
                await asyncio.sleep(_RETRY_S)
            except RayError as error:
                raise _plain(who or actor, error) from None

    def _name(self, actor: str) -> str:
        return ray_calls.name_of(self._application, actor)


def _group(name: str, where: placement.Placement, node: str | None) -> Any:
    """Finds or creates a placement group, on `node` if that has room, and else wherever Ray finds some."""
    with suppress(ValueError):
        return get_placement_group(name)
    bundles, strategy = (where.bundles, "STRICT_PACK") if where.on_one_node else (where.blocks, "PACK")
    return placement_group([*bundles], strategy, name=name, lifetime="detached", _soft_target_node_id=node)


def _node_by_node(nodes: Mapping[int, str]) -> list[int]:
    """Orders a group's bundles, given with their nodes. All-to-all kernels take neighbouring ranks to share a node."""
    order = [nodes[bundle] for bundle in sorted(nodes)]
    return sorted(nodes, key=lambda bundle: (order.index(nodes[bundle]), bundle))


def _node_for(where: placement.Placement, config: Config) -> str | None:
    """Chooses the node for a worker or gang whose devices are all on one node. None leaves the choice to Ray.

    Ray also chooses if workers share devices. It reports only the sum of a node's free fractions, which does not tell
    whether any one device has room.
    """
    shares = any(config.role(role).device_fraction < 1 for role in ROLES)
    if shares or not where.on_one_node or not placement.devices(where.bundles[0]):
        return None
    draining, free = state.get_draining_nodes(), available_resources_per_node()
    usable = {node: has for node, has in free.items() if node not in draining and placement.devices(has) % 1 == 0}
    return placement.fullest_node(where.blocks[0], usable)


async def _named(who: str, call: Awaitable[_T]) -> _T:
    try:
        return await call
    except RayError as error:
        raise _plain(who, error) from None
    except (ValueError, TypeError) as error:
        raise DeploymentError(f"{who}: Ray refuses its options: {error}") from None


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
    if "connection error code 2" in report:
        return "its process was killed or has crashed"
    return report.rpartition("The actor is dead because ")[2][-400:]
