"""Finds, without loading weights, mistakes that vLLM meets only while or after it loads them.

These checks also run before a rollout, beside engines that are still serving. So they compare with a device's total
memory and not its free memory, open no context on the device, and report only what is certain.
"""

import os
import re
from argparse import Namespace
from collections.abc import Collection, Iterator
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import psutil
from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download
from vllm import envs
from vllm.config import LoRAConfig, VllmConfig
from vllm.lora.peft_helper import PEFTHelper
from vllm.parser.parser_manager import ParserManager
from vllm.plugins import load_general_plugins
from vllm.reasoning import ReasoningParserManager
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.tool_parsers import ToolParserManager
from vllm.utils.cpu_resource_utils import get_cgroup_memory_limit
from vllm.utils.import_utils import import_plugin, import_pynvml

from ray_epd.actors.engine.mistakes import Mistake, wording
from ray_epd.configs.schema import Device, Role, RoleConfig

ADAPTER_KEYS = ("lora_modules", "default_mm_loras")

_GIB = 1 << 30
# Families in which each layer keeps a key and a value for every token, unless the config has a sliding window.
_PLAIN_ATTENTION = re.compile(r"llama|mistral|mixtral|qwen(2|2_5|3)(_vl)?(_moe)?(_text)?")


def of_arguments(args: Namespace, role: Role, device: Device, memory: int | None) -> Iterator[Mistake]:
    """Yields the mistakes that show without the model. `memory` is that of one device, if it is known."""
    load_general_plugins()  # they may bring parsers
    if args.tool_call_parser and _loads(args.tool_parser_plugin):
        yield from _unknown_parser("tool_call_parser", args.tool_call_parser, ToolParserManager.list_registered())
    structured = args.structured_outputs_config
    if _reasoning_parser(args) and _loads(args.reasoning_parser_plugin or structured.reasoning_parser_plugin):
        key = "reasoning_parser" if args.reasoning_parser else "structured_outputs_config"
        yield from _unknown_parser(key, _reasoning_parser(args), ReasoningParserManager.list_registered())
    if role == "encoder":  # it has no KV cache, and is not sent adapters at the start
        return
    yield from _adapters(args)
    size = cache_bytes(args, device)
    if size and memory and size > memory:
        problem = f"a KV cache of {_size(size)} is larger than all the memory of the {device}, {_size(memory)}"
        yield Mistake("kv_cache_memory_bytes", f"{problem}; lower it", "node")


def of_tokenizer(args: Namespace, model: Any) -> Iterator[Mistake]:
    """Loads a tokenizer that the config names, and tries the parsers on it as the proxy will. Takes a ModelConfig."""
    tools = args.tool_call_parser if args.enable_auto_tool_choice else None
    tools = tools if tools in ToolParserManager.list_registered() else None
    reasoner = _reasoning_parser(args) if _reasoning_parser(args) in ReasoningParserManager.list_registered() else None
    if not (args.tokenizer or tools or reasoner):
        return
    try:
        tokenizer = cached_tokenizer_from_config(model)
    except (OSError, ValueError) as error:
        yield Mistake("tokenizer", f"cannot be loaded: {wording(error)}", "node")
        return
    try:
        harmony = model.hf_config.model_type == "gpt_oss"
        ParserManager.get_parser(tools, reasoner, bool(tools), model.model, is_harmony=harmony, tokenizer=tokenizer)
    except (TypeError, ValueError) as error:
        yield Mistake("tool_call_parser" if tools else "reasoning_parser", wording(error))


def of_cache(config: VllmConfig, memory: int | None) -> Iterator[Mistake]:
    """Yields a mistake if the KV cache surely cannot hold one sequence of `max_model_len`, which vLLM demands."""
    model, cache = config.model_config, config.cache_config
    room, per_token = cache.kv_cache_memory_bytes or memory, _least_bytes_per_token(config)
    skips_check = model.original_max_model_len == -1 or cache.num_gpu_blocks_override is not None
    if not room or skips_check or per_token * model.max_model_len <= room:
        return
    needs = f"{model.max_model_len:,} tokens need {_size(per_token * model.max_model_len)} of KV cache"
    if cache.kv_cache_memory_bytes:
        remedy = f"set it below {room // per_token:,}, or raise `kv_cache_memory_bytes`"
        yield Mistake("max_model_len", f"{needs}, and the cache has {_size(room)}; {remedy}")
    else:
        remedy = "lower it, or raise `tensor_parallel_size`"
        yield Mistake("max_model_len", f"{needs}, and the whole device has {_size(room)}; {remedy}", "node")


def can_size_cache(config: VllmConfig) -> bool:
    """Whether `of_cache` can work out the cache's size for this kind of model.

    vLLM's own figure cannot be used, since it comes from the model's layers, and building those needs a device.
    """
    return _least_bytes_per_token(config) > 0


