"""Writes into the roster what operators and proxies tell the fleet. The reconciler does the rest."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from msgspec import structs

from ray_epd.actors import placement, transport_choice
from ray_epd.actors.control import scaling
from ray_epd.actors.control.state import Roster, TrackedProxy, Update, Version
from ray_epd.configs import digests
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import ROLES, Config, Role
from ray_epd.connectors import messages as m

logger = logging.getLogger(__name__)

PROXY_SILENCE_S = 15.0
AUTOSCALE_PAUSE_S = 600.0
_MOST_ADAPTERS = 1024


def version_of(config: Config, environment: str, runtime_env: Mapping[str, Any], roster: Roster | None) -> Version:
    """Makes a version of a config. What is known of the current version, such as its dtype, is kept if it applies."""
    replicas = {role: config.role(role).replicas for role in ROLES}
    version = Version(digests.whole(config, environment), config, environment, runtime_env, replicas)
    for role in filter(replicas.__getitem__, ROLES):
        placement.place(config, role, placement.resolve_device(config))  # raises for what can never be placed
    if roster is None or (current := roster.current) is None:
        return version
    # When an update removes all prefill workers, the stored config still lists one. Decode thus keeps its KV connector,
    # and need not restart.
    if current.config.prefill.replicas and not config.prefill.replicas:
        prefill = config.prefill.model_copy(update={"replicas": 1})
        kept: dict[str, Any] = {"prefill": prefill}
        if scales := config.autoscale:
            most = scales.max_replicas.model_copy(update={"prefill": 0})
            kept["autoscale"] = scales.model_copy(update={"max_replicas": most})
        version = replace(version, config=config.model_copy(update=kept))
    if config.device_budget and current.config.device_budget:
        placed = Counter(w.member.role for w in roster.workers.values() if w.member.node)
        replicas |= scaling.carried_over(config, current.config, placed & Counter(current.replicas))
    version.commits = current.commits
    if version.model == current.model:
        version.dtype, version.takes_media = current.dtype, current.takes_media
        version.weights = [known.weights for known in roster.versions if known.model == version.model][-1]
        replicas["encoder"] *= current.takes_media
    if version.api == current.api:
        version.front_end = current.front_end
    if digests.transport(version.config) == digests.transport(current.config):
        version.choice = current.choice
    return version


def restarted_roles(current: Version, new: Version) -> list[Role]:
    return [role for role in ROLES if new.replicas[role] and new.settings[role] != current.settings[role]]


def propose(
    roster: Roster, version: Version, *, by_serve: bool = False, check: bool = False, because: str | None = None
) -> int:
    """Begins an update and returns its id. An update that is under way is marked as failed.

    With `check`, the config is checked even if it changes nothing. `because` gives the reason for an update that no
    operator has asked for.
    """
    if roster.update:
        end_update(roster, "a later update took its place")
    current = roster.current
    roster.updates += 1
    update = roster.update = Update(roster.updates, version, by_serve, workers_moved=roster.now)
    roster.serve_has_failed = roster.proxy_lost = False
    if current is None:
        update.checked = True  # each worker checks its own config, and none loads weights until all have passed
        return update.id
    new_roles = [role for role in ROLES if version.replicas[role] and not current.replicas[role]]
    changed = restarted_roles(current, version) or new_roles or version.api != current.api or version.choice is None
    update.checked = not (changed or check)
    roster.failed_starts.clear()
    cause = f"because {because}" if because else f"by `{'serve deploy' if by_serve else 'epd apply'}`"
    roster.record("update", f"Update {update.id} has begun, {cause}")
    return update.id


def deployed(roster: Roster, version: Version) -> None:
    """Records that Serve runs this version, and begins an update if an operator has deployed it.

    Serve reports its version at every start of the fleet, so only an unexpected version comes from an operator.

    If an earlier fleet ended before it could deploy another version to Serve, the reconciler deploys it now.
    """
    for known in roster.versions:
        if known.id == version.id:
            known.entry = version.entry = version.entry or known.entry
    is_news = version.id not in roster.expected
    settled = is_news or version.id == roster.declared
    roster.declared, roster.declared_before = version.id, frozenset() if settled else roster.expected
    if is_news or not roster.versions:
        propose(roster, version, by_serve=True)


def end_update(roster: Roster, error: str | None) -> None:
    update, before = roster.update, roster.current
    assert update is not None
    version, roster.update = update.version, None
    roster.outcome = m.UpdateStatus(id=update.id, state="failed" if error else "done", error=error)
    if error is None:
        roster.current = version
        _forget_adapters(roster, version, before)
        roster.record("update" if before else "start", f"Update {update.id} is done" if before else "Ready to serve")
        return
    logger.error("The %s failed: %s", "update" if before else "start", error)
    roster.failed_starts.clear()
    if before and version.weights and version.weights is not before.weights:
        roster.failed_weights, version.weights.failed_at = version.weights, roster.now
    # Leave the failed config with Serve, so that `serve status` shows the failure. But Serve replaces no proxy while
    # its deployment has failed. So it gets the last good config back if a proxy has died, or if a proxy of an update is
    # already serving.
    proxies_are_old = not roster.proxy_lost and all(
        proxy.version != version.id and (before is None or proxy.api == before.api) for proxy in roster.serving_proxies
    )
    roster.serve_has_failed = update.by_serve and proxies_are_old and not (before and before.id == version.id)
    if before:
        roster.record("update", f"Update {update.id} failed, and is being undone: {error}", failure=True)
    else:
        roster.record("start", f"The application did not start: {error}", failure=True)


def try_another_transport(roster: Roster, version: Version, error: str) -> bool:
    """Restarts all workers with another transport, if that may avoid this error. Returns whether it did.

    This happens only in the first start. Later workers must pair with serving ones, so the transport stays.
    """
    if roster.current or not version.choice:
        return False
    if not (other := transport_choice.after_failure(version.config, version.choice, error)):
        return False
    version.choice = other
    for worker in roster.workers.values():
        worker.gone = True
    logger.warning("%s", other.warning)
    roster.record("start", str(other.warning), failure=True)
    return True


def replace_mps_neighbours(roster: Roster, dead: m.Member) -> None:
    """Marks for replacement the workers that shared a GPU with `dead` under MPS.

    Under MPS, a process that dies or is killed while its kernels run may hang or corrupt the others on its GPU.
    """
    for worker in roster.mps_neighbours(dead):
        worker.gone, name = True, worker.member.id
        roster.record("death", f"{name} is replaced, as it shared a GPU with {dead.id} under MPS", name)


def _forget_adapters(roster: Roster, version: Version, before: Version | None) -> None:
    """Drops the LoRAs that do not belong to the new version, such as those loaded for another model.

    If `api.lora_modules` has changed, the LoRAs that it lists come back even if they were unloaded.
    """
    listed = str(version.config.api.get("lora_modules"))
    relisted = before is not None and listed != str(before.config.api.get("lora_modules"))
    for name, adapter in list(roster.adapters.items()):
        if adapter.is_configured:
            if not version.uses(adapter):
                del roster.adapters[name]
        elif adapter.base != version.base:
            del roster.adapters[name]
            roster.record("adapter", f"LoRA '{name}' was unloaded, since the model has changed")
        elif relisted and not adapter.path:
            del roster.adapters[name]


def scale(roster: Roster, replicas: Mapping[Role, int]) -> dict[Role, int]:
    """Sets the replica counts of `epd scale` and pauses the autoscaler. Returns the counts of all roles."""
    latest = roster.versions[-1]
    changed = [f"{count} {role}" for role, count in replicas.items() if count != latest.replicas[role]]
    set_replicas(roster, replicas)
    if changed:
        roster.record("resize", f"Wanted: {', '.join(changed)}")
    if latest.config.device_budget:
        roster.autoscale_resumes = roster.now + AUTOSCALE_PAUSE_S
        roster.record("autoscale", f"Autoscale pauses for {AUTOSCALE_PAUSE_S / 60:g} minutes, after `epd scale`")
    return dict(latest.replicas)


def set_replicas(roster: Roster, replicas: Mapping[Role, int]) -> None:
    """Sets replica counts on the current version and on any update's, so that they also survive a rollback."""
    for version in roster.versions:
        scaling.check(version.config, version.replicas | dict(replicas), version.takes_media)
    for version in roster.versions:
        version.replicas |= replicas


