"""The Mooncake transport: reads another process's registered memory over TCP, RDMA or Ascend's links.

Mooncake cannot cancel a batch. When one times out, its pieces stay queued, and are written if the peer wakes up, even
minutes later. So the targets of a failed read are safe to reuse only once `Mooncake.settled` has returned:

    read fails ──▶ probe the peer until it answers or is dead ──▶ wait for pieces in flight ──▶ settled
                   (at most `queued_s`; new reads from it fail)   (`moving_s`)

Over TCP, a peer that has vanished cannot be told from one that is frozen, so its read may never settle. Nothing else
waits for it: `settled` looks only at reads into the memory that it is asked about, and probes have their own threads.
"""

import asyncio
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import import_module, metadata
from math import inf
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import numpy as np

from ray_epd.connectors.layout.copies import Copies, TransferError, UnsettledError
from ray_epd.connectors.transports import loopback, rdma

_BATCH_PIECES = 512  # the most pieces in a batch; over TCP, a few thousand overflow a queue and fail the next batch too
_BATCH_BYTES = 64 << 20  # so that a slow link still finishes a batch within the timeout
_PEERS_AT_ONCE = 8
_PROBES_AT_ONCE = 8
_TRIAL_BYTES = 128 << 20  # what `try_rdma` registers: more than the usual limits on locked memory
_HANDSHAKE_S = 65  # how long Mooncake waits for a peer to accept an RDMA connection, and to answer
_RDMA_TRIES = 9  # how often Mooncake tries each piece over RDMA
_ASCEND_TRIES = 2  # how often Mooncake tries each batch on Ascend
_REFUSED_WITHIN_S = 1  # a read that fails this soon was refused; one that takes longer has met a silent peer
_PROBE_BACKOFF_SHARE = 0.25  # the next probe waits this share of the time for which the peer has been silent
_LONGEST_PROBE_BACKOFF_S = 300
# The system's libraries that Mooncake's wheels link against, and the Debian package of each.
SYSTEM_LIBRARIES = {
    "libibverbs.so.1": "libibverbs1",
    "libmlx5.so.1": "ibverbs-providers",
    "libcurl.so.4": "libcurl4",
    "libnuma.so.1": "libnuma1",
}


def load_engine() -> Any:
    """Imports and returns Mooncake's TransferEngine class. Raises TransferError, with advice, if it cannot."""
    if loopback.on_private_cluster():
        loopback.check_permission()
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
    """The body of the process that `rdma.trial` starts. Exits with 0 if memory can be registered, or else raises."""
    import torch

    memory = torch.empty(_TRIAL_BYTES, dtype=torch.uint8, device=device)
    transport = Mooncake(host, "rdma", lambda: None)
    transport.register({memory.data_ptr(): memory.nbytes})
    os._exit(0)  # some builds crash in their destructors


@dataclass(frozen=True)
class _LateWriteLimits:
    """How long the pieces of a failed batch may still be written."""

    queued_s: float  # the longest that they stay queued for a silent peer
    moving_s: float  # the longest that they stay in flight once `queued_s` has passed or the peer answers again


def _configure(host: str, protocol: str, *, for_device: bool) -> _LateWriteLimits:
    """Selects the protocol and its timeouts, and returns how long a failed batch may write under them.

    It sets environment variables, since Mooncake ignores its `protocol` argument. Any that the user has set are kept.
    """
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
        return _LateWriteLimits(0, batch_s)  # each batch has a thread of its own, so there is no queue
    default("MC_TRANSFER_TIMEOUT", "10")
    if protocol == "rdma":
        default("MC_FORCE_HCA", "1")  # otherwise Mooncake would silently use TCP if no card is usable
        if for_device:
            default("WITH_NVIDIA_PEERMEM", str(int(rdma.needs_peermem())))  # vLLM's own connector prefers DMA-BUF too
        # `queued_s`: each try at a queued piece may wait for a handshake to time out.
        # `moving_s`: each network card has its own queues. So after one card has answered, another may still be in a
        # handshake, and it then has the transfer timeout of 10 s to send its pieces.
        return _LateWriteLimits(_RDMA_TRIES * _HANDSHAKE_S, _HANDSHAKE_S + 10)
    default("MC_FORCE_TCP", "1")
    return _LateWriteLimits(inf, int(default("MC_TCP_PROGRESS_TIMEOUT_SEC", "5")) + 1)


def _targets_overlap(some: Copies, others: Copies) -> bool:
    """Whether any target of `some` overlaps a target of `others`.

    For each piece of `some`, we count the others that start before it ends, and subtract those that end before it
    starts. The rest overlap it.
    """
    started = np.searchsorted(np.sort(others.target), some.target + some.size)
    ended = np.searchsorted(np.sort(others.target + others.size), some.target, "right")
    return bool((started > ended).any())


