"""The answer of /epd/status. Each figure is asked from the process that has it."""

import asyncio
from contextlib import suppress
from typing import Any

from msgspec.structs import asdict

from ray_epd.app.membership import Membership
from ray_epd.connectors import messages as m
from ray_epd.connectors.wire import CallError

_TIMEOUT_S = 2.0


async def status(membership: Membership) -> dict[str, Any]:
    async def figures(address: m.Address | None, unknown: m.Message) -> dict[str, Any]:
        with suppress(CallError):
            if address and (answer := await membership.peers.call(address, m.GetStatus(), _TIMEOUT_S)):
                return asdict(answer)
        return asdict(unknown) | ({"state": "unreachable"} if address else {})

    async def worker(w: m.Member) -> dict[str, Any]:
        known = {"id": w.id, "role": w.role, "state": w.state, "pid": w.pid, "node": w.node, "devices": w.devices}
        if w.error:
            known["error"] = w.error
        return known | await figures(w.address, m.WorkerStatus(0, 0, 0))

    async def connector(c: m.Connector) -> dict[str, Any]:
        known = {"id": c.id, "state": "ready", "pid": c.pid, "node": c.node}
        return known | await figures(c.address, m.PoolStatus(0, 0, 0))

    members = membership.members
    workers, connectors = (
        asyncio.gather(*map(worker, members.workers)),
        asyncio.gather(*map(connector, members.connectors)),
    )
    return {"workers": await workers, "connectors": await connectors}
