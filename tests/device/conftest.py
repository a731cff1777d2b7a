import os
from contextlib import contextmanager

import pytest
import torch

from tests.device.rig import CPU, real_devices
from tests.support.pretend_collectives import pretend_collectives
from tests.support.pretend_device import CUDA, NPU, pretend_device

PRETEND = {"pretend GPU": CUDA, "pretend NPU": NPU}
os.environ["NCCL_SOCKET_IFNAME"] = "lo"  # or it would listen on the machine's network


def pytest_report_header():
    return f"real devices: {', '.join(map(str, real_devices())) or 'none, so only the CPU and the pretend ones'}"


class Model:
    """The test's own thread, in the part of a model that runs far ahead of its device."""

    def __init__(self, device, other=None, pretend=None, network=None):
        self.device, self.other, self.pretend, self.network = device, other, pretend, network

    def prepare(self, tensor, device=None):
        """On the device, and complete."""
        prepared = tensor.clone().to(device or self.device)
        self.settle()
        return prepared

    def write_late(self, targets, sources):
        """Queues the copies behind work that takes a while."""
        if self.device != CPU and not self.pretend:
            square = torch.ones(8192, 8192, dtype=torch.float16, device=self.device)
            for _ in range(100):
                square @ square
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)

    def settle(self):
        for device in {self.device, self.other} - {CPU, None}:
            torch.get_device_module(device).synchronize(device)

    def read(self, tensor):
        """As the model's next kernel would see it."""
        return tensor.to(CPU)


@contextmanager
def _pretending(kind):
    with pretend_device(kind) as pretend, pretend_collectives(pretend) as network:
        yield Model(pretend.device(3), pretend.device(4), pretend, network)


@pytest.fixture(params=PRETEND)
def pretending(request):
    with _pretending(PRETEND[request.param]) as model:
        yield model


@pytest.fixture(params=["cpu", *PRETEND, "real device"])
def model(request):
    if request.param in PRETEND:
        with _pretending(PRETEND[request.param]) as model:
            yield model
    elif request.param == "cpu":
        yield Model(CPU, CPU)
    elif devices := real_devices():
        module = torch.get_device_module(devices[-1])
        module.set_device(devices[-1])
        module.set_stream(module.Stream())
        yield Model(devices[-1], devices[0] if len(devices) > 1 else None)
    else:
        pytest.skip("this machine has no GPU or NPU")
