"""What the `epd` command prints about a running application."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ray_epd.app.client.connection import DEFAULT_URL
from ray_epd.app.client.status_diff import describe
from ray_epd.configs.plain_text import table
from ray_epd.configs.schema import ROLES

_EVENTS_SHOWN = 10
_MOSTLY_WITHIN = 0.9  # the least share within targets that gets an all-clear; the page has the same


def is_serving(found: Mapping[str, Any]) -> bool:
    """Whether a request would be answered. An older server does not say, so its workers are looked at."""
    can_generate = any(w["role"] != "encoder" and w["state"] == "ready" for w in found["workers"])
    return bool(found.get("serving", found["replicas"] and can_generate))


def status(found: Mapping[str, Any], url: str | None) -> str:
    """Formats an answer of /epd/status. `url` goes into the command that is suggested for a bottleneck."""
    workers = sorted(found["workers"], key=lambda worker: ROLES.index(worker["role"]))
    head = ("worker", "role", "state", "node", "devices", "busy", "running", "waiting", "KV cache")
    notes = [f"{w['id']}: {w['step']}, for {w.get('step_seconds') or 0:.0f} s" for w in workers if w.get("step")]
    notes += [f"{worker['id']} failed: {worker['error']}" for worker in workers if worker.get("error")]
    notes += map(_pool, found["connectors"])
    notes += _targets(found.get("targets") or {})
    parts = (_summary(found), [table([head, *map(_row, workers)])], [*notes, *_advice(found, url)], _events(found))
    return "\n\n".join(filter(None, map("\n".join, parts)))


def logs(found: Mapping[str, Any]) -> str:
    """Formats an answer of /epd/logs."""
    return "\n\n".join(f"==> {found['id']}, {name} <==\n{found[name]}".rstrip() for name in ("stdout", "stderr"))


def _state(found: Mapping[str, Any]) -> str:
    """The server's own word, or for an older server what its workers suggest."""
    if "state" in found:
        return str(found["state"])
    if not found["replicas"]:
        return "starting"
    return "ready" if is_serving(found) and all(w["state"] == "ready" for w in found["workers"]) else "degraded"


def _summary(found: Mapping[str, Any]) -> Iterator[str]:
    yield f"State: {_state(found)}, {'serving' if is_serving(found) else 'NOT SERVING'}"
    if (update := found.get("update")) and update["state"] == "running" and update["step"]:
        yield f"Update: {update['step']}"
    if found.get("error"):
        yield f"Error: {found['error']}"


def _pool(c: Mapping[str, Any]) -> str:
    use = f"{c['bytes_used'] >> 20:,} of {c['bytes_total'] >> 20:,} MiB, {c['leases']} leases"
    return f"Pool on {c['host']}: {'unreachable' if c.get('state') == 'unreachable' else use}"


def _targets(targets: Mapping[str, Any]) -> Iterator[str]:
    """Yields nothing before a request has ended, or for an older server."""
    if (share := targets.get("share_within")) is not None:
        percent = min(round(100 * share), 100 if share == 1 else 99)  # 100% means that none has missed
        whose = " of one proxy replica" if targets.get("partial") else ""
        yield f"Within targets: {percent}% of the last {targets['requests']} requests{whose}"
    if targets.get("why_missed"):
        yield f"Missed: {targets['why_missed']}"
    real, predicted = targets.get("first_token_ms"), targets.get("predicted_first_token_ms")
    if real is not None and predicted is not None:
        yield f"Median first token: {_time(real)}, predicted {_time(predicted)}"


def _time(ms: float) -> str:
    return f"{ms:.0f} ms" if ms < 1000 else f"{ms / 1000:.2f} s"


def _advice(found: Mapping[str, Any], url: str | None) -> Iterator[str]:
    if slowest := found["bottleneck"]:
        yield f"Bottleneck: {slowest['role']}, {slowest['reason']}."
        if slowest["command"]:
            yield f"  {slowest['command']}{'' if url == DEFAULT_URL else f' --url {url}'}"
    elif _state(found) == "ready" and is_serving(found):
        share = (found.get("targets") or {}).get("share_within")
        if share is None or share >= _MOSTLY_WITHIN:
            yield "No stage is holding requests up."
        else:
            yield "Many recent requests missed their targets, though no stage is saturated now."


def _events(found: Mapping[str, Any]) -> Iterator[str]:
    """Yields the latest events, and before them the last failure if it is older, so that it stays in view."""
    events = found.get("events", [])
    shown = events[-_EVENTS_SHOWN:]
    if not any(event["failure"] for event in shown):
        shown = [event for event in events if event["failure"]][-1:] + shown
    if shown:
        yield "Recent events:"
    for event in shown:
        yield f"  {time.strftime('%b %d %H:%M:%S', time.localtime(event['time']))}  {describe(event)}"


def _row(w: Mapping[str, Any]) -> Sequence[object]:
    cache = f"{w['kv_blocks_held'] / w['kv_blocks_total']:.0%}" if w["kv_blocks_total"] > 0 else "-"
    sharing = {"mps": " (MPS)", "turns": " (in turns)"}.get(w.get("sharing", ""), "")
    place = (w["host"] or "-", (" ".join(w["devices"]) or "-") + sharing)
    state = w["state"] + (" (outdated)" if w.get("outdated") else "")
    load = ("-", "-", "-") if w["state"] == "unreachable" else (f"{w['busy']:.0%}", w["running"], w["waiting"])
    return w["id"], w["role"], state, *place, *load, cache
