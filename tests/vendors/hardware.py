"""Stands in for drivers and compiled kernels, so that the vendors' Python believes that it has its device.

Nothing here says how a cache is laid out or what a config may hold. That is left to their code.
"""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from torch.overrides import TorchFunctionMode


class Mocks(MetaPathFinder, Loader):
    """Imports these modules, and all below them, as mocks."""

    def __init__(self, *names):
        self._prefixes = tuple(f"{name}." for name in names)

    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if f"{name}.".startswith(self._prefixes) else None

    def create_module(self, spec):
        return MagicMock(name=spec.name, __name__=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


class NoMemory(TorchFunctionMode):
    """Makes tensors that are asked for on the device as shapes without data."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def redirect(value):
            on_device = isinstance(value, str | torch.device) and str(value).startswith(("cuda", "npu"))
            return "meta" if on_device else value

        if function is torch.device:
            return function(*args, **kwargs or {})
        named = {name: "meta" if name == "device" and value == 0 else value for name, value in (kwargs or {}).items()}
        return function(*map(redirect, args), **{name: redirect(value) for name, value in named.items()})


def pretend(device):
    """Call it before anything imports vLLM."""
    {"cuda": _h100, "npu": _ascend_910b}[device]()
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()  # a new process would have no mocks


def _h100():
    kernels = (
        "_C_stable_libtorch",
        "_moe_C_stable_libtorch",
        "third_party.pynvml",
        "_flashmla_C",
        "_flashmla_extension_C",
    )
    flash = ("vllm.vllm_flash_attn._vllm_fa2_C", "vllm.vllm_flash_attn._vllm_fa3_C")
    sys.meta_path.insert(0, Mocks(*(f"vllm.{name}" for name in kernels), *flash))
    import vllm.third_party.pynvml as nvml

    nvml.nvmlDeviceGetCount.return_value = 8
    nvml.nvmlDeviceGetName.return_value = "NVIDIA H100 80GB HBM3"
    nvml.nvmlDeviceGetCudaComputeCapability.return_value = (9, 0)
    nvml.nvmlDeviceGetMemoryInfo.return_value = SimpleNamespace(total=80 << 30)
    import vllm._cpu_ops  # these two register fakes for each kernel that seems to exist
    import vllm._custom_ops  # noqa: F401

    torch.ops._C = MagicMock(name="kernels")
    torch.cuda.Stream = torch.cuda.Event = torch.cuda.current_stream = MagicMock
    torch.cuda.get_device_properties = lambda *_: SimpleNamespace(multi_processor_count=132, major=9, minor=0)
    torch.accelerator.current_device_index = torch.cuda.current_device = lambda: 0


def _ascend_910b():
    sys.meta_path.insert(0, Mocks("torch_npu", "torchair", "acl", "fla_npu", "vllm_ascend.vllm_ascend_C"))
    import torch_npu

    torch.utils.rename_privateuse1_backend("npu")
    torch.npu = sys.modules["torch.npu"] = torch_npu.npu
    torch.distributed.is_hccl_available = lambda: True
    torch.npu.is_initialized.return_value = False
    torch.npu.is_available.return_value = False
    torch.npu.current_device.return_value = 0
    torch.npu.device_count.return_value = 8
    torch.npu.get_soc_version.return_value = 223
    torch.npu.get_device_name.return_value = "Ascend910B3"
