"""Turns a role's part of our config into vLLM's, through the parser of `vllm serve`."""

import argparse
import json
import logging
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from msgspec.structs import replace
from ray import cloudpickle
from vllm.config import (
    CacheConfig,
    DeviceConfig,
    ECTransferConfig,
    KVEventsConfig,
    KVTransferConfig,
    ParallelConfig,
    VllmConfig,
)
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.transformers_utils.config import maybe_register_config_serialize_by_value
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from ray_epd.actors.cpu import patch_hook
from ray_epd.actors.cpu.defaults import cpu_defaults
from ray_epd.actors.engine import ascend, preflight
from ray_epd.actors.engine.handoff import Handoff
from ray_epd.actors.engine.mistakes import Ledger, Mistake, place_of
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import Config, Device, Role
from ray_epd.connectors.messages.plugin_params import Settings
from ray_epd.connectors.upstream import vllm_version

if vllm_version.CLI_ARGS_IN_COMMON:
    from vllm.entrypoints.common import cli_args
else:
    from vllm.entrypoints.launchers import cli_args

logger = logging.getLogger(__name__)

_SMALLEST_NPU_BYTES = 32 << 30  # of an Ascend 910; assumed where the platform cannot tell a device's memory


@dataclass(frozen=True)
class EngineConfig:
    args: argparse.Namespace  # as `vllm serve` would have parsed them; the proxy builds vLLM's API layer from these
    vllm: VllmConfig
    shares_prefixes: bool  # the engine has our prefix plugin

    def pickled(self) -> bytes:
        """Pickles `(args, vllm)` for the proxy, without the parts that need a driver, which its node may lack.

        The proxy's API layer sees all data-parallel ranks as its own, so that a client may ask for any of them.
        """
        maybe_register_config_serialize_by_value()  # for models whose config class is remote code
        config = copy(self.vllm)
        config.device_config, config.quant_config = DeviceConfig("cpu"), None
        parallel = config.parallel_config = copy(config.parallel_config)
        parallel.data_parallel_size = parallel.data_parallel_size_local = self.args.data_parallel_size
        parallel.data_parallel_external_lb = False
        return bytes(cloudpickle.dumps((self.args, config)))


class GangRank(NamedTuple):
    """A worker's place among the data-parallel ranks of an MoE model. The defaults serve to check a config."""

    rank: int = 0
    host: str = "127.0.0.1"  # of rank 0
    port: int | None = None


_FIRST_RANK = GangRank()


class Review(NamedTuple):
    built: EngineConfig | None  # may be used to start an engine only if `mistakes` is empty
    args: argparse.Namespace | None  # None if they cannot be parsed
    mistakes: list[Mistake]


def build(
    config: Config,
    role: Role,
    device: Device,
    settings: Settings,
    handoff: Handoff,
    index: int,
    checks_adapters: bool = True,
    gang: GangRank = _FIRST_RANK,
) -> EngineConfig | None:
    """Returns the config of a worker's engine with our plugins in it, or None for an encoder of a model without media.

    Loads no weights. `index` is added to the seed. Raises DeploymentError, with a line for each mistake, if vLLM
    refuses the model or an argument, or surely would once the weights have loaded.
    """
    built, _, mistakes = review(config, role, device, settings, handoff, index, gang=gang)
    mistakes = [mistake for mistake in mistakes if checks_adapters or mistake.key not in preflight.ADAPTER_KEYS]
    if mistakes:
        lines = "".join(f"\n  {mistake.line(config, role)}" for mistake in mistakes)
        raise DeploymentError(f"vLLM refuses model '{config.model}' with these arguments:{lines}")
    return built


