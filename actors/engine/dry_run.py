"""Builds each role's config for `epd doctor` as its worker would, in a separate process, since vLLM may crash or hang.

It also runs the checks that a worker leaves out: those that concern the proxy's node, and those that import code which
may open a device.
"""

import pkgutil
import sys
from argparse import Namespace
from collections.abc import Iterator

import msgspec

from ray_epd.actors.cpu import environment as cpu_environment
from ray_epd.actors.engine import handoff
from ray_epd.actors.engine.mistakes import Mistake, Scope, wording
from ray_epd.configs.schema import ROLES, Config, Device, Role
from ray_epd.connectors.messages import Address
from ray_epd.connectors.messages.plugin_params import Settings

_CLASSES = ("middleware", "logits_processors", "worker_cls", "worker_extension_cls", "scheduler_cls")
_REFUSED_BY_THE_PROXY = ("VLLM_ENABLE_RESPONSES_API_STORE", "VLLM_SERVER_DEV_MODE")


class Script(msgspec.Struct, frozen=True):
    config: str  # as JSON
    device: Device
    on_device: bool  # this machine has such a device


class Outcome(msgspec.Struct, frozen=True):
    mistakes: dict[str, Scope]  # keyed by the line that is shown to the user
    cache_bytes: dict[Role, int]  # of each rank, where the config gives it in bytes
    on_device: bool  # vLLM has found the device, and checked the arguments against it
    knows_memory: bool  # a device's total memory is known for each role that has a KV cache
    found_model: bool
    sized_cache: bool = True  # it could be worked out whether the KV cache holds `max_model_len`


def run(config: Config, device: Device, on_device: bool) -> Outcome:
    if device == "cpu":
        cpu_environment.prepare()
    from vllm import envs  # not at the top: the doctor imports this module, and vLLM reads the environment once
    from vllm.platforms import current_platform

    from ray_epd.actors.engine import config as engine_config
    from ray_epd.actors.engine import preflight

    on_device = on_device and current_platform.device_type == device
    transfer = config.transfer
    backend = "mooncake" if transfer.backend == "auto" else transfer.backend
    settings = Settings(Address("127.0.0.1", 1, ""), backend, "tcp", transfer.mode, transfer.buffer_size)  # never used
    lines: dict[str, Scope] = {
        f"{name} is not supported; unset it": "node" for name in _REFUSED_BY_THE_PROXY if getattr(envs, name)
    }
    caches: dict[Role, int] = {}
    found_model = knows_memory = sized_cache = True
    for role in (role for role in reversed(ROLES) if config.role(role).replicas):
        plugin = handoff.create(config, role, role, settings)
        review = engine_config.review(config, role, device, settings, plugin, 0, on_device=on_device)
        mistakes = [*review.mistakes, *(_missing_code(review.args) if review.args else ())]
        if review.built and role != "encoder":
            mistakes += _missing_connector(review.built.vllm.kv_transfer_config, config)
            sized_cache &= preflight.can_size_cache(review.built.vllm)
        lines |= {mistake.line(config, role): mistake.scope for mistake in mistakes}
        if role != "encoder":
            knows_memory &= on_device and preflight.total_memory(device, config.role(role)) is not None
            if review.args and (size := preflight.cache_bytes(review.args, device)):
                caches[role] = size
        found_model &= not any(mistake.key == "model" for mistake in mistakes)
    return Outcome(lines, caches, on_device, knows_memory, found_model, sized_cache)


def _missing_code(args: Namespace) -> Iterator[Mistake]:
    """Yields a mistake for each plugin, class or loader that the config names and that cannot be imported."""
    from vllm.utils.import_utils import import_plugin

    for key in ("tool_parser_plugin", "reasoning_parser_plugin", *_CLASSES):
        given = getattr(args, key)
        for name in given if isinstance(given, list) else [given]:
            if not isinstance(name, str) or name in ("", "auto"):
                continue
            try:
                if (pkgutil.resolve_name if key in _CLASSES else import_plugin)(name) is None:
                    yield Mistake(key, f"'{name}' is no module or Python file that can be imported", "node")
            except Exception as error:  # the user's code
                yield Mistake(key, f"'{name}' cannot be imported: {wording(error)}", "node")
    if args.load_format != "auto":
        from vllm.config import LoadConfig
        from vllm.model_executor.model_loader import get_model_loader

        try:
            get_model_loader(
                LoadConfig(load_format=args.load_format, model_loader_extra_config=args.model_loader_extra_config)
            )
        except Exception as error:  # a loader may need a package, or a device
            yield Mistake("load_format", wording(error), "device")


def _missing_connector(transfer: object, config: Config) -> Iterator[Mistake]:
    if transfer and config.transfer.backend == "vllm":
        from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

        try:
            KVConnectorFactory.get_connector_class(transfer)
        except Exception as error:  # a connector may need a package
            yield Mistake("", f"transfer.connector: {wording(error)}", "node")


def main() -> None:
    """Reads a `Script` from stdin, and prints its `Outcome` as the last line."""
    script = msgspec.json.decode(sys.stdin.read(), type=Script)
    outcome = run(Config.model_validate_json(script.config), script.device, script.on_device)
    print(f"\n{msgspec.json.encode(outcome).decode()}", flush=True)