def set_adapter(roster: Roster, change: m.SetAdapter) -> None:
    """Adds or removes a LoRA at run time, or records the id of one that the config lists."""
    adapter = change.adapter
    if adapter.is_configured:  # each proxy reports the config's LoRAs as it starts, and the first report wins
        known = roster.adapters.get(adapter.name)
        if known is None or (known.is_configured and (known.path, known.base) != (adapter.path, adapter.base)):
            roster.adapters[adapter.name] = adapter
        return
    if adapter.path and adapter.name not in roster.adapters and len(roster.adapters) >= _MOST_ADAPTERS:
        raise DeploymentError(f"{_MOST_ADAPTERS} LoRAs are loaded already; unload one first")
    roster.adapters[adapter.name] = adapter
    if not adapter.path:
        unload_adapter(roster, adapter, hide=change.configured)
    roster.record("adapter", f"LoRA '{adapter.name}' was {'loaded' if adapter.path else 'unloaded'}")


def unload_adapter(roster: Roster, adapter: m.Adapter, *, hide: bool) -> None:
    """Removes a LoRA from the roster.

    With `hide`, an entry without a path stays, so that proxies do not list the config's adapter of this name.
    """
    del roster.adapters[adapter.name]
    if hide:
        roster.adapters[adapter.name] = m.Adapter(name=adapter.name, path="", base=adapter.base)


