"""Runs in every process of vLLM 0.35 under test; see next_vllm.py."""

from unittest.mock import patch

from tests.support import next_kernels


def install():
    from vllm import _cpu_ops
    from vllm.platforms.cpu import CpuPlatform

    update = CpuPlatform.check_and_update_config

    def keep_async_scheduling(config):
        wanted = config.scheduler_config.async_scheduling
        with patch("vllm.triton_utils.HAS_TRITON", True):
            update(config)
        config.scheduler_config.async_scheduling = wanted

    CpuPlatform.check_and_update_config = staticmethod(keep_async_scheduling)
    CpuPlatform.uses_standalone_cpu_model_runner = staticmethod(lambda: True)  # the runner that needs no Triton
    for name, kernel in vars(next_kernels).items():
        if name.endswith("_cpu"):
            setattr(_cpu_ops, name, kernel)
