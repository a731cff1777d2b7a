"""Runs in every process of vLLM 0.35 under test; see next_vllm.py."""

from unittest.mock import patch

import torch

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
    _allow_encoders()


def _allow_encoders():
    """That runner has no encoder-only mode, so it gets the little that the GPU's does."""
    from vllm.config import VllmConfig
    from vllm.v1.outputs import make_empty_encoder_model_runner_output
    from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner as Runner

    def encode(self, step, *_, **__):
        for update in (self.finish_requests, self.free_states, self.add_requests, self.update_requests):
            update(step)
        with self.ec_connector.maybe_get_output(step), torch.inference_mode():
            self.model_state.execute_mm_encoder(step.scheduled_encoder_inputs)
        return make_empty_encoder_model_runner_output(step)

    def for_encoders(kind, name, instead):
        usual = getattr(kind, name)

        def method(self, *args, **options):
            encoder = getattr(self, "vllm_config", self).is_mm_encoder_only
            return (instead if encoder else usual)(self, *args, **options)

        setattr(kind, name, method)

    for_encoders(VllmConfig, "_get_standalone_cpu_model_runner_unsupported_features", lambda _: [])
    for_encoders(Runner, "get_kv_cache_layer_configs", lambda _: {})
    for_encoders(Runner, "profile_run", lambda *_, **__: None)
    for_encoders(Runner, "execute_model", encode)
