"""The platform that vLLM sees. Tensors are on torch's `meta` device, where they have a shape and no memory."""

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from benchmarks.emulated import settings


def _accelerator():
    from ray_epd.app.planner import accelerators  # not at the top: vLLM imports this module while it is itself imported

    return accelerators.named(settings.current().accelerator)


class EmulatedPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "meta"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    ray_device_key = "GPU"
    device_control_env_var = "CUDA_VISIBLE_DEVICES"
    simple_compile_backend = "eager"

    @classmethod
    def get_device_name(cls, device_id=0):
        return _accelerator().name

    @classmethod
    def get_device_total_memory(cls, device_id=0):
        return int(_accelerator().memory_gib * 2**30)

    @classmethod
    def check_and_update_config(cls, vllm_config):
        from vllm.config import CompilationMode, CUDAGraphMode

        vllm_config.parallel_config.worker_cls = "benchmarks.emulated.rank.EmulatedRank"
        compilation = vllm_config.compilation_config
        compilation.mode, compilation.cudagraph_mode = CompilationMode.NONE, CUDAGraphMode.NONE

    @classmethod
    def inference_mode(cls):
        return torch.no_grad()

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def support_hybrid_kv_cache(cls):
        return True

    @classmethod
    def set_device(cls, device):
        """A rank has only one."""

    @classmethod
    def manual_seed_all(cls, seed):
        """Nothing is drawn on the device."""
