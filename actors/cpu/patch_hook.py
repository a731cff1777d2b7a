"""Makes each rank of a CPU engine apply `patches`, however the rank's process is started.

It uses neither `worker_cls` nor `worker_extension_cls`, so both stay available. An entry point for vLLM's plugins would
not do: it would change every vLLM in the environment, and `VLLM_PLUGINS` would turn it off.
"""

from functools import cache
from importlib import import_module
from typing import Any

from vllm.config import VllmConfig
from vllm.platforms.cpu import CpuPlatform


def install(config: VllmConfig) -> None:
    """Sets the hook in this process and in `config`.

    A forked rank inherits the hook. A spawned rank sets it when it unpickles `config`.
    """
    config.device_config.epd_patch_hook = _PatchHook()


class _PatchHook:
    def __init__(self) -> None:
        _set_hook()

    def __reduce__(self) -> tuple[Any, ...]:
        return _PatchHook, ()  # so that unpickling calls `__init__`


@cache
def _set_hook() -> None:
    """Hooks `register_triton_kernel_overrides`, which each rank calls just before it builds vLLM's worker."""
    register = CpuPlatform.register_triton_kernel_overrides

    def register_and_patch() -> None:
        register()
        import_module("vllm.v1.worker.cpu_worker")  # first, since it replaces functions that other modules import
        import_module("ray_epd.actors.cpu.patches").apply()

    CpuPlatform.register_triton_kernel_overrides = staticmethod(register_and_patch)