def review(
    config: Config,
    role: Role,
    device: Device,
    settings: Settings,
    handoff: Handoff,
    index: int,
    on_device: bool = True,
    gang: GangRank = _FIRST_RANK,
) -> Review:
    """Like `build`, but returns the mistakes instead of raising them.

    vLLM stops at the first mistake, so the key at fault is left out and the config is built again, to find the rest.

    `on_device=False` means that this machine lacks the worker's kind of device. The checks then stop after the model's
    config and the parallel sizes.
    """
    ledger, first_args = Ledger(config, role), None
    memory = preflight.total_memory(device, config.role(role)) if on_device else None
    while True:
        remaining = ledger.remaining
        arguments = (cpu_defaults(remaining, role) if device == "cpu" else {}) | remaining.engine_of(role)
        try:
            args = _parse(remaining, role, arguments | {"distributed_executor_backend": _executor(remaining, role)})
            if first_args is None:
                first_args = args
                ledger.add(preflight.of_arguments(args, role, device, memory))
            engine = AsyncEngineArgs.from_cli_args(args)
            _check_nested_arguments(engine)
            engine.seed += index  # or all workers would sample with the same random numbers
            # If vLLM believes that it has one API process, it sends each media item only once and relies on the
            # engine's cache afterwards. Our requests go to many engines, so each must carry its items.
            engine._api_process_count = 2
            model = _model(engine)
            if role == "decode":  # the proxy's API layer takes its settings from the decode role
                ledger.add(preflight.of_tokenizer(args, model))
            if role == "encoder" and not model.supports_multimodal_inputs:
                return Review(None, first_args, ledger.mistakes)
            _take_one_rank(engine, model, role, gang)
            if not on_device:
                _check_parallel_sizes(engine, model)
                return Review(None, first_args, ledger.mistakes)
            built = _assemble(remaining, role, device, settings, handoff, args, engine, model)
            if role != "encoder" and remaining is config:  # a key that was left out may have changed the cache's size
                ledger.add(preflight.of_cache(built.vllm, memory))
            return Review(built, first_args, ledger.mistakes)
        except Exception as error:  # vLLM refuses a config with errors of many types, and with assertions
            if not isinstance(error, DeploymentError | ValueError | TypeError | OSError | KeyError):
                logger.exception("vLLM could not build the config of %s", role)
            if not ledger.blame(error):
                return Review(None, first_args, ledger.mistakes)


def _check_nested_arguments(engine: AsyncEngineArgs) -> None:
    """Refuses what a fleet cannot honour within an argument. `configs/vllm_args.py` refuses whole arguments."""
    if vllm_version.adds_own_connectors(engine):
        raise DeploymentError(
            "attention_config: `auto_total_host_mem_gib` is not supported: ray-epd sets the connectors; see `transfer`"
        )
    if vllm_version.stores_aux_objects(engine):
        raise DeploymentError(
            "aux_output_config: `object_key_prefix` is not supported: each start of an engine needs a new prefix, and "
            "all workers of a role would share this one"
        )


def _model(engine: AsyncEngineArgs) -> Any:
    """Returns vLLM's ModelConfig, if the model is of a kind that we serve."""
    model = engine.create_model_config()
    if model.runner_type != "generate":
        raise DeploymentError(
            f"model: '{model.model}' runs as a {model.runner_type} model, and only generation is served"
        )
    if model.is_encoder_decoder:
        raise DeploymentError(f"model: '{model.model}' is an encoder-decoder model, which cannot be split")
    return model


def _take_one_rank(engine: AsyncEngineArgs, model: Any, role: Role, gang: GangRank) -> None:
    """Makes the engine one data-parallel rank: of a gang if the ranks share experts, and otherwise by itself."""
    if engine.data_parallel_size == 1:
        return
    if role == "encoder" or not model.is_moe:
        engine.data_parallel_size, engine.enable_eplb = 1, False
        return
    if engine.enable_lora:  # vLLM 0.36 refuses this too, and earlier versions would give wrong answers
        raise DeploymentError(
            "enable_lora: not with `data_parallel_size` on an MoE model, since its ranks would mix up their adapters; "
            "use `tensor_parallel_size` and more `replicas`"
        )
    if engine.moe_backend == "deep_gemm_mega_moe":  # torch's symmetric memory needs each rank on another GPU number
        raise DeploymentError(
            "moe_backend: deep_gemm_mega_moe does not work with `data_parallel_size`, "
            "since each rank sees only its own GPUs; choose another backend"
        )
    engine.data_parallel_external_lb, engine.data_parallel_rank = True, gang.rank
    engine.data_parallel_address, engine.data_parallel_rpc_port = gang.host, gang.port


