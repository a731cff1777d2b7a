"""Adapts an engine's arguments and its KV plugins' options to vllm-ascend, where that differs from vLLM."""

import json
from typing import Any

from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import Role


def prepare(engine: Any, model: Any, role: Role, split: bool) -> dict[str, str]:
    """Changes the EngineArgs `engine`, and returns the options that each of its KV plugins must have.

    `model` is vLLM's ModelConfig. `split` says whether the deployment has prefill workers.
    """
    options = engine.additional_config | engine.additional_config.get("scheduler_config", {})
    if options.get("recompute_scheduler_enable"):
        raise DeploymentError(
            "additional_config: recompute_scheduler_enable ends preempted requests for vllm-ascend's own proxy to "
            "send again, so their answers would be cut short here; remove it"
        )
    if model.is_deepseek_mla and options.get("enable_mlapo", True):
        # MLAPO, a fused kernel for decoding, would free the weights that only prefill uses. Our decode workers need
        # them, since they compute prompts too.
        engine.additional_config = {"mlapo_keep_prefill_weights": True} | engine.additional_config
    # The role selects kernels and quantisation: MLAPO for a consumer, and dynamic W8A8 for a producer.
    own_role = "kv_producer" if role == "prefill" else "kv_consumer"
    return {
        "kv_role": own_role if split and not _needs_both_roles(model, options) else "kv_both",
        # vllm-ascend refuses `recompute` for hybrid models. A failed load ends the request, and the proxy tries again.
        "kv_load_failure_policy": "fail" if model.is_hybrid else "recompute",
    }


def _needs_both_roles(model: Any, options: dict[str, Any]) -> bool:
    """Whether prefill and decode must both run as `kv_both`.

    With int8 pages or these options, vllm-ascend either refuses one of the two roles or gives them pages of different
    formats, and a hand-off only copies bytes.
    """
    from vllm_ascend.quantization.utils import get_model_file  # type: ignore[import-not-found]

    path = get_model_file(model.model, "quant_model_description.json", revision=model.revision)
    checkpoint = json.loads(path.read_text()) if path else {}
    int8_pages = checkpoint.get("kv_cache_type") == "C8" or checkpoint.get("fa_quant_type")
    return bool(int8_pages or options.get("enable_kv_nz") or options.get("enable_balance_scheduling"))
