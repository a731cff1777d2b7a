"""A worker's leases on the pool of its node. Each ends with the exit stack that it was given."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, suppress

from msgspec.structs import replace

from ray_epd.actors.scheduling.meter import Meter
from ray_epd.connectors import messages as m
from ray_epd.connectors.pool.disk.reader import LONGEST_WAIT_S
from ray_epd.connectors.rpc.wire import CallError, Link, Peers, expect

_FETCH_TIMEOUT_S = 30.0

Held = ExitStack | AsyncExitStack


class PoolAccess:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        # These links are not watched for silence. The ranks go on copying while this process stalls, so a stall must
        # not end the leases.
        self._pools = Peers(watched=False)

    async def borrow(
        self,
        held: Held,
        pool: m.Address,
        keys: Mapping[m.Address, Sequence[str]],
        user: str,
        *,
        reads_disk: bool = False,
    ) -> m.Extents:
        """Leases entries in `pool`, and returns those that were found. They may be read until `held` closes.

        `keys` groups the entries' keys by the pool that has them now. `pool` fetches those that are elsewhere.
        """
        found: dict[str, m.Extent] = {}
        clock, fetched = asyncio.get_running_loop().time, m.Gathered()
        with suppress(CallError, OSError):
            link, began = await self._pools.link(pool), clock()
            leases = [m.Lease(tuple(keys[at]), user, None if at == pool else at, reads_disk) for at in keys]
            for call in [held.enter_context(link.open(lease)) for lease in leases]:
                leased = expect(m.Extents, await call.next(_FETCH_TIMEOUT_S + LONGEST_WAIT_S * reads_disk))
                self._meter.crossed(clock() - began - leased.fetched.disk_s, leased.fetched.remote_bytes)
                found |= _kept_open(held, leased.found)
                fetched = fetched.plus(leased.fetched)
        return m.Extents(found, fetched)

    async def reserve(self, held: Held, pool: m.Address, reserve: m.Reserve) -> tuple[Link, dict[str, m.Extent]]:
        """Reserves space in `pool`, which may be written until `held` closes. Also returns the link to commit on."""
        link = await self._pools.link(pool)
        return link, _kept_open(held, expect(m.Extents, await held.enter_context(link.open(reserve)).next()).found)


def _kept_open(held: Held, extents: dict[str, m.Extent]) -> dict[str, m.Extent]:
    """Keeps the pool's file open until `held` closes, and returns the extents with a path to that descriptor.

    That path stays valid even if the node's connector, which owns the pool, dies.
    """
    if not extents:
        return {}
    held.callback(os.close, fd := os.open(next(iter(extents.values())).path, os.O_RDWR))
    path = f"/proc/{os.getpid()}/fd/{fd}"
    return {key: replace(extent, path=path) for key, extent in extents.items()}
