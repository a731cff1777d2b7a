"""Lets a proxy run on a node that has Ascend's Python packages but no driver, such as a head node."""

import logging
import os
import sys
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec

logger = logging.getLogger(__name__)


def hide_if_missing() -> None:
    """If torch_npu is installed but does not load, hides it and vllm-ascend's plugins from this process.

    Call before vLLM is imported: transformers imports torch_npu wherever it is installed, as do those plugins.
    """
    try:
        if find_spec("torch_npu"):
            import_module("torch_npu")
    except (ImportError, OSError, RuntimeError) as error:
        logger.warning("This proxy will not know the models and parsers that only vllm-ascend has: %s", error)
        sys.modules["torch_npu"] = None  # type: ignore[assignment]  # Python's way to say that a module is absent
        plugins = entry_points(group="vllm.general_plugins")
        allowed = set(os.environ.get("VLLM_PLUGINS", ",".join(plugins.names)).split(","))
        of_ascend = {plugin.name for plugin in plugins if plugin.module.startswith("vllm_ascend")}
        os.environ["VLLM_PLUGINS"] = ",".join(allowed - of_ascend)
