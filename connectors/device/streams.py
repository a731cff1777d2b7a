"""Streams and events of a GPU or NPU. On a CPU, work is done when its call returns, and all of this does nothing."""

from concurrent.futures import ThreadPoolExecutor

import torch


def mark(device: torch.device) -> torch.Event | None:
    """An event behind all work that this thread has queued on the device."""
    if device.type == "cpu":
        return None
    event: torch.Event = torch.get_device_module(device).Event(blocking=True)  # who waits for it sleeps, not spins
    event.record()
    return event


def wait(event: torch.Event | None) -> None:
    """Blocks, so never call it on the model's thread. The thread must have entered a SideStream."""
    if event is not None:
        event.synchronize()


def current_device(kind: str) -> torch.device:
    """This thread's device of a kind such as "cuda"."""
    return torch.device(kind) if kind == "cpu" else torch.device(kind, torch.get_device_module(kind).current_device())


def pinned_bytes(nbytes: int, device: torch.device) -> torch.Tensor:
    """Host memory that the device can copy on its own. Torch reuses it, but not before the queued copies have run."""
    return torch.empty(nbytes, dtype=torch.uint8, pin_memory=device.type != "cpu")


class SideStream:
    """A stream whose work runs beside the model's.

    Make it on the model's thread, and keep it: torch deals out the same 32 streams in turn, and one is the model's.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        if device.type != "cpu":
            self._module = torch.get_device_module(device)
            self._stream = self._module.Stream(device)
            if self._stream == self._module.current_stream(device):
                self._stream = self._module.Stream(device)

    def enter(self) -> None:
        """Call first in each new thread. A thread starts on device 0, and even a wait would open a context there."""
        if self.device.type != "cpu":
            self._module.set_device(self.device)
            self._module.set_stream(self._stream)

    def thread(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, "ray-epd", self.enter)
