"""The fleet's Serve deployment: it runs the supervisor, and passes on what Serve, proxies and operators ask for.

Requests do not normally pass through it. After a crash or a new version, the next fleet takes over the roster from the
owner actor.
"""

import asyncio
import json
import os
import pickle
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NoReturn

import ray
from ray import serve
from ray.exceptions import RayError

from ray_epd.actors import metrics
from ray_epd.actors.autoscale.autoscaler import Autoscaler
from ray_epd.actors.control import changes, rollout, summary
from ray_epd.actors.control.launcher import SupersededError
from ray_epd.actors.control.startup import files_were_rewritten
from ray_epd.actors.control.state import Roster, Version
from ray_epd.actors.control.supervisor import Supervisor
from ray_epd.actors.fleet import preview, serve_config
from ray_epd.actors.fleet.crash_records import FleetCrashRecords
from ray_epd.actors.fleet.ray_launcher import RayLauncher
from ray_epd.actors.fleet.registry import Registry
from ray_epd.configs import digests
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import Config, parse
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import Caller, CallError, Peers, listen

_UNDO_POLL_S = 2.0
_NEWS_WAIT_S = 4.0


class Fleet:
    async def __init__(self, config: Config, environment: str) -> None:  # type: ignore[misc]
        """`environment` is a digest of the application's `runtime_env`. Serve calls `reconfigure` next."""
        self._application = serve.get_replica_context().app_name
        self._config, self._environment = config, environment
        self._runtime_env = dict(ray.get_runtime_context().runtime_env)
        self._crash_records = FleetCrashRecords()
        self._registry = Registry(lambda: summary.members(self._roster, has_key=bool(os.environ.get("VLLM_API_KEY"))))
        self._has_roster = asyncio.Event()
        self._running: asyncio.Task[Any] | None = None

    async def reconfigure(self, user_config: Mapping[str, Any]) -> None:
        """Takes a config from Serve. For the application's first config, waits until the application is ready.

        If the first config fails, this raises, and the error shows in `serve status`. If a later one fails, its proxies
        fail to start, and that shows there instead.
        """
        config = parse(args).with_vllm_of(self._config) if (args := user_config.get("args")) else self._config
        if self._running is None:
            await self._take_over()
        entry = await asyncio.to_thread(serve_config.get, self._application)  # read after the roster, so it is no older
        roster = self._roster
        version = changes.version_of(config, self._environment, self._runtime_env, roster)
        latest = self._id_of(entry)  # Serve may have been given a later config meanwhile
        if latest == version.id:
            version.entry = entry
        if latest in (None, version.id) or roster.current is None:  # if not, Serve is about to bring the later one
            changes.deployed(roster, version)
        self._deployed = version.id, user_config
        self._supervisor.wake()
        self._running = self._running or asyncio.create_task(self._run())
        while roster.current is None:
            await asyncio.sleep(0.05)
            await self.check_health()
            if roster.current is None and roster.update is None and roster.outcome:
                await asyncio.sleep(0.1)  # for the supervisor to begin removing the actors, and to tell the proxies
                await self._supervisor.save()
                raise DeploymentError(roster.outcome.error)

    def _id_of(self, entry: serve_config.Entry | None) -> str | None:
        """The id of the version that an entry of Serve's config stands for. None if Serve could not build it."""
        with suppress(DeploymentError):
            if entry:
                return digests.whole(parse(serve_config.args_of(entry)).with_vllm_of(self._config), self._environment)
        return None

    async def _latest(self) -> str | None:
        """The id of the version that Serve was given last."""
        try:
            return self._id_of(await asyncio.to_thread(serve_config.get, self._application))
        except RayError as error:
            raise DeploymentError(f"Serve did not give its config: {error}") from None

    async def _serve_has_news(self) -> bool:
        return await self._latest() not in (None, *self._roster.expected)

    async def _notice_undoing(self) -> NoReturn:
        """Notices when an operator undoes an update by deploying the running config again.

        If that happens before the config that we gave Serve has taken effect, Serve sees no change and does not call
        `reconfigure`. So we poll.
        """
        roster = self._roster
        while True:
            await asyncio.sleep(_UNDO_POLL_S)
            (ours, user_config), expected = self._deployed, roster.expected
            if ours not in expected:
                with suppress(DeploymentError):
                    if await self._latest() == ours and roster.expected == expected:
                        await self.reconfigure(user_config)

    async def _take_over(self) -> None:
        launcher = self._launcher = RayLauncher(self._application)
        saved = await launcher.take_over(await listen(ray.util.get_node_ip_address(), self._handle))
        roster: Roster = pickle.loads(saved) if saved else Roster()  # from our own predecessor, through Ray
        if roster.current is None:  # a first start begins anew, and keeps only its history
            roster = Roster(events=roster.events, event_counts=roster.event_counts, departed=roster.departed)
        self._roster = roster
        self._supervisor = Supervisor(roster, launcher, self._registry, self._application, self._serve_has_news)

    async def _run(self) -> None:
        peers = Peers(watched=False)
        exporting = asyncio.create_task(metrics.export_to_ray(lambda: metrics.of_fleet(self._registry.members, peers)))
        noticing = asyncio.create_task(self._notice_undoing())
        autoscaler = Autoscaler(self._roster, self._registry.ask_proxies, self._supervisor.wake)
        loops = [asyncio.create_task(loop) for loop in (self._supervisor.run(), autoscaler.run())]
        self._registry.announce()
        self._has_roster.set()
        try:
            await asyncio.gather(*loops)
        finally:
            for task in (exporting, noticing, *loops):
                task.cancel()
            self._registry.close()  # so that the proxies look for our successor

    async def check_health(self) -> None:
        """Keeps raising once the supervisor has crashed. Serve then replaces the fleet, and no worker is lost."""
        if self._running and self._running.done():
            self._running.result()

    async def _handle(self, message: m.Message, caller: Caller) -> m.Message | None:
        await self._has_roster.wait()
        if self._running is None or self._running.done():
            caller.link.close()
            raise CallError("this fleet has been replaced")
        match message:
            case m.CrashesRecorded() | m.FollowCrashRecords() | m.Try():
                await self._crash_records.handle(message, caller)
                return None
            case m.ProxyReport():
                return await self._judge(message)
            case m.Scale() | m.Apply() | m.SetAdapter():
                try:
                    return await self._change(message)
                except DeploymentError as error:
                    return m.Refused(str(error))
                except SupersededError:
                    raise CallError("this fleet has been replaced") from None
        return await self._registry.handle(message, caller)

    async def _judge(self, report: m.ProxyReport) -> m.Admitted | m.Refused | None:
        """Records a proxy's report, and returns whether the proxy may take traffic.

        An admission is saved before the proxy hears of it, or the next fleet could drain that proxy's workers.
        """
        verdict = rollout.verdict(self._roster, report)
        if changes.hear_proxy(self._roster, report, verdict):
            self._supervisor.wake()
        if report.phase == "built" and isinstance(verdict, m.Admitted):
            try:
                await self._supervisor.publish()
            except (DeploymentError, SupersededError):
                return None  # it asks again
        return verdict

    async def _change(self, message: m.Scale | m.Apply | m.SetAdapter) -> m.Message | None:
        """Applies an operator's change. Returns once it has been saved, and every proxy knows of it."""
        roster = self._roster
        reply: m.Message | None = None
        if roster.current is None:
            raise CallError("the fleet is starting")
        rewritten = isinstance(message, m.Apply) and await files_were_rewritten(roster, self._launcher)
        # If a `serve deploy` came just before this `epd apply`, wait until it reaches us, or it would replace this
        # later change.
        with suppress(TimeoutError, DeploymentError):
            async with asyncio.timeout(_NEWS_WAIT_S):
                while isinstance(message, m.Apply) and await self._serve_has_news():
                    await asyncio.sleep(0.2)
        match message:
            case m.Scale():
                reply = m.Scaled(changes.scale(roster, message.replicas))
            case m.Apply():
                reply = self._apply(json.loads(message.entry), roster.current, rewritten, dry_run=message.dry_run)
            case m.SetAdapter():
                changes.set_adapter(roster, message)
        last_event = roster.last_event
        self._supervisor.wake()
        await self._supervisor.save()
        await self._registry.ask_proxies(m.Sync(last_event))
        return reply

    def _apply(self, entry: Mapping[str, Any], current: Version, rewritten: bool, *, dry_run: bool) -> m.Applied:
        """Compares a config with the current one, and begins the update unless this is a dry run.

        If the model's files were `rewritten`, even an unchanged config begins an update, which reads them again.
        """
        roster, args = self._roster, entry.get("args") or {}
        if entry.get("name", self._application) != self._application:
            raise DeploymentError(
                f"the config is for the application '{entry['name']}', and this is '{self._application}'"
            )
        config = parse(args).with_vllm_of(current.config)
        version = changes.version_of(config, current.environment, current.runtime_env, self._roster)
        new_proxies = version.api != current.api
        proxies = config.proxy.replicas if config.proxy != current.config.proxy and not config.proxy.scales else None
        costs = list(preview.costs(current, version))
        if current.entry:
            version.entry = serve_config.with_args(current.entry, args, new_proxies=new_proxies, proxies=proxies)
            ignored = serve_config.other_differences(current.entry, entry)
            costs += [f"`{key}` is left as it is: only `serve deploy` changes it." for key in ignored]
        elif new_proxies or proxies:
            raise DeploymentError(
                "this change needs new proxies, and the application was not deployed from a config of its own: "
                "deploy it again the way it was deployed"
            )
        differences, last_event = preview.differences(current, version), roster.last_event
        if rewritten := rewritten and not differences:
            differences, costs = [preview.NEW_FILES], [preview.COST_OF_NEW_FILES]
        under_way = roster.update is not None and not preview.differences(roster.update.version, version)
        mends_serve = roster.serve_has_failed or roster.survey.build_error
        wanted = not (dry_run or under_way) and (differences or roster.update or mends_serve)
        if wanted and roster.survey.build_error:
            roster.declared = ""  # Serve has none of our versions, so it must be given one
        update = changes.propose(roster, version, check=rewritten) if wanted else None
        return m.Applied(differences=differences, costs=costs, update=update, last_event=last_event)
