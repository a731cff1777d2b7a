"""Hashes of parts of a config. Comparing them shows what a rollout must restart, and which workers are compatible."""

import hashlib
import json
from collections.abc import Collection, Mapping
from fnmatch import fnmatch
from typing import Any

from ray_epd.configs import vllm_args, vllm_spelling
from ray_epd.configs.platform.tenants import key_variables
from ray_epd.configs.schema import Config, Role

# Within one config, all roles must agree on these arguments. They are left out of the `model` digest, because during a
# rollout a proxy can still use a worker that has other values for them.
_FREE_FOR_THE_API = ("max_model_len", "served_model_name", "generation_config", "override_generation_config")
# Globs of the arguments that change an engine's numerical results. `_WEIGHTS` affects all results, `_EMBEDDING_VALUES`
# only the embeddings, and `_KV_VALUES` only the KV cache.
_WEIGHTS = (
    *("dtype", "*revision", "hf_overrides", "config_format", "trust_remote_code", "language_model_only"),
    *vllm_args.OF_THE_WEIGHTS,
)
_EMBEDDING_VALUES = (
    "mm_processor_kwargs",
    "mm_processor_device",
    "mm_encoder_attn_dtype",
    "mm_encoder_fp8_*",
    "video_pruning_*",
)
_KV_VALUES = ("max_model_len", "kv_cache_dtype*", "mamba_*cache_dtype", *vllm_args.OF_THE_LANGUAGE_MODEL)
_NAMES_FILES = ("tensorizer_*", "pattern")  # the keys of `model_loader_extra_config` that choose what is loaded
# Globs of the arguments that vLLM's API layer does not read. To be safe, changing any other replaces the proxies.
_ONLY_FOR_ENGINES = (
    *("max_num_seqs", "max_num_batched_tokens", "long_prefill_token_threshold", "enable_chunked_prefill"),
    *("gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override", "cpu_offload_gb"),
    *("enforce_eager", "compilation_config", "*cudagraph*", "optimization_level", "async_scheduling"),
    *("tensor_parallel_size", "pipeline_parallel_size", "enable_expert_parallel", "all2all_backend"),
    *("worker_extension_cls", "max_loras", "max_cpu_loras", "max_lora_rank"),
)
_ONLY_FOR_PROXIES = ("VLLM_API_KEY", "EPD_READ_KEY", "EPD_ADMIN_KEY", "VLLM_ALLOW_RUNTIME_LORA_UPDATING")


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]


def whole(config: Config, environment: str) -> str:
    """Returns the digest of a whole deployed config. `environment` is a digest of the application's `runtime_env`."""
    return digest(config.model_dump(), config.vllm_version, config.release, environment)


def base(config: Config) -> str:
    """Returns the digest of the base model. When it changes, the LoRAs that were loaded at run time are dropped."""
    return digest(config.model, _only(config.engine_of("decode"), ("revision", "hf_overrides", "enable_lora")))


def model(config: Config) -> str:
    """Returns the digest of the model settings that all roles share, and of the versions of vLLM and ray-epd.

    A proxy uses only workers whose digest equals its own.
    """
    shared = set(vllm_args.SAME_FOR_ALL_ROLES) - set(_FREE_FOR_THE_API)
    of_all_roles = config.engine | _agreed(config, (*vllm_args.OF_THE_WEIGHTS, "load_format"))
    values = _values(config, of_all_roles, _EMBEDDING_VALUES)
    return digest(_only(config.engine_of("decode"), shared), values, config.release)


def embeddings(config: Config) -> str:
    """Returns the digest of the settings that affect embeddings.

    A proxy uses only encoders whose digest equals its own. The digest is also part of every media key.
    """
    return _values(config, config.engine_of("encoder"), _EMBEDDING_VALUES)


