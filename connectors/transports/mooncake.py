"""The Mooncake transport: reads another process's registered memory over TCP, RDMA or Ascend's links."""

import asyncio
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import import_module, metadata
from math import inf
from typing import Any, NoReturn
from weakref import WeakValueDictionary

from ray_epd.connectors.layout.copies import Copies, TransferError, UnsettledError
from ray_epd.connectors.rpc.background import Background
from ray_epd.connectors.transports import rdma

_BATCH_PIECES = 512  # over TCP, a few thousand overflow a queue and fail the next batch as well
_BATCH_BYTES = 64 << 20  # so that a slow link still finishes a batch within the timeout
_PEERS_AT_ONCE = 8
_TRIAL_BYTES = 128 << 20  # more than the usual limits on locked memory
_HANDSHAKE_S = 65  # how long Mooncake waits for a peer to accept an RDMA connection, and to answer
_RDMA_TRIES = 9  # of each piece
_ASCEND_TRIES = 2  # of each batch
# The system's libraries that Mooncake's wheels link against, and the Debian package of each.
SYSTEM_LIBRARIES = {
    "libibverbs.so.1": "libibverbs1",
    "libmlx5.so.1": "ibverbs-providers",
    "libcurl.so.4": "libcurl4",
    "libnuma.so.1": "libnuma1",
}


def load_engine() -> Any:
    try:
        if not any(metadata.distributions(name="mooncake-transfer-engine-non-cuda")):
            import_module("torch")  # the CUDA build needs libcudart, which only torch knows where to find
        from mooncake.engine import TransferEngine
    except ImportError as error:
        lacking = any(library in str(error) for library in SYSTEM_LIBRARIES)
        hint = f" (on Debian and Ubuntu: apt-get install {' '.join(SYSTEM_LIBRARIES.values())})" if lacking else ""
        raise TransferError(f"Mooncake cannot load: {error}{hint}") from None
    return TransferEngine


def try_rdma(host: str, device: str) -> NoReturn:
    """The process of `rdma.trial`."""
    import torch

    memory = torch.empty(_TRIAL_BYTES, dtype=torch.uint8, device=device)
    transport = Mooncake(host, "rdma", lambda: None)
    transport.register({memory.data_ptr(): memory.nbytes})
    os._exit(0)  # some builds crash in their destructors


@dataclass(frozen=True)
class _Aftermath:
    """How long the pieces of a failed batch may still be written."""

    queued_s: float  # they may wait for a silent peer so long
    moving_s: float  # once nothing is queued, or the peer answers again


def _configure(host: str, protocol: str, *, for_device: bool) -> _Aftermath:
    """Mooncake ignores its `protocol` argument and reads the environment. Values of the user's own are kept."""
    default = os.environ.setdefault
    default("MC_LOG_LEVEL", "WARNING")
    if ":" in host:
        default("MC_USE_IPV6", "1")
    if protocol != "tcp" and "MC_FORCE_TCP" in os.environ:
        raise TransferError(f"MC_FORCE_TCP is set, so Mooncake would not use {protocol}; unset it")
    if protocol == "ascend":
        # In milliseconds. The second is vllm-ascend's choice: a little longer than HCCL goes on resending a packet.
        one_try = int(default("ASCEND_CONNECT_TIMEOUT", "10000")) + int(default("ASCEND_TRANSFER_TIMEOUT", "33000"))
        batch_s = _ASCEND_TRIES * one_try // 1000 + 5
        default("MC_TRANSFER_TIMEOUT", str(batch_s))  # it includes the first connection
        return _Aftermath(0, batch_s)  # each batch has a thread of its own, so there is no queue
    default("MC_TRANSFER_TIMEOUT", "10")
    if protocol == "rdma":
        default("MC_FORCE_HCA", "1")  # or with no usable card it would quietly use TCP
        if for_device:
            default("WITH_NVIDIA_PEERMEM", str(int(rdma.needs_peermem())))  # vLLM's own connector prefers DMA-BUF too
        # Each card has its own queues. One that is behind may be in a handshake, and then has to send its pieces.
        return _Aftermath(_RDMA_TRIES * _HANDSHAKE_S, _HANDSHAKE_S + 10)
    default("MC_FORCE_TCP", "1")
    return _Aftermath(inf, int(default("MC_TCP_PROGRESS_TIMEOUT_SEC", "5")) + 1)


class Mooncake:
    name = "mooncake"

    def __init__(self, host: str, protocol: str, enter_device: Callable[[], None] | None = None) -> None:
        """`enter_device` runs in each of our threads; the calling one must have its device already.

        Raises TransferError if Mooncake cannot load, or cannot start with this very protocol.
        """
        self._protocol, self._for_device = protocol, enter_device is not None
        self._aftermath = _configure(host, protocol, for_device=self._for_device)
        self._engine = load_engine()()
        self._check(self._engine.initialize(host, "P2PHANDSHAKE", protocol, ""), f"start with protocol {protocol}")
        self.endpoint = f"{f'[{host}]' if ':' in host else host}:{self._engine.get_rpc_port()}"
        self._threads = ThreadPoolExecutor(_PEERS_AT_ONCE, "mooncake", enter_device)
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._stalled: set[str] = set()
        self._unsettled = Background()

    def register(self, regions: Mapping[int, int]) -> None:
        """Takes the size of each region by its address."""
        code = self._engine.batch_register_memory(list(regions), list(regions.values()))
        self._check(code, f"register {sum(regions.values()) >> 20:,} MiB in {len(regions)} regions")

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
        return await asyncio.sleep(self._aftermath.moving_s)

    async def _fence(self, endpoint: str, byte: Copies) -> None:
        """Mooncake keeps the pieces of a failed batch queued, and writes them if the peer wakes, minutes later too.

        Nothing waits for the peer any more once a later read succeeds, or is refused by a dead peer. That read may have
        overtaken them, on another connection or card, which is why the caller waits some more.
        """
        clock = asyncio.get_running_loop().time
        deadline = clock() + self._aftermath.queued_s
        while True:
            began = clock()
            if await self._in_thread(endpoint, byte) or clock() - began < 1 or clock() > deadline:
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

    def _check(self, code: int, action: str) -> None:
        if code == 0:
            return
        advice = "its log says why"
        if self._protocol == "rdma":
            advice = rdma.advice(for_device=self._for_device)
        elif self._protocol == "ascend":
            advice = "it needs /etc/hccn.conf, and takes at most 256 regions, each aligned to 2 MiB"
        raise TransferError(f"Mooncake could not {action} (code {code}): {advice}")
