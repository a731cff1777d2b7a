"""Streams and events of a GPU or NPU. On a CPU all work is synchronous, so these helpers do nothing there."""

from concurrent.futures import ThreadPoolExecutor

import torch


def mark(device: torch.device) -> torch.Event | None:
    """Returns an event that completes once the work now queued on this thread's stream has run. None on a CPU."""
    if device.type == "cpu":
        return None
    event: torch.Event = torch.get_device_module(device).Event(blocking=True)  # a waiter sleeps instead of spinning
    event.record()
    return event


def wait(event: torch.Event | None) -> None:
    """Blocks until the event completes. Call it on a thread that has entered a SideStream, never on the model's."""
    if event is not None:
        event.synchronize()


def current_device(kind: str) -> torch.device:
    """Returns this thread's current device of the type `kind`, such as "cuda"."""
    return torch.device(kind) if kind == "cpu" else torch.device(kind, torch.get_device_module(kind).current_device())


def limit_memory(device: torch.device, share: float) -> None:
    """Limits torch to this share of the device's memory. A share of 0 sets no limit.

    At the limit, torch first frees its cached blocks, and then fails the allocation.
    """
    if share and device.type != "cpu":
        torch.get_device_module(device).set_per_process_memory_fraction(share, device.index)


def pinned_bytes(nbytes: int, device: torch.device) -> torch.Tensor:
    """Returns pinned host memory. It is safe to drop early: torch reuses it only after its queued copies have run."""
    return torch.empty(nbytes, dtype=torch.uint8, pin_memory=device.type != "cpu")


class SideStream:
    """A device stream whose work runs concurrently with the model's stream.

    Torch hands out the same 32 streams round-robin, and one of them may be the model's. So create a SideStream on the
    model's thread, where it can see which stream to skip, and reuse it instead of creating new ones.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        if device.type != "cpu":
            self._module = torch.get_device_module(device)
            self._stream = self._module.Stream(device)
            if self._stream == self._module.current_stream(device):
                self._stream = self._module.Stream(device)

    def enter(self) -> None:
        """Makes this the calling thread's device and stream. Call it first in each new thread.

        A new thread starts on device 0, where even waiting for an event would create a device context.
        """
        if self.device.type != "cpu":
            self._module.set_device(self.device)
            self._module.set_stream(self._stream)

    def thread(self) -> ThreadPoolExecutor:
        """Returns an executor with one thread, which has entered this stream."""
        return ThreadPoolExecutor(1, "ray-epd", self.enter)