def hear_proxy(roster: Roster, report: m.ProxyReport, verdict: m.Admitted | m.Refused | None = None) -> bool:
    """Records a proxy's report, and returns whether it has changed.

    If a `verdict` is given, the proxy's phase is set from it now, without waiting for the next report.
    """
    if report.phase == "serving" and roster.serve_has_failed and report.version == roster.declared:
        # An earlier fleet admitted this proxy of the failed version just before it ended. Serve replaces the proxy only
        # if it gets the last good config back.
        roster.serve_has_failed = False
    elif verdict and report.phase in ("built", "serving"):
        report = structs.replace(report, phase="serving" if isinstance(verdict, m.Admitted) else "leaving")
    known = roster.proxies.get(report.id)
    roster.proxies[report.id] = TrackedProxy(report, roster.now)
    if report.error and not (known and known.report.error):
        roster.record("death", f"Proxy {report.id} has failed: {report.error}", failure=True)
    return known is None or known.report != report


def forget_silent_proxies(roster: Roster) -> bool:
    """Removes the proxies that have not reported for `PROXY_SILENCE_S`. Returns whether there were any."""
    known = len(roster.proxies)
    for proxy_id, proxy in list(roster.proxies.items()):
        if roster.now > proxy.heard + PROXY_SILENCE_S:
            del roster.proxies[proxy_id]
            if proxy.report.phase == "serving" and not _was_retired(roster, proxy.report):
                # Serve replaces no replica of a deployment that has failed, so it must get the last good one back.
                roster.proxy_lost, roster.serve_has_failed = True, False
                roster.record("death", f"Proxy {proxy_id} has died, or cannot reach the fleet", failure=True)
    return len(roster.proxies) < known


def _was_retired(roster: Roster, proxy: m.ProxyReport) -> bool:
    """Whether proxies of another version have replaced this one, so that its silence is no failure.

    A proxy reports that it is leaving, but that report is lost if the fleet is replaced at the same moment.
    """
    others = [other for other in roster.serving_proxies if other.version != proxy.version]
    return roster.goal is not None and len(others) >= roster.goal.config.proxy.replicas