def _check_parallel_sizes(engine: AsyncEngineArgs, model: Any) -> None:
    sizes = {name: getattr(engine, name) for name in ("tensor_parallel_size", "pipeline_parallel_size")}
    model.verify_with_parallel_config(ParallelConfig(**sizes, distributed_executor_backend="mp"))


def _assemble(
    config: Config,
    role: Role,
    device: Device,
    settings: Settings,
    handoff: Handoff,
    args: argparse.Namespace,
    engine: AsyncEngineArgs,
    model: Any,
) -> EngineConfig:
    """Puts the role's plugins into `engine`, and has vLLM finish the config."""
    if device != "cpu":
        _share_device(engine, config, role, settings)
        if role == "encoder" and config.encoder.device_fraction < 1:
            settings = replace(settings, memory_share=engine.gpu_memory_utilization)
    if model.supports_multimodal_inputs:
        engine.ec_transfer_config = _embedding_connector(role, settings)
    caches = model.is_prefix_caching_supported if engine.enable_prefix_caching is None else engine.enable_prefix_caching
    shares = bool(caches and config.transfer.share_prefixes and role != "encoder" and handoff.shares_prefixes)
    if role == "encoder":
        _strip_language_model(engine)
    else:
        common = {"kv_role": "kv_both", "kv_load_failure_policy": "recompute"}
        if device == "npu":
            common = ascend.prepare(engine, model, role, split=config.prefill.replicas > 0)
        _connect(engine, common, [handoff.config] if config.prefill.replicas else [], settings if shares else None)
    finished = _with_replay(engine.create_engine_config(UsageContext.OPENAI_API_SERVER))
    if device == "cpu":
        patch_hook.install(finished)
    return EngineConfig(args, finished, shares)