class Mooncake:
    name = "mooncake"

    def __init__(self, host: str, protocol: str, enter_device: Callable[[], None] | None = None) -> None:
        """Starts a Mooncake engine.

        `enter_device` runs first in each thread that this object starts. The calling thread must have its device set.

        Mooncake listens on all interfaces, and serves anyone. If `host` is loopback, its ports are closed to other
        hosts before any memory is registered.

        Raises TransferError if Mooncake cannot load, or cannot start with exactly this protocol.
        """
        self._protocol, self._for_device = protocol, enter_device is not None
        self._late_writes = _configure(host, protocol, for_device=self._for_device)
        self._engine = load_engine()()
        code = self._engine.initialize(host, "P2PHANDSHAKE", protocol, "")
        if loopback.is_loopback(host):  # also after a failure, which leaves the first port open
            loopback.restrict_listeners()
        self._check(code, f"start with protocol {protocol}")
        self.endpoint = f"{f'[{host}]' if ':' in host else host}:{self._engine.get_rpc_port()}"
        self._threads = ThreadPoolExecutor(_PEERS_AT_ONCE, "mooncake", enter_device)
        self._probe_threads = ThreadPoolExecutor(_PROBES_AT_ONCE, "mooncake-probe", enter_device)
        self._peer_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # by endpoint
        self._stalled: set[str] = set()  # the endpoints that are being probed after a failed read
        # Limits probes to the number of threads, so that waiting for a thread is not mistaken for a silent peer.
        self._probing = asyncio.Semaphore(_PROBES_AT_ONCE)
        self._unsettled: dict[asyncio.Task[None], Copies] = {}  # each read's task ends when it can write no more

    def register(self, regions: Mapping[int, int]) -> None:
        """Makes memory usable as the source or target of reads. `regions` has each size by its address.

        Nothing unregisters it, so it must stay allocated for as long as this transport lives.
        """
        code = self._engine.batch_register_memory(list(regions), list(regions.values()))
        self._check(code, f"register {sum(regions.values()) >> 20:,} MiB in {len(regions)} regions")

    async def read(self, endpoint: str, copies: Copies) -> None:
        """Copies from the peer's memory to ours, and returns when all targets are written.

        After UnsettledError or a cancellation, the targets may still be written until `settled` returns. Any other
        TransferError means that the read was never started.
        """
        outcome = asyncio.get_running_loop().create_future()
        task = asyncio.create_task(self._read(endpoint, copies, outcome))
        self._unsettled[task] = copies
        task.add_done_callback(self._unsettled.pop)
        if error := await asyncio.shield(outcome):
            raise error

    async def settled(self, copies: Copies) -> None:
        """Returns when no read that was started before can write to the targets of these copies any more."""
        if reads := [task for task, other in self._unsettled.items() if _targets_overlap(copies, other)]:
            await asyncio.wait(reads)

    async def _read(self, endpoint: str, copies: Copies, outcome: asyncio.Future[TransferError | None]) -> None:
        """Runs a read, and sets `outcome` as soon as the result is known.

        It returns only once the read can no longer write to its targets. Reads from one peer go one at a time, in order
        of arrival.
        """
        async with self._peer_locks.setdefault(endpoint, asyncio.Lock()):
            if endpoint in self._stalled:
                return outcome.set_result(TransferError(f"{endpoint} has stopped answering"))
            if await self._try_read(self._threads, endpoint, copies):
                return outcome.set_result(None)
            self._stalled.add(endpoint)
        outcome.set_result(UnsettledError(f"Mooncake could not read from {endpoint}"))
        await self._probe_until_dequeued(endpoint, next(copies.chunks(1)))
        self._stalled.remove(endpoint)
        return await asyncio.sleep(self._late_writes.moving_s)

    async def _probe_until_dequeued(self, endpoint: str, byte: Copies) -> None:
        """Returns when no piece of a failed batch is waiting for the peer any more.

        It repeats the read of one `byte` until that succeeds, or is refused by a dead peer, or the queue has surely
        timed out. A probe may overtake the old pieces on another connection or card, so the caller must wait some more.
        """
        clock = asyncio.get_running_loop().time
        failed_at = clock()
        while True:
            async with self._probing:
                began = clock()
                answered = await self._try_read(self._probe_threads, endpoint, byte)
            silent_s = clock() - failed_at
            if answered or clock() - began < _REFUSED_WITHIN_S or silent_s > self._late_writes.queued_s:
                return
            # Back off, since Mooncake keeps a core busy for as long as a probe waits.
            await asyncio.sleep(min(silent_s * _PROBE_BACKOFF_SHARE, _LONGEST_PROBE_BACKOFF_S))

    def _try_read(self, threads: ThreadPoolExecutor, endpoint: str, copies: Copies) -> asyncio.Future[bool]:
        """Reads batch by batch on one of the threads. The result is False as soon as a batch has failed."""

        def read() -> bool:
            for chunk in copies.chunks(_BATCH_BYTES):
                for first in range(0, len(chunk), _BATCH_PIECES):
                    batch = chunk[first : first + _BATCH_PIECES]
                    targets, sources, sizes = batch.target.tolist(), batch.source.tolist(), batch.size.tolist()
                    if self._engine.batch_transfer_sync_read(endpoint, targets, sources, sizes) != 0:
                        return False
            return True

        return asyncio.get_running_loop().run_in_executor(threads, read)

    def _check(self, code: int, action: str) -> None:
        if code == 0:
            return
        advice = "its log says why"
        if self._protocol == "rdma":
            advice = rdma.advice(for_device=self._for_device)
        elif self._protocol == "ascend":
            advice = "it needs /etc/hccn.conf, and takes at most 256 regions, each aligned to 2 MiB"
        raise TransferError(f"Mooncake could not {action} (code {code}): {advice}")
