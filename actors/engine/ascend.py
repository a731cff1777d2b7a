"""What vllm-ascend needs of an engine's connectors, where it differs from vLLM."""

import json
from typing import Any

from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import Role


def prepare(engine: Any, model: Any, role: Role, split: bool) -> dict[str, str]:
    """Adjusts vLLM's arguments, and returns the options that all the engine's KV connectors must have."""
    options = engine.additional_config | engine.additional_config.get("scheduler_config", {})
    if options.get("recompute_scheduler_enable"):
        raise DeploymentError(
            "additional_config: recompute_scheduler_enable ends preempted requests for vllm-ascend's own proxy to "
            "send again, so their answers would be cut short here; remove it"
        )
    if model.is_deepseek_mla and options.get("enable_mlapo", True):
        # Or MLAPO frees the weights that a prompt needs, and our decode workers compute prompts too.
        engine.additional_config = {"mlapo_keep_prefill_weights": True} | engine.additional_config
    # The role selects kernels and quantisation: MLAPO for a consumer, and dynamic W8A8 for a producer.
    own_role = "kv_producer" if role == "prefill" else "kv_consumer"
    return {
        "kv_role": own_role if split and not _needs_both_roles(model, options) else "kv_both",
        # It refuses `recompute` for hybrid models. Their requests fail in the engine, and the proxy sends them again.
        "kv_load_failure_policy": "fail" if model.is_hybrid else "recompute",
    }


def _needs_both_roles(model: Any, options: dict[str, Any]) -> bool:
    """We only copy bytes, and these give a consumer other pages than a producer, or are refused for one of the two."""
    from vllm_ascend.quantization.utils import get_model_file  # type: ignore[import-not-found]

    path = get_model_file(model.model, "quant_model_description.json", revision=model.revision)
    checkpoint = json.loads(path.read_text()) if path else {}
    int8_pages = checkpoint.get("kv_cache_type") == "C8" or checkpoint.get("fa_quant_type")
    return bool(int8_pages or options.get("enable_kv_nz") or options.get("enable_balance_scheduling"))
