"""A one-way channel between two ranks over gloo, NCCL or HCCL, through a fixed buffer on each side.

It keeps to what all three can do: contiguous bytes, no tags, sizes agreed beforehand, one call at a time.
"""

import queue
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ray_epd.connectors.copies import Copies, TransferError
from ray_epd.connectors.device import Memory, mark

TIMEOUT_S = 20.0  # for one chunk
SENDER, RECEIVER = 0, 1

_CONNECT_TIMEOUT = timedelta(seconds=60)
_NEVER = timedelta(days=365)  # NCCL's watchdog would end the whole process, so we keep the deadline ourselves


class Staging:
    """Equal slots in which scattered pieces are packed for the way."""

    def __init__(self, buffer: torch.Tensor, slots: int) -> None:
        self.memory = Memory([buffer])
        self.slot_bytes = buffer.numel() // slots // 64 * 64
        self._free: queue.SimpleQueue[torch.Tensor] = queue.SimpleQueue()
        for slot in range(slots):
            self._free.put(buffer.narrow(0, slot * self.slot_bytes, self.slot_bytes))

    @contextmanager
    def slot(self) -> Iterator[torch.Tensor]:
        try:
            slot = self._free.get(timeout=TIMEOUT_S)
        except queue.Empty:
            raise TransferError("no room in the transfer buffer") from None
        try:
            yield slot
        finally:
            self._free.put(slot)


def host_store(host: str) -> dist.TCPStore:
    """Where the two ends meet. We bind the socket, or the store would listen on all interfaces."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port, fd = listener.getsockname()[1], listener.detach()
    return dist.TCPStore(host, port, None, True, _CONNECT_TIMEOUT, wait_for_workers=False, master_listen_fd=fd)


def join_store(host: str, port: int) -> dist.TCPStore:
    return dist.TCPStore(host, port, None, False, _CONNECT_TIMEOUT)


class Channel:
    """Use it from one thread. After an error it is closed, and writes nothing more."""

    def __init__(self, store: dist.Store, name: str, end: int, host: str, staging: Staging) -> None:
        self._staging, self._device = staging, staging.memory.device
        self._group: Any = _group(dist.PrefixStore(name, store), name, end, host, self._device)

    def send(self, memory: Memory, copies: Copies) -> None:
        """Sends the sources of the copies."""
        with self._slot() as slot:
            for chunk in copies.chunks(slot.numel()):
                self._staging.memory.copy_from(memory, Copies(chunk.source, chunk.packed(slot.data_ptr()), chunk.size))
                self._finish(self._group.send([slot[: chunk.nbytes]], RECEIVER, 0))

    def receive(self, memory: Memory, copies: Copies) -> None:
        """Returns when the targets of the copies are written."""
        with self._slot() as slot:
            for chunk in copies.chunks(slot.numel()):
                self._finish(self._group.recv([slot[: chunk.nbytes]], SENDER, 0))
                memory.copy_from(self._staging.memory, Copies(chunk.packed(slot.data_ptr()), chunk.target, chunk.size))
            self._drain()

    def close(self) -> None:
        group, self._group = self._group, None
        if group is not None and self._device.type != "cpu":
            group.abort()

    @contextmanager
    def _slot(self) -> Iterator[torch.Tensor]:
        with self._staging.slot() as slot:
            try:
                if self._group is None:
                    raise TransferError("the channel is closed")
                yield slot
            except Exception as error:
                self.close()  # before the slot is used again
                raise TransferError(f"the channel broke: {error}") from None

    def _finish(self, work: Any) -> None:
        if self._device.type == "cpu":
            work.wait(timedelta(seconds=TIMEOUT_S))
        else:
            work.wait()  # only orders the streams
            self._drain()

    def _drain(self) -> None:
        deadline, queued = time.monotonic() + TIMEOUT_S, mark(self._device)
        while queued is not None and not queued.query():
            if time.monotonic() > deadline:
                raise TransferError(f"no progress in {TIMEOUT_S:g} s")
            time.sleep(0.0001)


def _group(store: dist.Store, name: str, end: int, host: str, device: torch.device) -> Any:
    backend: Any
    if device.type == "cpu":
        backend = dist.ProcessGroupGloo
        options = backend._Options()
        options._devices, options._timeout = [backend.create_device(hostname=host)], _CONNECT_TIMEOUT
    elif device.type == "cuda":
        backend = dist.ProcessGroupNCCL
        options = backend.Options()
        options._timeout = _NEVER
    else:
        import torch_npu

        backend = torch_npu._C._distributed_c10d.ProcessGroupHCCL
        options = backend.Options()
        options._timeout, options.group_id = _CONNECT_TIMEOUT, name
        options.global_ranks_in_group = [SENDER, RECEIVER]  # left empty, this group would become the global one
    return backend(store, end, 2, options)
