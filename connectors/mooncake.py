"""The Mooncake transport: reads another process's registered memory over TCP, RDMA or Ascend's links."""

import asyncio
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from weakref import WeakValueDictionary

from ray_epd.connectors.planner import Copies

# A batch that has failed may go on writing until Mooncake's own timeouts end it. Its memory rests for this long.
SETTLE_S = 30.0

_SETTINGS = {"MC_TRANSFER_TIMEOUT": "10", "MC_TCP_PROGRESS_TIMEOUT_SEC": "5", "MC_LOG_LEVEL": "WARNING"}
_PIECES_IN_FLIGHT = 1024  # over TCP, a few thousand overflow a queue and fail the next batch as well
_PEERS_AT_ONCE = 8


class TransferError(Exception):
    pass


def default_protocol(device: str) -> str:
    if device == "npu":
        return "ascend"
    active = any("ACTIVE" in state.read_text() for state in Path("/sys/class/infiniband").glob("*/ports/*/state"))
    return "rdma" if active else "tcp"


class Mooncake:
    name = "mooncake"

    def __init__(self, host: str, protocol: str, enter_device: Callable[[], None] | None = None) -> None:
        """`enter_device` runs in each of our threads. Raises TransferError if Mooncake cannot load or start."""
        for name, value in (_SETTINGS | ({"MC_FORCE_TCP": "1"} if protocol == "tcp" else {})).items():
            os.environ.setdefault(name, value)
        try:
            from mooncake.engine import TransferEngine
        except ImportError as error:
            hint = " (on Debian and Ubuntu: apt-get install libibverbs1)" if "libibverbs" in str(error) else ""
            raise TransferError(f"Mooncake cannot load: {error}{hint}") from None
        self._engine = TransferEngine()
        _check(self._engine.initialize(host, "P2PHANDSHAKE", protocol, ""), f"start with protocol {protocol}")
        self.endpoint = f"{f'[{host}]' if ':' in host else host}:{self._engine.get_rpc_port()}"
        self._threads = ThreadPoolExecutor(_PEERS_AT_ONCE, "mooncake", enter_device)
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def register(self, regions: Mapping[int, int]) -> None:
        """Takes the size of each region by its address."""
        _check(self._engine.batch_register_memory(list(regions), list(regions.values())), "register memory")

    async def read(self, endpoint: str, copies: Copies) -> None:
        """Each peer has one batch in flight, and transfers from the same peer go in order of arrival."""
        async with self._turns.setdefault(endpoint, asyncio.Lock()):
            await asyncio.get_running_loop().run_in_executor(self._threads, self._read, endpoint, copies)

    def _read(self, endpoint: str, copies: Copies) -> None:
        for start in range(0, len(copies), _PIECES_IN_FLIGHT):
            batch = copies[start : start + _PIECES_IN_FLIGHT]
            lists = (batch.target.tolist(), batch.source.tolist(), batch.size.tolist())
            _check(self._engine.batch_transfer_sync_read(endpoint, *lists), f"read from {endpoint}")


def _check(code: int, action: str) -> None:
    if code != 0:
        raise TransferError(f"Mooncake could not {action} (code {code})")
