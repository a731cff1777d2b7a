"""The part of `epd doctor` that validates a config with Serve and vLLM, without a cluster or model weights."""

from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import msgspec
from pydantic import ValidationError

from ray_epd.actors.engine.dry_run import Outcome, Script
from ray_epd.app.cli.findings import OK, PROBLEM, WARNING, Finding, python
from ray_epd.configs.file import FLEET, PROXY, ServeFile
from ray_epd.configs.plain_text import one_line
from ray_epd.configs.platform.applications import entries, is_gateway, name_of
from ray_epd.configs.platform.gateway import GATEWAY
from ray_epd.configs.schema import Device

_TIMEOUT_S = 300  # allows for importing vLLM, fetching the model's config, and inspecting the model's class
_DRY_RUN = "from ray_epd.actors.engine import dry_run; dry_run.main()"
# On a machine without the device, the dry run imports vLLM the way a proxy does, with no driver.
_AS_IN_A_PROXY = "from ray_epd.app.proxy.http import ascend_driver; ascend_driver.hide_if_missing(); "
_WITHOUT_A_DEVICE = {"VLLM_TARGET_DEVICE": "cpu", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}


def by_serve(applications: Sequence[ServeFile], known: Collection[str]) -> Iterator[Finding]:
    """Yields the errors that Serve's own schema finds, except for keys that the `known` mistakes already name."""
    from ray.serve.schema import ServeDeploySchema  # imported here so that other commands start faster

    serve = applications[0].serve
    try:
        ServeDeploySchema.model_validate(serve)
    except ValidationError as error:
        for detail in error.errors():
            place = ".".join(map(str, detail["loc"]))
            if not any(mistake.startswith((f"{place}:", f"{place} in ")) for mistake in known):
                problem = one_line(detail["msg"]).removeprefix("Value error, ")
                yield Finding(PROBLEM, "config", f"{place}: {problem}" if place else problem)
    except Exception as error:  # some of its validators import what the file names, or trip over a wrong type
        yield Finding(WARNING, "config", f"Serve's schema fails on the file here: {one_line(str(error))}")
    ours = [(served.entry, (PROXY, FLEET)) for served in applications]
    gateways = [(entry, (GATEWAY,)) for entry in entries(serve) if is_gateway(entry)]
    for entry, valid in (*ours, *gateways):
        where = f"{name_of(entry)}: deployments" if len(entries(serve)) > 1 else "deployments"
        for deployment in given if isinstance(given := entry.get("deployments"), list) else ():
            if isinstance(deployment, dict) and (name := deployment.get("name")) and name not in valid:
                yield Finding(PROBLEM, "config", f"{where}: there is no '{name}', only {' and '.join(valid)}")


def by_vllm(
    served: ServeFile, device: Device, has_device: bool, is_local: bool, cache_bytes: MutableMapping[str, int]
) -> Iterator[Finding]:
    """Has vLLM check the engines' arguments in a dry run. Yields what it refuses, and what could not be checked.

    `is_local` says that the workers will run on this machine. A mistake is only a warning if it depends on something
    that may differ on the workers' nodes, such as files, packages or devices.

    If the KV caches will lie in this machine's RAM, their total size is put into `cache_bytes`, under the application's
    name. Each engine checks only its own cache, so the caller must check their sum.
    """
    config, environment = served.config, _mapping(served.entry.get("runtime_env"))
    variables = {str(name): str(value) for name, value in _mapping(environment.get("env_vars")).items()}
    script = msgspec.json.encode(Script(config.model_dump_json(), device, has_device)).decode()
    if has_device:
        ran, output = python(_DRY_RUN, script, variables, _TIMEOUT_S)
    else:
        ran, output = python(_AS_IN_A_PROXY + _DRY_RUN, script, variables | _WITHOUT_A_DEVICE, _TIMEOUT_S)
    try:
        outcome = msgspec.json.decode(output, type=Outcome)
    except msgspec.DecodeError:
        seen = f"the model and vLLM's arguments, since vLLM failed here ({one_line(output)})"
        yield Finding(PROBLEM if has_device and is_local and not ran else WARNING, "not checked", seen)
        return

    same_code = not environment.keys() - {"env_vars", "config"}  # other `runtime_env` keys add files or packages
    is_sure = {"anywhere": True, "node": is_local and same_code, "device": outcome.on_device and same_code}
    for line, scope in outcome.mistakes.items():
        if is_sure[scope]:
            yield Finding(PROBLEM, "engines", line)
        else:
            yield Finding(WARNING, "engines", f"on this machine, which may differ from the workers': {line}")
    if not outcome.mistakes:
        yield Finding(OK, "engines", f"vLLM finds {config.model}, and takes each role's arguments")
    if device == "cpu" and is_local and not any("kv_cache_memory_bytes:" in line for line in outcome.mistakes):
        sizes = (size * config.role(role).replicas * config.ranks(role) for role, size in outcome.cache_bytes.items())
        cache_bytes[served.name] = sum(sizes)
    yield from _unchecked(outcome, device)


def _unchecked(outcome: Outcome, device: Device) -> Iterator[Finding]:
    if not outcome.found_model:
        yield Finding(WARNING, "not checked", "the arguments that depend on the model, such as `max_model_len`")
    if not outcome.on_device:
        seen = f"with no {device} device here: the KV cache's size, dtypes, quantisation, kernels and the scheduler"
        yield Finding(WARNING, "not checked", seen, "run `epd doctor` on a node that has one")
    elif not outcome.knows_memory:
        yield Finding(WARNING, "not checked", f"whether the KV cache fits the memory of the workers' {device} devices")
    elif not outcome.sized_cache:
        yield Finding(WARNING, "not checked", "for this kind of model, whether the KV cache holds `max_model_len`")


def _mapping(value: Any) -> Mapping[Any, Any]:
    return value if isinstance(value, dict) else {}
