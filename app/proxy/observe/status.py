"""Builds the answers of /epd/status and /epd/requests."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import asdict

from ray_epd.app.proxy.observe import targets
from ray_epd.app.proxy.observe.metrics import Observer
from ray_epd.app.proxy.observe.percentiles import percentiles
from ray_epd.app.proxy.observe.trace import Trace
from ray_epd.app.proxy.routing import tiers
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.configs.vllm_args import installed_vllm
from ray_epd.connectors import messages as m
from ray_epd.connectors.records import Usage


async def status(membership: Membership, observer: Observer) -> dict[str, Any]:
    """Asks every worker and connector for its figures. One that does not answer shows as `unreachable`."""
    members, usage = membership.members, dict[str, Usage]()

    async def figures(address: m.Address | None, fallback: m.Message) -> dict[str, Any]:
        answer = await membership.peers.ask(address, m.GetStatus())
        silent = {"state": "unreachable"} if address and not answer else {}
        return asdict(answer or fallback) | {"host": address and address.host} | silent

    async def worker(w: m.Member) -> dict[str, Any]:
        known = {"id": w.id, "role": w.role, "state": w.state, "pid": w.pid, "node": w.node, "devices": w.devices}
        known |= await figures(w.address, m.WorkerStatus(running=0, waiting=0, kv_blocks_held=0))
        if w.error:
            known["error"] = w.error
        if w.step:
            known |= {"step": w.step, "step_seconds": max(0, round(time.time() - w.since))}
        known["outdated"], known["weights"] = w.id in members.outdated, w.weights or None
        known |= {"sharing": w.sharing, "rank": w.rank, "gang": w.gang or None}
        used: Any = known.pop("usage")
        seen = membership.view.workers.get(w.id)
        known["speeds"] = msgspec.to_builtins(seen.speeds) if seen else None
        if known["state"] == "ready":
            usage[w.id] = used
        return known | {name: round(getattr(used, name), 2) for name in ("busy", "queued", "streams")}

    async def connector(c: m.ConnectorInfo) -> dict[str, Any]:
        known = {"id": c.id, "state": "ready", "pid": c.pid, "node": c.node}
        found = await figures(c.address, m.PoolStatus(bytes_used=0, bytes_total=0, leases=0))
        return known | found | {"disk": msgspec.to_builtins(found["disk"])}

    workers, connectors, ended, last_verdict = await asyncio.gather(
        asyncio.gather(*map(worker, members.workers)),
        asyncio.gather(*map(connector, members.connectors)),
        observer.traces.ended(),
        observer.verdicts.of_all_replicas(),
    )
    silent = [found["id"] for found in (*workers, *connectors) if found["state"] == "unreachable"]
    return _health(membership, silent) | {
        "workers": workers,
        "connectors": connectors,
        "replicas": members.wanted,
        "wanted_workers": {role: members.wanted_workers(role) for role in members.wanted},
        "vllm": {"version": installed_vllm().version, "tested": installed_vllm().is_tested},
        "proxy_cores": round(observer.load.cores, 2),
        "bottleneck": msgspec.to_builtins(observer.verdicts.judge(usage, last_verdict)),
        "targets": targets.summary(membership, ended),
        "prompt_from": msgspec.to_builtins(tiers.total(trace.prompt_from for trace in ended.traces)),
        "history": msgspec.to_builtins(members.history),
        "update": msgspec.to_builtins(members.update),
        "versions": msgspec.to_builtins(members.versions),
        "events": msgspec.to_builtins(members.events),
    }


def _health(membership: Membership, silent: Sequence[str]) -> dict[str, Any]:
    """Returns the state that the control plane last reported, downgraded by any problem that this proxy sees."""
    members, fleet = membership.members, membership.fleet
    problems = [f"{', '.join(silent)} did not answer"] if silent and members.started else []
    if members.started and (fleet is None or fleet.closed.is_set()):
        problems.append("the fleet does not answer, so no worker is replaced for now")
    if own := membership.own_problem():
        problems.append(f"this proxy is broken: {own}")
    generators = {worker.id for worker in (*membership.ready("prefill"), *membership.ready("decode"))}
    serving = membership.can_serve and not generators <= set(silent)
    state = members.state
    if problems:
        state = "degraded" if serving else "failed"
    return {"state": state, "serving": serving, "error": "; ".join(filter(None, (members.error, *problems))) or None}


def requests(traces: Sequence[Trace], partial: bool = False) -> dict[str, Any]:
    """Returns the traces with the percentiles of their latencies."""
    ttfts_ms = [trace.first_token_ms for trace in traces if trace.first_token_ms]
    ended = [(t, t.first_token_ms, t.end_ms) for t in traces if t.first_token_ms and t.end_ms]
    tpots_ms = []
    for trace, first, end in ended:
        tokens_after_first = trace.output_tokens / trace.sequences - 1  # in the mean sequence
        if tokens_after_first >= 1:
            tpots_ms.append((end - first) / tokens_after_first)
    totals = [end for trace, _, end in ended if trace.outcome in ("answered", "resumed")]  # the others were cut short
    latency = {"first_token_ms": ttfts_ms, "token_gap_ms": tpots_ms, "total_ms": totals}
    return {
        "now": time.time(),
        "requests": msgspec.to_builtins(traces),
        "partial": partial,
        "latency": {
            name: percentiles(values).rounded(1, "p50", "p90", "p99") if values else None
            for name, values in latency.items()
        },
    }