def api(config: Config, environment: str) -> str:
    """Returns the digest of the settings that a proxy depends on. A proxy must be replaced when it changes."""
    decode, stock = config.engine_of("decode"), config.transfer.backend == "vllm"
    read = _only(decode, decode.keys() - _only(decode, _ONLY_FOR_ENGINES).keys())
    scaling = config.proxy.model_dump() if config.proxy.scales else None
    parts = model(config), embeddings(config), config.api, read, config.device, stock, scaling, environment
    # A running proxy follows changes to its tenants, but it cannot get new environment variables.
    return digest(*parts, key_variables(config.tenants)) if config.tenants else digest(*parts)


def code(config: Config, runtime_env: Mapping[str, Any]) -> str:
    """Returns the digest of the release of ray-epd, and of the files and packages in an application's `runtime_env`."""
    return digest(config.release, {key: value for key, value in runtime_env.items() if key != "env_vars"})


def settings(config: Config, role: Role, runtime_env: Mapping[str, Any], ignored: Collection[str] = ()) -> str:
    """Returns the digest of a role's settings. A worker must be replaced when it changes.

    Prefill and decode have the same digest if they are configured alike. The `ignored` variables do not count.
    """
    of_proxies = (*_ONLY_FOR_PROXIES, *key_variables(config.tenants), *ignored)
    variables = {k: v for k, v in runtime_env.get("env_vars", {}).items() if k not in of_proxies}
    own = config.engine_of(role), config.role(role).model_dump(exclude={"replicas", "engine"})
    kv = None if role == "encoder" else (config.transfer.model_dump(exclude={"pool_size"}), transport(config))
    return digest(model(config), config.device, own, kv, {**runtime_env, "env_vars": variables})


def handoff(config: Config, runtime_env: Mapping[str, Any]) -> str:
    """Returns the digest of the settings that affect a KV hand-off. Both workers must have the same digest."""
    shared = _only(config.engine_of("decode"), (*vllm_args.SAME_FOR_PREFILL_AND_DECODE, "max_model_len"))
    shared |= _only(config.engine, vllm_args.OF_THE_LANGUAGE_MODEL) | _agreed(config, vllm_args.OF_THE_LANGUAGE_MODEL)
    transfer = config.transfer.model_dump(exclude={"pool_size", "share_prefixes"})
    return digest(model(config), shared, transfer, transport(config), code(config, runtime_env))


def transport(config: Config) -> str:
    """Returns the digest of the settings that select the KV transport. The fleet selects again when it changes."""
    transfer, hands_off = config.transfer, config.prefill.replicas > 0
    return digest(config.device, transfer.backend, transfer.protocol, hands_off, config.may_hand_off_within_a_device)


def kv_values(config: Config, role: Role) -> str:
    """Returns the digest of the settings that affect KV values.

    Two workers share cached prefixes only if their digests are equal.
    """
    return _values(config, config.engine_of(role), _KV_VALUES)


def _values(config: Config, arguments: Mapping[str, Any], globs: Collection[str]) -> str:
    """Returns a digest of the model's weights, of the version of vLLM, and of the arguments that match `globs`.

    Loader settings do not change any result, so they count only if they select `dummy` weights or other files.
    """
    loader = vllm_spelling.decoded(arguments.get("model_loader_extra_config"))
    files = _only(loader, _NAMES_FILES) if isinstance(loader, Mapping) else {}
    is_dummy = arguments.get("load_format") == "dummy"
    return digest(config.model, config.vllm_version, _only(arguments, (*_WEIGHTS, *globs)), is_dummy, files)


def _agreed(config: Config, keys: Collection[str]) -> dict[str, Any]:
    """Returns the values of `keys`, which are arguments that the roles must agree on.

    They are read from decode, since a config may repeat them in each role and not set them under `engine`. With
    `allow_mixed_weights` the roles may differ, so the result is empty.
    """
    return {} if config.allow_mixed_weights else _only(config.engine_of("decode"), keys)


def _only(arguments: Mapping[str, Any], globs: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in arguments.items() if any(fnmatch(key, glob) for glob in globs)}