def cache_bytes(args: Namespace, device: Device) -> int | None:
    """The size of each rank's KV cache, if the config gives it in bytes."""
    if args.num_gpu_blocks_override is not None:
        return None
    # On a CPU, vLLM prefers this variable to the argument.
    if device == "cpu" and (gib := os.environ.get("VLLM_CPU_KVCACHE_SPACE", "")).isdecimal():
        return int(gib) * _GIB
    return int(args.kv_cache_memory_bytes or 0) or None


def total_memory(device: Device, wanted: RoleConfig) -> int | None:
    """The memory of this node's largest device that the role could get. None if that cannot be told from here."""
    if wanted.resources:  # custom resources may place the worker on another node
        return None
    if device == "cpu":
        total = int(psutil.virtual_memory().total)
        return min(total, get_cgroup_memory_limit() or total)
    if device == "cuda":
        nvml = import_pynvml()  # unlike CUDA, it opens no context, and sees the GPUs that this process was not given
        with suppress(nvml.NVMLError):
            nvml.nvmlInit()
            try:
                gpus = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
                if kind := wanted.accelerator_type:
                    gpus = [gpu for gpu in gpus if kind in re.split(r"[ -]", nvml.nvmlDeviceGetName(gpu))]
                return max((int(nvml.nvmlDeviceGetMemoryInfo(gpu).total) for gpu in gpus), default=None)
            finally:
                nvml.nvmlShutdown()
    return None


def _reasoning_parser(args: Namespace) -> str:
    return str(args.reasoning_parser or args.structured_outputs_config.reasoning_parser or "")


def _loads(plugin: str | None) -> bool:
    """Whether a parser's plugin can be imported here. True if there is no plugin.

    A failure is no mistake, since the plugin may be installed only on the proxy's node.
    """
    try:
        return not plugin or import_plugin(plugin) is not None
    except Exception:  # the user's code
        return False


def _unknown_parser(key: str, name: str, known: Collection[str]) -> Iterator[Mistake]:
    if name not in known:
        nearest = get_close_matches(name, list(known), n=1, cutoff=0)[0]
        yield Mistake(key, f"vLLM has no parser '{name}'; the nearest one is '{nearest}'")


def _adapters(args: Namespace) -> Iterator[Mistake]:
    adapters = [("lora_modules", adapter.name, adapter.path) for adapter in args.lora_modules or ()]
    if adapters and not args.enable_lora:
        yield Mistake("lora_modules", "needs `engine.enable_lora: true`")
    if args.enable_lora:
        adapters += [("default_mm_loras", name, path) for name, path in (args.default_mm_loras or {}).items()]
    for key, name, path in adapters:
        try:
            folder = _adapter_folder(str(path))
        except (OSError, RuntimeError) as error:  # RuntimeError is for `~user` with an unknown user
            yield Mistake(key, f"'{name}': {error}", "node")
            continue
        try:
            if folder:
                PEFTHelper.from_local_dir(str(folder), None).validate_legal(
                    LoRAConfig(max_lora_rank=args.max_lora_rank)
                )
        except (OSError, ValueError, TypeError) as error:
            yield Mistake(key, f"'{name}' cannot be used: {wording(error)}")


def _adapter_folder(path: str) -> Path | None:
    """Returns the folder with the adapter's config, or None if the hub gives no answer.

    For an adapter on a hub, only the config is downloaded.
    """
    if path.startswith(("/", "~", ".")) or Path(path).exists():
        if not (folder := Path(path).expanduser()).exists():
            raise FileNotFoundError(f"{path} does not exist")
        if not (folder / "adapter_config.json").exists():
            raise FileNotFoundError(f"{path} has no adapter_config.json")
        return folder
    if envs.VLLM_USE_MODELSCOPE:
        return None
    try:
        return Path(hf_hub_download(path, "adapter_config.json")).parent
    except hub_errors.LocalEntryNotFoundError:
        return None
    except (hub_errors.HFValidationError, hub_errors.RepositoryNotFoundError, hub_errors.EntryNotFoundError):
        raise FileNotFoundError(f"{path} is neither a folder nor an adapter that the hub gives us") from None
    except Exception:  # a network error, whose type depends on the hub library's HTTP client
        return None


def _least_bytes_per_token(config: VllmConfig) -> int:
    """A lower bound on a token's bytes in one rank's KV cache. 0 for a model or setting that we cannot work out."""
    model, parallel = config.model_config, config.parallel_config
    is_plain = (
        _PLAIN_ATTENTION.fullmatch(model.hf_text_config.model_type)
        and not (model.get_sliding_window() or model.is_hybrid or model.use_mla or model.trust_remote_code)
        and (config.cache_config.cache_dtype, model.quantization) == ("auto", None)
        and not config.additional_config  # a vendor's options
        and parallel.decode_context_parallel_size == parallel.prefill_context_parallel_size == 1
    )
    if not is_plain:
        return 0
    values = 2 * model.get_num_layers(parallel) * model.get_num_kv_heads(parallel) * model.get_head_size()
    return int(values * model.dtype.itemsize)


def _size(count: int) -> str:
    return f"{count / _GIB:,.1f} GiB" if count >= _GIB else f"{count / (1 << 20):,.1f} MiB"
