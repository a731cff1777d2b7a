"""Makes each rank of a CPU engine apply `patches` just before it builds vLLM's worker, however its process started.

A rank looks its worker class up by name, so we give that class a second name, in this module. An entry point for vLLM's
plugins would not do: it would change every vLLM in the environment, and `VLLM_PLUGINS` would turn it off.
"""

from importlib import import_module

from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname

_PATCHED = "patched-"


def install(config: VllmConfig) -> None:
    """Renames the worker class in a finished config. Does nothing if a plugin has brought a platform of its own."""
    if current_platform.is_cpu():
        parallel = config.parallel_config
        parallel.worker_cls = f"{__name__}.{_PATCHED}{parallel.worker_cls.replace('.', '-')}"


def __getattr__(name: str) -> type:
    """Applies the patches, and returns the unchanged worker class whose name `install` has encoded."""
    if not name.startswith(_PATCHED):
        raise AttributeError(name)
    import_module("vllm.v1.worker.cpu_worker")  # first, since it replaces functions that other modules import
    import_module("ray_epd.actors.cpu.patches").apply()
    worker_class: type = resolve_obj_by_qualname(name.removeprefix(_PATCHED).replace("-", "."))
    return worker_class
