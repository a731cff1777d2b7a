"""The fleet's Serve deployment: it runs the control plane, and passes on what Serve, proxies and operators ask for.

Requests do not normally pass through it. Serve runs two replicas while it replaces one, and the one that saved the
state last *leads*. The other stands by, and takes over again if the leader dies. So a replica that fails costs nothing.
"""

import asyncio
import os
import random
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NoReturn

import ray
from ray import serve

from ray_epd.actors import metrics
from ray_epd.actors.autoscale.autoscaler import Autoscaler
from ray_epd.actors.control import events as e
from ray_epd.actors.control import summary
from ray_epd.actors.control.state import State
from ray_epd.actors.control.status import FleetStatus
from ray_epd.actors.control.store import StateStore, SupersededError
from ray_epd.actors.control.supervisor import liveness
from ray_epd.actors.control.supervisor.loop import Supervisor
from ray_epd.actors.control.supervisor.requests import Requests
from ray_epd.actors.control.supervisor.saver import Saver
from ray_epd.actors.control.supervisor.serve import Build, ServeFollower, report
from ray_epd.actors.control.supervisor.writer import Writer
from ray_epd.actors.fleet.crash_records import FleetCrashRecords
from ray_epd.actors.fleet.ray_launcher import RayLauncher
from ray_epd.actors.fleet.ray_store import RayRevisions
from ray_epd.actors.fleet.registry import Registry
from ray_epd.actors.fleet.serve_link import RayServeLink
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import Config
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import Caller, CallError, Peers, listen

_POLL_S = 0.05


class Fleet:
    async def __init__(self, config: Config, environment: str) -> None:  # type: ignore[misc]
        """`environment` is a digest of the application's `runtime_env`. Serve calls `reconfigure` next."""
        context = serve.get_replica_context()
        self._application = context.app_name
        self._build = Build(config, environment, dict(ray.get_runtime_context().runtime_env), str(context.code_version))
        self._launcher, self._serve = RayLauncher(self._application), RayServeLink(self._application)
        self._store = StateStore(RayRevisions(self._application))
        self._crash_records, self._registry = FleetCrashRecords(), Registry()
        self._requests: Requests | None = None  # while this replica leads
        self._knows_who_leads = asyncio.Event()  # clear while it takes over
        self._address = await listen(ray.util.get_node_ip_address(), self._handle)
        await self._launcher.prepare()
        self._writer = await self._take_over(is_starting=True)
        self._running = asyncio.create_task(self._run())

    async def reconfigure(self, user_config: Mapping[str, Any]) -> None:
        """Waits until the application's first start has ended. If it has failed, `serve status` shows this error.

        A later config's failure shows there through its proxies, which do not start. The `user_config` is read with the
        rest of Serve's config; see `ServeFollower`.
        """
        while (state := self._writer.state).current is None:
            await self.check_health()
            if state.update is None and state.log.outcome and not (state.workers or state.status.removing):
                await asyncio.sleep(2 * _POLL_S)  # for the proxies to hear of it
                raise DeploymentError(state.log.outcome.error)
            await asyncio.sleep(_POLL_S)

    async def check_health(self) -> None:
        """Keeps raising once the control plane has crashed. Serve then replaces the fleet, and no worker is lost."""
        if self._running.done():
            self._running.result()

    async def _take_over(self, *, is_starting: bool = False) -> Writer:
        """Reads the state, adds this replica's config to it, and saves it. Only that last step ends another's lead."""
        self._knows_who_leads.clear()
        survey, reading, read_after = await self._launcher.survey(), None, None
        while True:
            writer = Writer(await self._store.read() or State(status=FleetStatus(serial=random.getrandbits(16))))
            # Serve's config must be no older than the state. It is read again only if it may be, because the leader
            # goes on saving, and a slow try would lose every time.
            if is_starting and read_after != writer.state.spec.deploy:
                reading, read_after = await self._serve.read(), writer.state.spec.deploy
            writer.send(e.TookOver())
            writer.send(e.Surveyed(survey))
            if reading:
                report(writer, reading, self._build, is_starting=True)
            with suppress(SupersededError):
                await self._store.write(self._address, writer.state)
                return writer

    async def _run(self) -> NoReturn:
        while True:
            try:
                await self._lead()
            except* SupersededError:
                await self._stand_by()
            self._writer = await self._take_over()

    async def _lead(self) -> None:
        writer, ask_proxies, peers = self._writer, self._registry.ask_proxies, Peers(watched=False)
        saver = Saver(writer, self._store, self._address, self._announce)
        follower = ServeFollower(writer, saver, self._serve, self._build)
        self._announce(writer.state)
        self._requests = Requests(self._application, writer, saver, follower, self._launcher, ask_proxies)
        self._knows_who_leads.set()
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(Supervisor(writer, saver, self._store, self._launcher, ask_proxies).run())
                tasks.create_task(follower.run())
                tasks.create_task(Autoscaler(writer, ask_proxies).run())
                tasks.create_task(
                    metrics.export_to_ray(lambda: metrics.of_fleet(self._registry.members, peers), self._application)
                )
        finally:
            self._requests = None
            self._registry.close()  # so that the proxies look for the next leader

    async def _stand_by(self) -> None:
        """Returns once the replica that saved last has died, or no longer answers."""
        dead = None
        while (leader := await self._store.leader()) not in (None, dead, self._address):
            assert leader is not None
            await liveness.until_dead(dead := leader)

    def _announce(self, state: State) -> None:
        keyed_environment = self._build.environment if os.environ.get("VLLM_API_KEY") else None
        self._registry.announce(summary.members(state, keyed_environment=keyed_environment))

    async def _handle(self, message: m.Message, caller: Caller) -> m.Message | None:
        await self._knows_who_leads.wait()
        if requests := self._requests:
            with suppress(SupersededError):
                return await self._answer(requests, message, caller)
        caller.link.close()
        raise CallError("this fleet does not lead")

    async def _answer(self, requests: Requests, message: m.Message, caller: Caller) -> m.Message | None:
        match message:
            case m.ProxyReport():
                return await requests.hear_proxy(message)
            case m.Tallies():
                self._writer.send(e.TrafficHeard(message.by_worker))
            case m.Scale() | m.Apply() | m.Rollback() | m.SetAdapter():
                return await requests.change(message)
            case m.GetFrontEnd(api=api):
                return next(
                    (m.Blob(v.front_end) for v in self._writer.state.versions if v.api == api and v.front_end), None
                )
            case m.CrashesRecorded() | m.FollowCrashRecords() | m.Try():
                await self._crash_records.handle(message, caller)
            case _:
                return await self._registry.handle(message, caller)
        return None
