"""Answers what operators and proxies ask of the control plane. A change is saved before it is answered."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from ray_epd.actors.control import events as e
from ray_epd.actors.control import preview, rollout, serve_sync
from ray_epd.actors.control.spec import Version
from ray_epd.actors.control.state import State
from ray_epd.actors.control.status import Cause
from ray_epd.actors.control.supervisor.launcher import Launcher
from ray_epd.actors.control.supervisor.saver import Saver
from ray_epd.actors.control.supervisor.serve import ServeFollower
from ray_epd.actors.control.supervisor.startup import files_were_rewritten
from ray_epd.actors.control.supervisor.watching import AskProxies
from ray_epd.actors.control.supervisor.writer import Writer
from ray_epd.actors.control.transitions.rollouts import successor
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import parse
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import ASK_TIMEOUT_S, CallError

_SERVE_WAIT_S = 3.0


class Requests:
    def __init__(
        self,
        application: str,
        writer: Writer,
        saver: Saver,
        serve: ServeFollower,
        launcher: Launcher,
        ask_proxies: AskProxies,
    ) -> None:
        self._application, self._writer, self._saver = application, writer, saver
        self._serve, self._launcher, self._ask_proxies = serve, launcher, ask_proxies

    async def hear_proxy(self, report: m.ProxyReport) -> m.Admitted | m.Refused | None:
        """Returns whether the proxy may take traffic.

        An admission is saved before the proxy hears of it, or the next fleet could drain that proxy's workers.
        """
        verdict = rollout.verdict(self._writer.state, report)
        self._writer.send(e.ProxyHeard(report, verdict))
        if report.phase == "built" and isinstance(verdict, m.Admitted):
            await self._saver.saved()
        return verdict

    async def change(self, message: m.Scale | m.Apply | m.Rollback | m.SetAdapter) -> m.Message | None:
        """Makes an operator's change, and returns once every proxy knows of it."""
        if self._writer.state.current is None:
            raise CallError("the fleet is starting")
        try:
            reply = await self._change(message)
        except DeploymentError as error:
            return m.Refused(str(error))
        last_event = self._writer.state.last_event
        await self._saver.saved()
        await self._ask_proxies(m.Sync(last_event), ASK_TIMEOUT_S)
        return reply

    async def _change(self, message: m.Scale | m.Apply | m.Rollback | m.SetAdapter) -> m.Message | None:
        writer = self._writer
        match message:
            case m.Scale():
                writer.send(e.ScaleAsked(message.replicas))
                return m.Scaled(dict(writer.state.versions[-1].replicas))
            case m.SetAdapter():
                writer.send(e.AdapterAsked(message))
                return None
        rewritten = isinstance(message, m.Apply) and await files_were_rewritten(writer.state, self._launcher)
        with suppress(TimeoutError):  # so that a `serve deploy` from just before counts as the earlier of the two
            async with asyncio.timeout(_SERVE_WAIT_S):
                await self._serve.refresh()
        if answer := writer.state.log.answers.get(message.request):
            return answer
        if isinstance(message, m.Apply):
            return self._apply(message, json.loads(message.entry), rewritten)
        return self._propose(message, _version_to_return_to(writer.state))

    def _apply(self, message: m.Apply, entry: Mapping[str, Any], rewritten: bool) -> m.Applied:
        current = self._writer.state.current
        assert current is not None
        if entry.get("name", self._application) != self._application:
            raise DeploymentError(
                f"the config is for the application '{entry['name']}', and this is '{self._application}'"
            )
        config = parse(args := entry.get("args") or {}).with_software_of(current.config)
        version = replace(Version.of(config, current.environment, current.runtime_env), entry={"args": args})
        ignored = serve_sync.other_differences(current.entry, entry) if current.entry else []
        notes = [f"`{key}` is left as it is: only `serve deploy` changes it." for key in ignored]
        return self._propose(message, version, notes, rewritten=rewritten)

    def _propose(
        self, message: m.Apply | m.Rollback, wanted: Version, notes: list[str] | None = None, *, rewritten: bool = False
    ) -> m.Applied:
        """Compares a version with the current one, and begins the update unless this is a dry run.

        If the model's files were `rewritten`, even an unchanged config begins an update, which reads them again.
        """
        state = self._writer.state
        current = state.current
        assert current is not None
        version = _with_entry(successor(state, wanted), current)
        if version.entry:
            self._serve.check(version.entry)
        differences, costs = preview.differences(current, version), [*preview.costs(current, version), *(notes or ())]
        if rewritten := rewritten and not differences:
            differences, costs = [preview.NEW_FILES], [preview.COST_OF_NEW_FILES]
        is_under_way = state.target and not (
            preview.differences(state.target, version) or serve_sync.has_unseen_deploy(state)
        )
        begins = not (message.dry_run or is_under_way) and bool(
            differences or state.status.rollout or serve_sync.has_unwanted_config(state)
        )
        update = state.log.updates + 1 if begins else None
        answer = m.Applied(differences=differences, costs=costs, update=update, last_event=state.last_event)
        if begins:
            cause: Cause = "epd apply" if isinstance(message, m.Apply) else "epd rollback"
            self._writer.send(e.Proposed(version, cause, message.request, answer, check=rewritten))
        return answer


def _version_to_return_to(state: State) -> Version:
    """While an update runs or is undone, or Serve still has a config that failed, that is the last good version."""
    current, previous = state.current, state.spec.previous
    assert current is not None
    if state.status.rollout or serve_sync.has_unwanted_config(state):
        return current
    if previous is None:
        raise DeploymentError("no other config has served since the application was deployed")
    if previous.environment != current.environment:
        return previous
    # The nodes' own vLLM or ray-epd may have been upgraded since, and that cannot be undone from here.
    config = parse(serve_sync.args_of(previous.entry)) if previous.entry else previous.config
    version = Version.of(config.with_software_of(current.config), previous.environment, previous.runtime_env)
    return replace(version, replicas=previous.replicas, entry=previous.entry)


def _with_entry(version: Version, current: Version) -> Version:
    """Gives a version the entry that Serve will have for it. Its present `entry` says which `args` it runs."""
    proxy, new_proxies = version.config.proxy, version.api != current.api
    proxies = proxy.replicas if proxy != current.config.proxy and not proxy.scales else None
    if not (current.entry and version.entry):
        if new_proxies or proxies:
            raise DeploymentError(
                "this change needs new proxies, and the application was not deployed from a config of its own: "
                "deploy it again the way it was deployed"
            )
        return replace(version, entry=current.entry)
    # A rollback to another `runtime_env` brings back the rest of that version's entry too.
    base = current.entry if version.environment == current.environment else version.entry
    entry = serve_sync.with_args(base, serve_sync.args_of(version.entry), new_proxies=new_proxies, proxies=proxies)
    return replace(version, entry=entry)
