"""Finds misspelt and misplaced keys in a Serve file, where Serve itself would silently ignore them.

Serve's keys are listed here, so that reading a file needs no Ray. A test compares them with Serve's schema.
"""

from collections.abc import Collection, Iterator
from difflib import get_close_matches
from typing import Any, NamedTuple

import yaml
from pydantic import BaseModel

from ray_epd.configs import vllm_args
from ray_epd.configs.errors import unknown_key
from ray_epd.configs.schema import Config

Place = tuple[str, ...]  # the keys and list positions that lead to a value

# Maps the name of each section to its valid keys, separated by spaces. The top level of the file has the name "".
SECTIONS = {
    "": "applications http_options grpc_options logging_config proxy_location controller_options tracing_config "
    "target_capacity config_id",
    "http_options": "host port root_path request_timeout_s keep_alive_timeout_s ssl_keyfile ssl_certfile "
    "ssl_keyfile_password ssl_ca_certs",
    "grpc_options": "port grpc_servicer_functions request_timeout_s enable_reflection",
    "applications": "name import_path args route_prefix runtime_env deployments logging_config autoscaling_policy "
    "external_scaler_enabled",
    "logging_config": "encoding log_level logs_dir enable_access_log additional_log_standard_attrs",
    "runtime_env": "env_vars working_dir py_modules py_executable pip uv conda container image_uri config excludes "
    "java_jars preload_modules worker_process_setup_hook",
    "deployments": "name num_replicas max_ongoing_requests max_queued_requests backpressure_config user_config "
    "autoscaling_config graceful_shutdown_wait_loop_s graceful_shutdown_timeout_s health_check_period_s "
    "health_check_timeout_s ray_actor_options placement_group_bundles placement_group_strategy "
    "placement_group_bundle_label_selector max_replicas_per_node logging_config request_router_config "
    "gang_scheduling_config deployment_actors rolling_update_percentage max_surge_percent",
    "ray_actor_options": "runtime_env num_cpus num_gpus memory resources accelerator_type label_selector "
    "fallback_strategy",
    "autoscaling_config": "min_replicas initial_replicas max_replicas target_ongoing_requests metrics_interval_s "
    "look_back_period_s smoothing_factor upscale_smoothing_factor downscale_smoothing_factor "
    "upscaling_factor downscaling_factor downscale_delay_s downscale_to_zero_delay_s "
    "upscale_delay_s aggregation_function policy",
}
_EXTENSION_PREFIXES = ("x-", "x_", "_", ".")  # prefixes of keys that are usually not meant for Serve
_TYPO_SIMILARITY = 0.75  # an unknown key this similar to a valid one counts as a misspelling


class IgnoredKey(NamedTuple):
    place: Place
    problem: str
    is_slip: bool  # True if the key was clearly meant to have an effect, which makes it an error and not a warning

    def __str__(self) -> str:
        return f"{'.'.join(self.place)}: {self.problem}"


def ignored(serve: Any, document: yaml.Node) -> Iterator[IgnoredKey]:
    """Yields each key outside `args` that Serve does not read, and each key that is written twice.

    `document` is the file's node tree, from `yaml.compose`. An unknown key is not reported if it holds a YAML anchor
    that is used elsewhere, since its value then does have an effect.
    """
    first: dict[yaml.Node, Place] = {}
    anchors: set[Place] = set()

    def visit(node: yaml.Node, place: Place) -> Iterator[IgnoredKey]:
        if first.setdefault(node, place) is not place:
            anchors.add(first[node])
        elif isinstance(node, yaml.SequenceNode):
            for position, item in enumerate(node.value):
                yield from visit(item, (*place, str(position)))
        elif isinstance(node, yaml.MappingNode):
            names = [str(key.value) for key, _ in node.value]
            for position, name in enumerate(names):
                if name != "<<" and name in names[:position]:
                    yield IgnoredKey((*place, name), "is written twice, and only the last one counts", is_slip=False)
                yield from visit(node.value[position][1], (*place, name))

    yield from visit(document, ())
    yield from _unknown(serve, "", (), anchors)


def _unknown(given: Any, section: str, place: Place, anchors: Collection[Place]) -> Iterator[IgnoredKey]:
    if isinstance(given, list) and section in ("applications", "deployments"):
        for position, item in enumerate(given):
            yield from _unknown(item, section, (*place, str(position)), anchors)
    elif isinstance(given, dict):
        for key, value in given.items():
            here = (*place, str(key))
            if key in SECTIONS[section].split():
                if key in SECTIONS:
                    yield from _unknown(value, key, here, anchors)
            elif not (
                here[-1].startswith(_EXTENSION_PREFIXES) or any(anchor[: len(here)] == here for anchor in anchors)
            ):
                yield _classify(here, section)


def _classify(place: Place, section: str) -> IgnoredKey:
    key, valid, homes = place[-1].lower().replace("-", "_"), SECTIONS[section].split(), _homes()
    if section == "runtime_env" and place[-1].isupper():
        return IgnoredKey(place, "belongs under `env_vars`", is_slip=True)
    if key in homes and key not in valid and key != "name":  # many files use `name` as a title
        return IgnoredKey(place, f"belongs {homes[key]}", is_slip=True)
    if get_close_matches(key, valid, cutoff=_TYPO_SIMILARITY):
        return IgnoredKey(place, unknown_key(key, valid), is_slip=True)
    if key != "name" and (near := get_close_matches(key, [*Config.model_fields, *SECTIONS], cutoff=_TYPO_SIMILARITY)):
        return IgnoredKey(place, f"unknown key; '{near[0]}' belongs {homes[near[0]]}", is_slip=True)
    return IgnoredKey(place, "Serve ignores this key", is_slip=False)


def _homes() -> dict[str, str]:
    """Maps each key of ray-epd, Serve and vLLM to where it belongs. A key with several places gets the likeliest."""
    homes = dict.fromkeys(Config.model_fields, "under `args`")
    for section, keys in SECTIONS.items():
        homes = dict.fromkeys(keys.split(), f"under `{section}`" if section else "at the top of the file") | homes
    for name, field in Config.model_fields.items():
        if isinstance(field.default, BaseModel):
            homes = dict.fromkeys(type(field.default).model_fields, f"in a section of `args`, such as `{name}`") | homes
    for word, meaning in vllm_args.spellings().items():
        for part in ("engine", "api"):
            if word not in homes and vllm_args.problem_with(part, meaning.name, None) is None:
                homes[word] = f"under `args.{part}`"
    return homes
