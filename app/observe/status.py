"""Builds the answers of /epd/status and /epd/requests."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import asdict

from ray_epd.actors.fleet import bottleneck
from ray_epd.app.observe.trace import Trace
from ray_epd.app.routing.membership import Membership
from ray_epd.configs.schema import ROLES, Role
from ray_epd.connectors import messages as m
from ray_epd.connectors.records import Usage


async def status(membership: Membership) -> dict[str, Any]:
    """Asks every worker and connector for its figures. One that does not answer shows as `unreachable`."""
    members = membership.members
    usage: dict[Role, list[Usage]] = {role: [] for role in ROLES}

    async def figures(address: m.Address | None, fallback: m.Message) -> dict[str, Any]:
        answer = await membership.peers.ask(address, m.GetStatus())
        silent = {"state": "unreachable"} if address and not answer else {}
        return asdict(answer or fallback) | {"host": address and address.host} | silent

    async def worker(w: m.Member) -> dict[str, Any]:
        known = {"id": w.id, "role": w.role, "state": w.state, "pid": w.pid, "node": w.node, "devices": w.devices}
        known |= await figures(w.address, m.WorkerStatus(running=0, waiting=0, kv_blocks_held=0))
        if w.error:
            known["error"] = w.error
        used: Any = known.pop("usage")
        if known["state"] == "ready":
            usage[w.role].append(used)
        return known | {name: round(getattr(used, name), 2) for name in ("busy", "queued", "streams")}

    async def connector(c: m.ConnectorInfo) -> dict[str, Any]:
        known = {"id": c.id, "state": "ready", "pid": c.pid, "node": c.node}
        return known | await figures(c.address, m.PoolStatus(bytes_used=0, bytes_total=0, leases=0))

    workers, connectors = await asyncio.gather(
        asyncio.gather(*map(worker, members.workers)), asyncio.gather(*map(connector, members.connectors))
    )
    slowest = msgspec.to_builtins(bottleneck.find(usage, members.wanted, members.relabels))
    return {"workers": workers, "connectors": connectors, "replicas": members.wanted, "bottleneck": slowest}


def requests(traces: Sequence[Trace]) -> dict[str, Any]:
    """Returns the traces with the percentiles of their latencies."""
    firsts = [trace.first_token_ms for trace in traces if trace.first_token_ms]
    ended = [(t, t.first_token_ms, t.end_ms) for t in traces if t.first_token_ms and t.end_ms]
    gaps = []
    for trace, first, end in ended:
        tokens_after_first = trace.output_tokens / trace.sequences - 1  # in the mean sequence
        if tokens_after_first >= 1:
            gaps.append((end - first) / tokens_after_first)
    latency = {"first_token_ms": firsts, "token_gap_ms": gaps, "total_ms": [end for *_, end in ended]}
    return {
        "now": time.time(),
        "requests": msgspec.to_builtins(traces),
        "latency": {name: _percentiles(values) for name, values in latency.items()},
    }


def _percentiles(values: Sequence[float]) -> dict[str, float] | None:
    return {f"p{p}": round(float(np.percentile(values, p)), 1) for p in (50, 90, 99)} if values else None