def _connect(
    engine: AsyncEngineArgs, common: dict[str, str], connectors: list[dict[str, Any]], prefix_cache: Settings | None
) -> None:
    """Sets the engine's `kv_transfer_config` to `connectors`, and our prefix plugin if `prefix_cache` is given.

    Several connectors are wrapped in a MultiConnector. Some of vLLM's code reads the options in `common` from the
    wrapper, and some from its children, so all of them get these options.
    """
    connectors = [common | connector for connector in connectors]
    if prefix_cache:
        store = {
            "spec_name": "Spec",
            "spec_module_path": "ray_epd.connectors.plugins.prefix_store",
            "offload_prompt_only": False,
        }
        plugin = {
            "kv_connector": "EPDPrefixConnector",
            "kv_connector_module_path": "ray_epd.connectors.plugins.prefix_plugin",
        }
        connectors = [*connectors, common | plugin | {"kv_connector_extra_config": prefix_cache.dump() | store}]
        engine.kv_events_config = engine.kv_events_config or KVEventsConfig(
            enable_kv_cache_events=True, publisher="null"
        )
    if len(connectors) > 1:
        both = {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": connectors}}
        connectors = [common | both]
    if connectors:
        engine.kv_transfer_config = KVTransferConfig(**connectors[0])


def _executor(config: Config, role: Role) -> str:
    """Chooses vLLM's executor. Inside a placement group, vLLM would choose `ray` even for ranks that share a node."""
    if config.spans_nodes(role):
        return "ray"
    return "mp" if config.engine_ranks(role) > 1 else "uni"


def _share_device(engine: AsyncEngineArgs, config: Config, role: Role, settings: Settings) -> None:
    """Leaves room for the other workers on the device, and for the p2p buffer, before vLLM sizes its cache."""
    share = engine.gpu_memory_utilization or CacheConfig.DEFAULT_GPU_MEMORY_UTILIZATION  # 0.32 never leaves it unset
    own = config.role(role)
    if own.device_fraction < 1 and "gpu_memory_utilization" not in own.engine:
        share = engine.gpu_memory_utilization = share * own.device_fraction
    if role != "encoder" and settings.backend == "p2p" and config.prefill.replicas:
        try:
            total = current_platform.get_device_total_memory()
        except NotImplementedError:
            total = _SMALLEST_NPU_BYTES
        engine.gpu_memory_utilization = share - settings.buffer_size / total


def _with_replay(config: VllmConfig) -> VllmConfig:
    """Adds our replay plugin, a logits processor that makes a retried request repeat the tokens already sent.

    The plugin is left out if vLLM allows no logits processor with the config's features. It cannot be passed as an
    engine argument: its class depends on the model runner, which is known only from the finished config.
    """
    v2 = vllm_version.uses_v2_runner(config)
    refused = config.model_config.return_sampling_mask or (config.speculative_config and not v2)
    plain_cpu_runner = vllm_version.uses_standalone_cpu_runner(current_platform)
    if not (refused or plain_cpu_runner or config.is_mm_encoder_only):
        replay = "ray_epd.connectors.plugins." + ("replay_plugin:Replay" if v2 else "replay_v1_plugin:ReplayV1")
        config.model_config.logits_processors = [*(config.model_config.logits_processors or ()), replay]
    return config


def _parse(config: Config, role: Role, engine: Mapping[str, Any]) -> argparse.Namespace:
    """Parses the engine's and the API's keys as flags of `vllm serve`. A DeploymentError names the key at fault."""

    class RaisingParser(FlexibleArgumentParser):  # type: ignore[misc]
        def error(self, message: str) -> NoReturn:
            flag, _, problem = message.removeprefix("argument --").partition(": ")
            key = flag.partition("/")[0].replace("-", "_")
            named = problem and message.startswith("argument --")
            raise DeploymentError(f"{place_of(key, config, role)}: {problem}" if named else message)

    parser = cli_args.make_arg_parser(RaisingParser())
    argv = [word for key, value in {**engine, **config.api}.items() for word in _words(parser, key, value)]
    args: argparse.Namespace = parser.parse_args(["--model", config.model, *argv])
    cli_args.validate_parsed_serve_args(args)
    return args


def _words(parser: argparse.ArgumentParser, key: str, value: Any) -> Iterator[str]:
    """Yields the words of a command line that set one key to this value."""
    flag = key.replace("_", "-")
    action = parser._option_string_actions.get(f"--{flag}")
    if action is None:
        raise DeploymentError(f"{key}: not an argument of `vllm serve`")
    if value is None:
        return
    if action.nargs == "?" and isinstance(value, bool):  # a flag whose value is optional, such as `hf_token`
        if value:
            yield f"--{flag}"
        return
    if action.nargs == 0:
        if str(value).lower() not in ("true", "false"):
            parser.error(f"argument --{flag}: must be true or false")
        if str(value).lower() == "true":
            yield f"--{flag}"
        # From 0.35, vLLM accepts `--no-<flag>`, though its parser lists another form.
        elif isinstance(action, argparse.BooleanOptionalAction):
            yield f"--no-{flag}"
        return
    several, repeated = action.nargs in ("+", "*"), isinstance(action, argparse._AppendAction)
    items = value if isinstance(value, list) and (several or repeated) else [value]
    words = [json.dumps(item) if isinstance(item, dict | list) else str(item) for item in items]
    if not several or len(words) < 2:
        yield from (f"--{flag}={word}" for word in words)  # joined, so that no value is read as a flag
    elif any(word.startswith("-") and not word[1:].isdigit() for word in words):
        parser.error(f"argument --{flag}: no item of the list may begin with a dash")
    else:
        yield from (f"--{flag}", *words)


def _strip_language_model(engine: AsyncEngineArgs) -> None:
    engine.mm_encoder_only = True
    engine.enable_prefix_caching = False
    engine.speculative_config = None
    engine.enable_lora = engine.enable_lora and engine.enable_tower_connector_lora


def _embedding_connector(role: Role, settings: Settings) -> ECTransferConfig:
    return ECTransferConfig(
        ec_connector="EPDECConnector",
        ec_connector_module_path="ray_epd.connectors.plugins.ec_plugin",
        ec_role="ec_producer" if role == "encoder" else "ec_consumer",
        ec_connector_extra_config=settings.dump(),
    )
