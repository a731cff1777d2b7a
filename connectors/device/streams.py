"""Streams and events of a GPU or NPU. On a CPU, work is done when its call returns, and all of this does nothing."""

from concurrent.futures import ThreadPoolExecutor

import torch


def mark(device: torch.device) -> torch.Event | None:
    """Returns an event that passes when all that is now queued on this thread's stream has run. None on a CPU."""
    if device.type == "cpu":
        return None
    event: torch.Event = torch.get_device_module(device).Event(blocking=True)  # a waiter sleeps instead of spinning
    event.record()
    return event


def wait(event: torch.Event | None) -> None:
    """Blocks until the event has passed. Call it on a thread that has entered a SideStream, never on the model's."""
    if event is not None:
        event.synchronize()


def current_device(kind: str) -> torch.device:
    """This thread's device of a kind such as "cuda"."""
    return torch.device(kind) if kind == "cpu" else torch.device(kind, torch.get_device_module(kind).current_device())


def limit_memory(device: torch.device, share: float) -> None:
    """Has torch free its spare blocks, and then fail, rather than hold more of the device's memory. 0 sets no limit."""
    if share and device.type != "cpu":
        torch.get_device_module(device).set_per_process_memory_fraction(share, device.index)


def pinned_bytes(nbytes: int, device: torch.device) -> torch.Tensor:
    """Returns host memory for asynchronous copies. Once dropped, torch reuses it only after those have run."""
    return torch.empty(nbytes, dtype=torch.uint8, pin_memory=device.type != "cpu")


class SideStream:
    """A stream whose work runs beside the model's.

    Torch hands out the same 32 streams in turn, and one of them may be the model's. So make this on the model's thread,
    where it can see which one to skip, and keep it instead of making new ones.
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

        A thread starts on device 0, where even a wait would open a context.
        """
        if self.device.type != "cpu":
            self._module.set_device(self.device)
            self._module.set_stream(self._stream)

    def thread(self) -> ThreadPoolExecutor:
        """Returns an executor with one thread, which has entered this stream."""
        return ThreadPoolExecutor(1, "ray-epd", self.enter)
