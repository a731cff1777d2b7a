"""Which of a config's settings a simulation leaves out, so that its report can name them. Pure."""

from collections.abc import Collection, Iterator
from fnmatch import fnmatch

from ray_epd.configs.schema import ROLES, Config, LimitsConfig, Role
from ray_epd.configs.vllm_spelling import decoded

# The vLLM arguments that every simulation models, and those that it models when the speeds are estimated.
COUNTED = (
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "enable_prefix_caching", "limit_mm_per_prompt"),
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
)
ESTIMATED = (
    *COUNTED,
    *("hf_config_path", "revision", "hf_overrides", "dtype", "quantization", "kv_cache_dtype", "language_model_only"),
    *("gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override", "block_size", "cpu_offload_gb"),
    *("decode_context_parallel_size", "enable_expert_parallel", "all2all_backend"),
    *("mm_encoder_tp_mode", "enforce_eager", "enable_chunked_prefill"),
)
# Globs for the arguments that change neither a speed nor a size once an engine has started.
_WITHOUT_EFFECT = (
    *("served_model_name", "tokenizer*", "trust_remote_code", "code_revision", "hf_token", "download_dir", "seed"),
    *("load_format", "config_format", "safetensors_*", "model_loader_extra_config", "ignore_patterns", "*_on_load"),
    *("allowed_*", "*generation_config", "max_logprobs", "logprobs_mode", "reasoning_parser*", "*_timeout*"),
    *("*log_*", "logging_config", "*_metrics*", "otlp_*", "collect_detailed_traces", "skip_mm_profiling"),
    *("prefix_caching_hash_algo", "mm_hasher_algorithm", "scheduling_policy", "max_parallel_loading_workers"),
)
_OFF_BY_DEFAULT = ("enable_lora", "enable_expert_parallel", "enable_eplb", "enable_dbo", "enforce_eager")


def left_out(config: Config, counted: Collection[str]) -> list[str]:
    """The keys that the config sets, that may matter, and that the simulation does not model."""
    return list(dict.fromkeys(_left_out(config, counted)))


def _left_out(config: Config, counted: Collection[str]) -> Iterator[str]:
    for place, arguments in {"engine": config.engine, **{f"{r}.engine": config.role(r).engine for r in ROLES}}.items():
        for key, value in arguments.items():
            is_unset = value is None or (value is False and key in _OFF_BY_DEFAULT)
            if not (is_unset or key in counted or any(fnmatch(key, glob) for glob in _WITHOUT_EFFECT)):
                yield f"{place}.{key}"
    if config.api.get("lora_modules"):
        yield "api.lora_modules"
    yield from (f"transfer.{key}" for key in ("backend", "protocol") if getattr(config.transfer, key) != "auto")
    for key in ("requests", "memory"):  # a simulated proxy refuses nothing
        if getattr(config.limits, key) < getattr(LimitsConfig(), key):
            yield f"limits.{key}"
    for role in ROLES:
        yield from [f"{role}.accelerator_type"] * bool(config.role(role).accelerator_type)
        yield from [f"{role}.span_nodes"] * config.spans_nodes(role)


def most_images(config: Config) -> int | None:
    """Returns the most images that `limit_mm_per_prompt` allows in one request, or None if it sets no limit."""
    limits = decoded(config.engine_of("decode").get("limit_mm_per_prompt"))
    limit = limits.get("image") if isinstance(limits, dict) else None
    limit = limit.get("count") if isinstance(limit, dict) else limit
    return limit if isinstance(limit, int) else None


def caches_prefixes(config: Config) -> bool:
    """Whether prefix caching is on in the workers that compute prompts."""
    role: Role = "prefill" if config.prefill.replicas else "decode"
    return config.engine_of(role).get("enable_prefix_caching") is not False
