"""Keeps the workers and connectors at their wanted numbers. It is never on a request's path."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, NoReturn

import ray
from ray import serve

from ray_epd.actors import directory
from ray_epd.actors.launcher import Launcher
from ray_epd.actors.roster import Roster
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import ROLES, Backend, Config, Role
from ray_epd.connectors import messages as m
from ray_epd.connectors.wire import CallError, dial, listen

logger = logging.getLogger(__name__)

OWNER = "owner"
_CHECK_PERIOD_S = 1.0
_PROXY_START_S = 600.0
_LONGEST_BACKOFF_S = 60.0


class Fleet:
    async def __init__(self, config: Config) -> None:  # type: ignore[misc]
        """Returns once the application can serve. What it raises shows in `serve status`."""
        application = serve.get_replica_context().app_name
        self._config = config
        self._owner = serve.get_deployment_actor(OWNER)
        self._roster = roster = Roster()
        self._launcher = Launcher(application, config, self._owner, roster)
        self._tasks: set[asyncio.Task[Any]] = set()
        self._connector_nodes: set[str] = set()
        self._backend: Backend

        notes = await self._owner.notes.remote()
        if roster_of_predecessor := notes.get("members"):
            roster.workers = {w.id: w for w in roster_of_predecessor.workers if w.state == "ready"}
            roster.connectors = {c.node: c for c in roster_of_predecessor.connectors}
            roster.started, self._backend = True, notes["backend"]
        await self._launcher.adopt({*roster.workers, *(c.id for c in roster.connectors.values())})
        directory.publish(application, config, await listen(ray.util.get_node_ip_address(), roster.handle))
        roles = notes.get("roles") or await self._start_or_clean_up()

        await self._owner.notes.remote(roles=roles, backend=self._backend, members=roster.members())
        self._spawn(self._leave_notes())
        for node in {*roster.connectors, *(w.node for w in roster.workers.values() if w.node)}:
            self._ensure_connector(node)
        for role in roles:
            for index in range(config.role(role).replicas):
                self._spawn(self._keep_worker(role, index))

    async def _start_or_clean_up(self) -> list[Role]:
        try:
            return await self._start()
        except BaseException:
            for task in self._tasks:
                task.cancel()
            for actor_id in list(self._launcher.actors):
                await self._launcher.remove(actor_id)
            raise

    async def _start(self) -> list[Role]:
        """Starts all workers in step, so that no weights load before every role's config has passed."""
        launcher, roster = self._launcher, self._roster
        ids = [await launcher.create(role, i) for role in ROLES[::-1] for i in range(self._config.role(role).replicas)]
        self._backend = self._choose_backend(next(filter(None, await asyncio.gather(*map(self._place, ids))), None))
        dtypes = dict(zip(ids, await asyncio.gather(*(launcher.configure(i, self._backend) for i in ids)), strict=True))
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
        roster.started = True
        roster.announce()
        return list({worker.role for worker in roster.workers.values()})

    def _choose_backend(self, no_mooncake: str | None) -> Backend:
        """Once, for the whole fleet."""
        wanted = self._config.transfer.backend
        if no_mooncake is None:
            return "mooncake" if wanted == "auto" else wanted
        if wanted == "mooncake":
            raise DeploymentError(f"transfer.backend: {no_mooncake}")
        logger.warning("KV will move by p2p, because %s", no_mooncake)
        return "p2p"

    async def _place(self, worker_id: str) -> str | None:
        no_mooncake = await self._launcher.place(worker_id)
        self._ensure_connector(str(self._roster.workers[worker_id].node))
        return no_mooncake

    async def _keep_worker(self, role: Role, index: int) -> NoReturn:
        launcher = self._launcher
        worker_id = next((known for known in self._roster.workers if known.startswith(f"{role}-{index}-")), None)
        backoff = 1.0
        while True:
            try:
                if worker_id is None:
                    worker_id = await launcher.create(role, index)
                    await self._place(worker_id)
                    await launcher.configure(worker_id, self._backend)
                    await launcher.load(worker_id)
                    await launcher.probe(worker_id)
                await _until_unhealthy(worker_id, self._roster.workers[worker_id].address)
                failure, backoff = None, 1.0
            except DeploymentError as error:
                logger.error("A replacement did not start, next try in %g s: %s", backoff, error)
                failure = m.Member(str(worker_id), role, "failed", "", error=str(error))
            await launcher.remove(str(worker_id))
            worker_id = None
            if failure:
                self._roster.workers[failure.id] = failure
                self._roster.announce()
                await asyncio.sleep(backoff)
                del self._roster.workers[failure.id]
                backoff = min(2 * backoff, _LONGEST_BACKOFF_S)

    def _ensure_connector(self, node: str) -> None:
        if node not in self._connector_nodes:
            self._connector_nodes.add(node)
            self._spawn(self._keep_connector(node))

    async def _keep_connector(self, node: str) -> None:
        connectors = self._roster.connectors
        while node in connectors or any(n["NodeID"] == node and n["Alive"] for n in ray.nodes()):
            try:
                connector = connectors[node] = connectors.get(node) or await self._launcher.start_connector(node)
            except DeploymentError as error:
                logger.error("A connector did not start: %s", error)
                await asyncio.sleep(5)
                continue
            self._roster.announce()
            await _until_unhealthy(connector.id, connector.address)
            del connectors[node]
            await self._launcher.remove(connector.id)
        self._connector_nodes.remove(node)

    async def _leave_notes(self) -> NoReturn:
        while True:
            self._owner.notes.remote(members=self._roster.members())
            await self._roster.changed()

    def _spawn(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)

    def check_health(self) -> None:
        """Should a keeper ever crash, Serve replaces the fleet, and its successor adopts the workers."""
        for task in [task for task in self._tasks if task.done()]:
            self._tasks.remove(task)
            task.result()


async def _until_unhealthy(actor_id: str, address: m.Address | None) -> None:
    assert address is not None
    try:
        link = await dial(address)
        while True:
            try:
                await link.call(m.GetStatus())
            except CallError:
                link.close()
                raise
            with suppress(TimeoutError):
                await asyncio.wait_for(link.closed.wait(), _CHECK_PERIOD_S)
    except CallError as error:
        logger.warning("Replacing %s: %s", actor_id, error)
