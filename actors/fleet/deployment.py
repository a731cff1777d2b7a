"""The fleet's Serve deployment: it starts the workers and connectors, keeps them running, and resizes on request.

It is on no request's usual path. If it is replaced, its successor takes over the running actors from the owner.
"""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, NoReturn

import ray
from ray import serve

from ray_epd.actors import metrics
from ray_epd.actors.fleet import discovery, scaling
from ray_epd.actors.fleet.charges import FleetCharges
from ray_epd.actors.fleet.lifecycle import Launcher
from ray_epd.actors.fleet.registry import Roster
from ray_epd.actors.fleet.supervisor import Crew, until_unhealthy
from ray_epd.actors.transport_choice import Choice
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import ROLES, Config
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import Caller, CallError, Peers, listen

logger = logging.getLogger(__name__)

OWNER = "owner"
_PROXY_START_S = 600.0
_CONNECTOR_RETRY_S = 5.0


class Fleet:
    async def __init__(self, config: Config) -> None:  # type: ignore[misc]
        """Returns once the application can serve. What it raises shows in `serve status`."""
        application = serve.get_replica_context().app_name
        self._config = config
        self._owner = serve.get_deployment_actor(OWNER)
        self._roster = roster = Roster()
        self._launcher = Launcher(application, config, self._owner, roster)
        self._charges = FleetCharges()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._connector_nodes: set[str] = set()
        self._choice: Choice
        self._takes_media: bool
        self._crew: Crew | None = None
        roster.relabels, roster.guarded = scaling.relabels(config), bool(config.api_keys())

        notes = await self._owner.notes.remote()
        if roster_of_predecessor := notes.get("members"):
            roster.workers = {w.id: w for w in roster_of_predecessor.workers if w.state in ("ready", "draining")}
            roster.connectors = {c.node: c for c in roster_of_predecessor.connectors}
            roster.started, roster.wanted = True, roster_of_predecessor.wanted
            self._choice, self._takes_media = notes["choice"], notes["takes_media"]
        await self._launcher.adopt({*roster.workers, *(c.id for c in roster.connectors.values())})
        discovery.publish(application, config, await listen(ray.util.get_node_ip_address(), self._handle))
        if not roster.started:
            await self._start_or_clean_up()

        await self._owner.notes.remote(choice=self._choice, takes_media=self._takes_media, members=roster.members())
        self._spawn(self._leave_notes())
        peers = Peers(watched=False)
        self._spawn(metrics.export_to_ray(lambda: metrics.of_fleet(roster.members(), peers)))
        for node in {*roster.connectors, *(w.node for w in roster.workers.values() if w.node)}:
            self._ensure_connector(node)
        self._crew = Crew(self._launcher, roster, self._start_worker, self._spawn)
        self._crew.resize()

    async def _start_or_clean_up(self) -> None:
        """A start that fails removes every actor that it has created, so that their devices are free again."""
        try:
            await self._start()
        except BaseException:
            for task in self._tasks:
                task.cancel()
            for actor_id in {*self._roster.workers, *self._launcher.actors}:
                await self._launcher.remove(actor_id)
            raise

    async def _start(self) -> None:
        """Starts all workers in step, so that no weights load before every role's config has passed."""
        launcher, roster = self._launcher, self._roster
        ids = [launcher.enlist(role) for role in ROLES[::-1] for _ in range(self._config.role(role).replicas)]
        await asyncio.gather(*map(launcher.place, ids))
        self._choice = await launcher.choose_transport()
        if self._choice.warning and self._config.prefill.replicas:
            logger.warning("%s", self._choice.warning)
        for worker in roster.workers.values():
            self._ensure_connector(str(worker.node))
        dtypes = dict(zip(ids, await asyncio.gather(*(launcher.configure(i, self._choice) for i in ids)), strict=True))
        for unneeded in [worker_id for worker_id in ids if dtypes[worker_id] is None]:
            del dtypes[unneeded]
            await launcher.remove(unneeded)
        if len(set(dtypes.values())) > 1:
            raise DeploymentError(f"dtype: the workers disagree ({dtypes}); set `engine.dtype`")
        await asyncio.gather(*map(launcher.load, dtypes))
        await asyncio.gather(*map(launcher.probe, dtypes))
        try:
            async with asyncio.timeout(_PROXY_START_S):
                if error := await roster.first_proxy:
                    raise DeploymentError(f"the proxy did not start: {error}")
                while not all(w.node in roster.connectors for w in roster.workers.values()):
                    await roster.changed()
        except TimeoutError:
            raise DeploymentError(f"no proxy or connector was ready {_PROXY_START_S:g} s after the workers") from None
        self._takes_media = any(worker.takes_media for worker in roster.workers.values())
        roster.wanted = {role: sum(worker.role == role for worker in roster.workers.values()) for role in ROLES}
        roster.started = True
        roster.announce()

    async def _start_worker(self, worker_id: str) -> None:
        """Starts one worker in a running fleet, as a replacement or an addition."""
        await self._launcher.place(worker_id)
        self._ensure_connector(str(self._roster.workers[worker_id].node))
        await self._launcher.configure(worker_id, self._choice)
        await self._launcher.load(worker_id)
        await self._launcher.probe(worker_id)

    async def _handle(self, message: m.Message, caller: Caller) -> m.Message | None:
        roster = self._roster
        if isinstance(message, m.Charged | m.FollowCharges | m.Try):
            await self._charges.handle(message, caller)
            return None
        if not isinstance(message, m.Scale):
            return await roster.handle(message, caller)
        if self._crew is None:
            raise CallError("the fleet is starting")
        try:
            scaling.check(self._config, wanted := roster.wanted | message.replicas, self._takes_media)
        except DeploymentError as error:
            return m.Refused(str(error))
        roster.wanted = wanted
        self._crew.resize()
        await self._owner.notes.remote(members=roster.members())
        return m.Scaled(wanted)

    def _ensure_connector(self, node: str) -> None:
        if node not in self._connector_nodes:
            self._connector_nodes.add(node)
            self._spawn(self._keep_connector(node))

    async def _keep_connector(self, node: str) -> None:
        """Keeps a connector running on a node for as long as the node lives."""
        connectors = self._roster.connectors
        while node in connectors or any(n["NodeID"] == node and n["Alive"] for n in ray.nodes()):
            try:
                connector = connectors.get(node) or await self._launcher.start_connector(node, self._choice)
            except DeploymentError as error:
                logger.error("A connector did not start: %s", error)
                await asyncio.sleep(_CONNECTOR_RETRY_S)
                continue
            connectors[node] = connector
            self._roster.announce()
            await until_unhealthy(connector.id, connector.address)
            del connectors[node]
            await self._launcher.remove(connector.id)
        self._connector_nodes.remove(node)

    async def _leave_notes(self) -> NoReturn:
        """Keeps the owner's copy of the roster current, for this fleet's successor."""
        while True:
            self._owner.notes.remote(members=self._roster.members())
            await self._roster.changed()

    def _spawn(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Starts a background task, which `check_health` watches."""
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        return task

    def check_health(self) -> None:
        """Raises if a background task has crashed. Serve then replaces the fleet, and the new one adopts the actors."""
        for task in [task for task in self._tasks if task.done()]:
            self._tasks.remove(task)
            if not task.cancelled():
                task.result()
