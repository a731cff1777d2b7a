"""What the `epd` command prints about a running application."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ray_epd.app.client.connection import DEFAULT_URL
from ray_epd.app.client.status_diff import describe, untested_vllm
from ray_epd.configs.plain_text import table
from ray_epd.configs.schema import ROLES

_EVENTS_SHOWN = 10
_CHANGES_SHOWN = 3  # for each version
_HEALTHY_SLO_ATTAINMENT = 0.9  # the lowest SLO attainment that is reported as healthy; page.js has the same value


def status(found: Mapping[str, Any], url: str | None) -> str:
    """Formats an answer of /epd/status. `url` goes into the command that is suggested for a bottleneck."""
    workers = sorted(found["workers"], key=lambda worker: ROLES.index(worker["role"]))
    head = ("worker", "role", "state", "node", "devices", "busy", "running", "waiting", "KV cache")
    notes = [f"{w['id']}: {w['step']}, for {w['step_seconds']:.0f} s" for w in workers if w.get("step")]
    notes += [f"{worker['id']} failed: {worker['error']}" for worker in workers if worker.get("error")]
    notes += map(_pool, found["connectors"])
    notes += [_disk(c["host"], c["disk"]) for c in found["connectors"] if c["disk"]]
    notes += _tiers(found["prompt_from"])
    notes += _targets(found["targets"])
    notes += _advice(found, url)
    parts = (
        _summary(found),
        [table([head, *map(_row, workers)])],
        notes,
        _tenants(found),
        _versions(found),
        _events(found),
    )
    return "\n\n".join(filter(None, map("\n".join, parts)))


def logs(found: Mapping[str, Any]) -> str:
    """Formats an answer of /epd/logs."""
    return "\n\n".join(f"==> {found['id']}, {name} <==\n{found[name]}".rstrip() for name in ("stdout", "stderr"))


def _summary(found: Mapping[str, Any]) -> Iterator[str]:
    yield f"State: {found['state']}, {'serving' if found['serving'] else 'NOT SERVING'}"
    if (update := found["update"]) and update["state"] == "running" and update["step"]:
        yield f"Update: {update['step']}"
    if found["error"]:
        yield f"Error: {found['error']}"
    if warning := untested_vllm(found):
        yield warning


def _pool(c: Mapping[str, Any]) -> str:
    use = f"{c['bytes_used'] >> 20:,} of {c['bytes_total'] >> 20:,} MiB, {c['leases']} leases"
    return f"Pool on {c['host']}: {'unreachable' if c['state'] == 'unreachable' else use}"


def _disk(host: str, disk: Mapping[str, Any]) -> str:
    mib = {name: f"{disk[f'bytes_{name}'] >> 20:,}" for name in ("used", "total", "read", "written")}
    figures = [f"{mib['used']} of {mib['total']} MiB", f"{mib['read']} MiB read", f"{mib['written']} MiB written"]
    figures += [f"{disk['damaged']:,} damaged"] * bool(disk["damaged"])
    return f"Disk on {host}: {disk['state']}, {', '.join(figures)}" + f"; {disk['error']}" * bool(disk["error"])


def _tiers(tiers: Mapping[str, Mapping[str, int]]) -> Iterator[str]:
    if tokens := sum(tier["tokens"] for tier in tiers.values()):
        names = {"remote": "another node"}
        used = {names.get(name, name): tier for name, tier in tiers.items() if tier["tokens"]}
        shares = (f"{name} {tier['tokens'] / tokens:.0%} ({tier['bytes'] >> 20:,} MiB)" for name, tier in used.items())
        yield f"Recent prompts came from: {', '.join(shares)}"


def _targets(targets: Mapping[str, Any]) -> Iterator[str]:
    """Yields the lines about SLO attainment and median TTFT. There are none until a request has finished."""
    if (share := targets["share_within"]) is not None:
        whose = " of one proxy replica" if targets["partial"] else ""
        yield f"Within targets: {_share_within(share)} of the last {targets['requests']} requests{whose}"
    if targets["why_missed"]:
        yield f"Missed: {targets['why_missed']}"
    real, predicted = targets["first_token_ms"], targets["predicted_first_token_ms"]
    if real is not None and predicted is not None:
        yield f"Median TTFT: {_time(real)}, predicted {_time(predicted)}"


def _share_within(share: float) -> str:
    return f"{min(round(100 * share), 100 if share == 1 else 99)}%"  # never round up to 100%


def _tenants(found: Mapping[str, Any]) -> Iterator[str]:
    def row(tenant: Mapping[str, Any]) -> Sequence[object]:
        counts = ("requests", "throttled", "prompt_tokens", "cached_tokens", "output_tokens", "media_items")
        quota, share = tenant["tokens_per_minute"], tenant["share_within"]
        left = f"{tenant['tokens_left']:,} of {quota:,}" if quota else "-"
        within = "-" if share is None else _share_within(share)
        return tenant["name"], f"{tenant['weight']:g}", left, *(f"{tenant[count]:,}" for count in counts), within

    if tenants := found.get("tenants"):
        head = ("tenant", "weight", "quota left", "requests", "throttled", "prompt", "cached", "output", "media")
        yield f"Tenants, over the last {tenants[0]['seconds'] // 60} minutes:"
        yield table([(*head, "within targets"), *map(row, tenants)])


def _time(ms: float) -> str:
    return f"{ms:.0f} ms" if ms < 1000 else f"{ms / 1000:.2f} s"


def _advice(found: Mapping[str, Any], url: str | None) -> Iterator[str]:
    if slowest := found["bottleneck"]:
        yield f"Bottleneck: {slowest['role']}, {slowest['reason']}."
        if slowest["command"]:
            yield f"  {slowest['command']}{'' if url == DEFAULT_URL else f' --url {url}'}"
    elif found["state"] == "ready" and found["serving"]:
        share = found["targets"]["share_within"]
        if share is None or share >= _HEALTHY_SLO_ATTAINMENT:
            yield "No stage is holding requests up."
        else:
            yield "Many recent requests missed their targets, though no stage is saturated now."


def _versions(found: Mapping[str, Any]) -> Iterator[str]:
    """Yields the configs that have served, with what each changed, once there has been more than one."""
    if len(versions := found["versions"]) > 1:
        yield "Versions, of which the last is serving:"
        for version in versions:
            changes = [f"{change['key']}: {change['old']} -> {change['new']}" for change in version["changes"]]
            more = [f"and {len(changes) - _CHANGES_SHOWN} more"] * (len(changes) > _CHANGES_SHOWN)
            what = "; ".join([version["cause"], *changes[:_CHANGES_SHOWN], *more])
            yield f"  {_date(version['since'])}  update {version['update']}: {what}"


def _date(at: float) -> str:
    return time.strftime("%b %d %H:%M:%S", time.localtime(at))


def _events(found: Mapping[str, Any]) -> Iterator[str]:
    """Yields the latest events, and before them the last failure if it is older, so that it stays in view."""
    events = found["events"]
    shown = events[-_EVENTS_SHOWN:]
    if not any(event["failure"] for event in shown):
        shown = [event for event in events if event["failure"]][-1:] + shown
    if shown:
        yield "Recent events:"
    for event in shown:
        yield f"  {_date(event['time'])}  {describe(event)}"


def _row(w: Mapping[str, Any]) -> Sequence[object]:
    cache = f"{w['kv_blocks_held'] / w['kv_blocks_total']:.0%}" if w["kv_blocks_total"] > 0 else "-"
    sharing = {"mps": " (MPS)", "turns": " (in turns)"}.get(w["sharing"], "")
    place = (w["host"] or "-", (" ".join(w["devices"]) or "-") + sharing)
    state = w["state"] + (" (outdated)" if w["outdated"] else "")
    load = ("-", "-", "-") if w["state"] == "unreachable" else (f"{w['busy']:.0%}", w["running"], w["waiting"])
    return w["id"], w["role"], state, *place, *load, cache
