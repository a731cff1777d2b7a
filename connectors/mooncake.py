"""The Mooncake transport: reads another process's registered memory over TCP, RDMA or Ascend's links."""

import asyncio
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from ray_epd.connectors.background import Background
from ray_epd.connectors.copies import Copies, TransferError, UnsettledError

_PROGRESS_TIMEOUT_S = 5  # a piece that is on its way is dropped after so long without progress
_SETTINGS = {"MC_TRANSFER_TIMEOUT": "10", "MC_TCP_PROGRESS_TIMEOUT_SEC": str(_PROGRESS_TIMEOUT_S)}
_BATCH_PIECES = 512  # over TCP, a few thousand overflow a queue and fail the next batch as well
_BATCH_BYTES = 64 << 20  # so that a slow link still finishes a batch within the timeout
_PEERS_AT_ONCE = 8


def load_engine() -> Any:
    try:
        from mooncake.engine import TransferEngine
    except ImportError as error:
        hint = " (on Debian and Ubuntu: apt-get install libibverbs1)" if "libibverbs" in str(error) else ""
        raise TransferError(f"Mooncake cannot load: {error}{hint}") from None
    return TransferEngine


def pick_protocol(configured: str, device: str) -> str:
    if configured != "auto":
        return configured
    if device == "npu":
        return "ascend"
    active = any("ACTIVE" in state.read_text() for state in Path("/sys/class/infiniband").glob("*/ports/*/state"))
    return "rdma" if active else "tcp"


class Mooncake:
    name = "mooncake"

    def __init__(self, host: str, protocol: str, enter_device: Callable[[], None] | None = None) -> None:
        """`enter_device` runs in each of our threads. Raises TransferError if Mooncake cannot load or start."""
        os.environ.update(_SETTINGS | ({"MC_FORCE_TCP": "1"} if protocol == "tcp" else {}))
        os.environ.setdefault("MC_LOG_LEVEL", "WARNING")
        self._engine = load_engine()()
        _check(self._engine.initialize(host, "P2PHANDSHAKE", protocol, ""), f"start with protocol {protocol}")
        self.endpoint = f"{f'[{host}]' if ':' in host else host}:{self._engine.get_rpc_port()}"
        self._threads = ThreadPoolExecutor(_PEERS_AT_ONCE, "mooncake", enter_device)
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._stalled: set[str] = set()
        self._unsettled = Background()

    def register(self, regions: Mapping[int, int]) -> None:
        """Takes the size of each region by its address."""
        _check(self._engine.batch_register_memory(list(regions), list(regions.values())), "register memory")

    async def read(self, endpoint: str, copies: Copies) -> None:
        """After UnsettledError or a cancellation, the targets may be written until `settled` returns."""
        outcome = asyncio.get_running_loop().create_future()
        self._unsettled.start(self._read(endpoint, copies, outcome))
        if error := await asyncio.shield(outcome):
            raise error

    async def settled(self) -> None:
        """Returns when no read that was started before can write any more."""
        if self._unsettled:
            await asyncio.wait(self._unsettled)

    async def _read(self, endpoint: str, copies: Copies, outcome: asyncio.Future[TransferError | None]) -> None:
        """Each peer has one batch in flight, and its transfers go in order of arrival."""
        async with self._turns.setdefault(endpoint, asyncio.Lock()):
            if endpoint in self._stalled:
                return outcome.set_result(TransferError(f"{endpoint} has stopped answering"))
            if await self._in_thread(endpoint, copies):
                return outcome.set_result(None)
            self._stalled.add(endpoint)
        outcome.set_result(UnsettledError(f"Mooncake could not read from {endpoint}"))
        await self._fence(endpoint, next(copies.chunks(1)))
        self._stalled.remove(endpoint)
        return await asyncio.sleep(_PROGRESS_TIMEOUT_S + 1)

    async def _fence(self, endpoint: str, byte: Copies) -> None:
        """Mooncake keeps the pieces of a failed batch queued, and writes them if the peer wakes, minutes later too.

        The queue is first in, first out. So it is empty once a later read succeeds, or is refused by a dead peer.
        """
        clock = asyncio.get_running_loop().time
        while True:
            began = clock()
            if await self._in_thread(endpoint, byte) or clock() - began < 1:
                return
            await asyncio.sleep(1)  # Mooncake spins while it waits

    def _in_thread(self, endpoint: str, copies: Copies) -> asyncio.Future[bool]:
        def read() -> bool:
            batches = (
                c[i : i + _BATCH_PIECES] for c in copies.chunks(_BATCH_BYTES) for i in range(0, len(c), _BATCH_PIECES)
            )
            lists = ((b.target.tolist(), b.source.tolist(), b.size.tolist()) for b in batches)
            return all(self._engine.batch_transfer_sync_read(endpoint, *batch) == 0 for batch in lists)

        return asyncio.get_running_loop().run_in_executor(self._threads, read)


def _check(code: int, action: str) -> None:
    if code != 0:
        raise TransferError(f"Mooncake could not {action} (code {code})")
