"""A one-way channel between two ranks over gloo, NCCL or HCCL, through a fixed buffer on each side.

It uses only what all three support: contiguous bytes, no tags, sizes agreed beforehand, one call at a time.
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

from ray_epd.connectors.device import crossing
from ray_epd.connectors.device.memory import Memory
from ray_epd.connectors.layout.copies import Copies, TransferError
from ray_epd.connectors.transports import collectives
from ray_epd.connectors.transports.collectives import CONNECT_TIMEOUT

TIMEOUT_S = 20.0  # the timeout for sending or receiving one chunk, and for getting a staging slot
SENDER, RECEIVER = 0, 1
_POLL_S = 0.0001
_SLOT_ALIGNMENT = 64
_GREETING_BYTES = 64  # a first message with no meaning, which makes the group connect


class Staging:
    """A buffer cut into equal slots, in which channels pack scattered pieces. The channels' threads share it."""

    def __init__(self, buffer: torch.Tensor, slots: int) -> None:
        self.memory = Memory([buffer])
        self.slot_bytes = buffer.numel() // slots // _SLOT_ALIGNMENT * _SLOT_ALIGNMENT
        self._free: queue.SimpleQueue[torch.Tensor] = queue.SimpleQueue()
        self._abandoned: dict[torch.Tensor, Any] = {}  # slots, each with the send or receive that may still touch it
        for slot in range(slots):
            self._free.put(buffer.narrow(0, slot * self.slot_bytes, self.slot_bytes))

    def take(self) -> torch.Tensor:
        """Blocks until a slot is free, and returns it. Raises TransferError after TIMEOUT_S."""
        for slot, work in list(self._abandoned.items()):
            if work.is_completed() and self._abandoned.pop(slot, None):
                self._free.put(slot)
        try:
            return self._free.get(timeout=TIMEOUT_S)
        except queue.Empty:
            raise TransferError("no room in the transfer buffer") from None

    def give_back(self, slot: torch.Tensor, unfinished: Any) -> None:
        """Frees the slot. If a send or receive on it is `unfinished`, it is reused only once that has completed."""
        if unfinished is None:
            self._free.put(slot)
        else:
            self._abandoned[slot] = unfinished


def host_store(host: str) -> dist.TCPStore:
    """Starts the store at which the two ends meet. We bind its socket, or it would listen on all interfaces."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port, fd = listener.getsockname()[1], listener.detach()
    return dist.TCPStore(host, port, None, True, CONNECT_TIMEOUT, wait_for_workers=False, master_listen_fd=fd)


def join_store(host: str, port: int) -> dist.TCPStore:
    return dist.TCPStore(host, port, None, False, CONNECT_TIMEOUT)


class Channel:
    """One end, SENDER or RECEIVER. Use it from one thread, which has entered a SideStream.

    The two ends must have slots of one size, and be given pieces of the same sizes. A transfer that fails midway closes
    the channel. Once a call has returned or raised, it no longer touches the caller's memory.
    """

    def __init__(self, store: dist.Store, name: str, end: int, host: str, staging: Staging) -> None:
        """Blocks until the peer has connected, so that no transfer holds a slot while it waits for the connection."""
        self._staging, self._device, self._end = staging, staging.memory.device, end
        self._group: Any = collectives.group(store, name, end, host, self._device)
        self._unfinished: Any = None
        try:
            greeting = torch.empty(_GREETING_BYTES, dtype=torch.uint8, device=self._device)
            self._move(greeting, CONNECT_TIMEOUT.total_seconds())
        except Exception:
            self.close()
            raise

    def send(self, memory: Memory, copies: Copies) -> None:
        """Sends the bytes at the sources of the copies, one slot's worth at a time."""
        with self._slot() as slot:
            for chunk in copies.chunks(slot.numel()):
                packing = Copies(chunk.source, chunk.packed(slot.data_ptr()), chunk.size)
                crossing.copy(memory, self._staging.memory, [packing])
                self._move(slot[: chunk.nbytes], TIMEOUT_S)

    def receive(self, memory: Memory, copies: Copies) -> None:
        """Returns when the targets of the copies are written. After an error, they may be partly written."""
        with self._slot() as slot:
            for chunk in copies.chunks(slot.numel()):
                self._move(slot[: chunk.nbytes], TIMEOUT_S)
                unpacking = Copies(chunk.packed(slot.data_ptr()), chunk.target, chunk.size)
                crossing.copy(self._staging.memory, memory, [unpacking])

    def close(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            collectives.abort(group, self._device)

    @contextmanager
    def _slot(self) -> Iterator[torch.Tensor]:
        """Lends a slot for one transfer. An error within closes the channel, and becomes a TransferError."""
        if self._group is None:
            raise TransferError("the channel is closed")
        slot = self._staging.take()
        try:
            yield slot
        except Exception as error:
            self.close()
            raise TransferError(f"the channel broke: {error}") from None
        finally:
            self._staging.give_back(slot, self._unfinished)

    def _move(self, tensor: torch.Tensor, seconds: float) -> None:
        """Blocks until the tensor is sent or received. If it fails on a device, `_unfinished` stays set."""
        work = self._group.send([tensor], RECEIVER, 0) if self._end == SENDER else self._group.recv([tensor], SENDER, 0)
        if self._device.type == "cpu":
            work.wait(timedelta(seconds=seconds))
            return
        # Polled, since a `wait` now would make the stream that all pairs share wait for this one peer.
        self._unfinished, deadline = work, time.monotonic() + seconds
        while not work.is_completed():
            if time.monotonic() > deadline:
                raise TransferError(f"no progress in {seconds:g} s")
            time.sleep(_POLL_S)
        work.wait()  # raises if it has failed
        self._unfinished = None
