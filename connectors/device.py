"""A rank's cache as plain memory on its device."""

from collections.abc import Iterable

import torch


def mark(device: torch.device) -> torch.Event | None:
    """An event behind all work that this thread has queued on the device. On a CPU that work is done already."""
    if device.type == "cpu":
        return None
    event: torch.Event = torch.get_device_module(device).Event()
    event.record()
    return event


class DeviceMemory:
    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage() for t in tensors if t.numel()}
        self.device = next(iter(storages.values())).device
        self.regions = {address: storage.nbytes() for address, storage in sorted(storages.items())}

    def enter(self) -> None:
        """Each thread calls this before it touches the memory."""
        if self.device.type != "cpu":
            torch.get_device_module(self.device).set_device(self.device)
