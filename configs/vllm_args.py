"""Which of vLLM's arguments exist, what they are called, and which of them a deployment may set."""

import ast
import re
import threading
from collections.abc import Iterator
from fnmatch import fnmatch
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from ray_epd.configs.errors import DeploymentError, unknown_key

Section = Literal["engine", "api"]
Release = tuple[int, int]  # the major and minor number of a version of vLLM

SUPPORTED: tuple[Release, ...] = ((0, 32), (0, 35), (0, 36))
_PARSER_LOCK = threading.Lock()
# Where vLLM declares each section's arguments: a glob within its package, and the dataclasses there.
_SOURCES: dict[Section, tuple[str, tuple[str, ...]]] = {
    "engine": ("engine/arg_utils.py", ("EngineArgs", "AsyncEngineArgs")),
    "api": ("entrypoints/*/cli_args.py", ("BaseFrontendArgs", "FrontendArgs")),
}
# Arguments that a deployment may not set, as globs with spaces between them, and the reason that the user is given.
_REFUSED = {
    "model": "set `model` at the top of `args`",
    "device": "set `device` at the top of `args`",
    "config": "put that file's keys under `engine` and `api`",
    "api_server_count": "set `proxy.replicas`",
    "kv_transfer_config ec_transfer_config kv_offloading_*": "ray-epd sets the connectors; see `transfer`",
    "mm_encoder_only": "ray-epd sets it on encoders",
    "mm_tensor_ipc mm_processor_cache_type": "the proxy and the engines may be on different nodes",
    "disable_cascade_attn": "cascade attention mistakes pages that are held for a transfer for a shared prefix",
    "model_share_config": (
        "all workers of a node would listen on one port, and a peer's weights may not be those that a worker's "
        "fingerprint describes"
    ),
    "calculate_kv_scales": "each worker would find scales of its own; use a checkpoint that has them",
    "enable_elastic_ep enable_fault_tolerance enable_sleep_mode weight_transfer_config profiler_config": (
        "its control routes address one engine, not a fleet"
    ),
    "data_parallel_*_lb data_parallel_*rank data_parallel_address data_parallel_*port data_parallel_backend "
    "data_parallel_size_local dp_supervisor_* nnodes node_rank master_addr master_port device_ids "
    "distributed_executor_backend headless*": "Ray places the workers and their ranks",
    "host port uds grpc* root_path ssl_* enable_ssl_refresh h11_* *uvicorn* disable_access_log_for_endpoints": (
        "Ray Serve owns the HTTP server; use `http_options` and `logging_config` in the Serve config"
    ),
}

# All roles must agree on these, since the proxy renders a request only once, and each role continues another's work.
SAME_FOR_ALL_ROLES = (
    "dtype",
    "revision",
    "hf_overrides",
    "max_model_len",
    "tokenizer",
    "tokenizer_mode",
    "served_model_name",
    "generation_config",
    "override_generation_config",
    "limit_mm_per_prompt",
    "mm_processor_kwargs",
    "media_io_kwargs",
    "video_pruning_rate",
    "enable_lora",
    "enable_tower_connector_lora",
    "enable_prompt_embeds",
    "enable_mm_embeds",
    "max_logprobs",
    "logprobs_mode",
)
SAME_FOR_PREFILL_AND_DECODE = ("block_size", "kv_cache_dtype")
# If the roles differ in these, an answer comes from two different models. That needs `allow_mixed_weights`.
OF_THE_WEIGHTS = (
    *("quantization", "quantization_config", "model_impl", "model_weights", "model_class_overrides"),
    *("hf_config_path", "code_revision"),
)
# The same, but only for prefill and decode, since encoders do not run the language model.
OF_THE_LANGUAGE_MODEL = ("disable_sliding_window", "lora_dtype", "lora_target_modules")
# Mappings that vLLM passes on without checking their types, so we turn text such as "false" or "8" into values.
UNTYPED = (
    "mm_processor_kwargs",
    "media_io_kwargs",
    "limit_mm_per_prompt",
    "override_generation_config",
    "default_chat_template_kwargs",
)


class Meaning(NamedTuple):
    """The field that a flag sets. A *switch* is a boolean field, and a *negated* flag such as `--no-x` turns it off."""

    name: str
    switch: bool = False
    negated: bool = False


def problem_with(section: Section, key: str, value: Any) -> str | None:
    """Returns why the normalized `key` is not allowed in `section` with this value, or None if it is allowed."""
    if key == "disable_cascade_attn" and key in _fields(section) and str(value).lower() == "true":  # vLLM's default
        return None
    if key.startswith("enable_") and key in _fields(section) and str(value).lower() == "false":  # off does no harm
        return None
    for patterns, reason in _REFUSED.items():
        if any(fnmatch(key, pattern) for pattern in patterns.split()):
            return f"not supported: {reason}"
    if key in _fields(section) or find_spec("vllm") is None:  # without vLLM a config can be simulated, but not served
        return None
    other: Section = "api" if section == "engine" else "engine"
    if key in _fields(other):
        return f"belongs under `{other}`"
    return unknown_key(key, (word for word, meaning in spellings().items() if meaning.name in _fields(section)))


@cache
def spellings() -> dict[str, Meaning]:
    """Maps every flag of `vllm serve`, without its leading dashes and with underscores, to what it sets."""
    fields = _fields("engine") | _fields("api")
    known = {name: Meaning(name, switch) for name, switch in fields.items()}
    for name, *aliases in _added_flags():
        known |= dict.fromkeys([name, *aliases], known.get(name, Meaning(name)))
    switches = [name for name, switch in fields.items() if switch]
    for name in switches:
        verb, _, rest = name.partition("_")
        opposites = [f"no_{name}"]
        if opposite := {"enable": "disable", "disable": "enable"}.get(verb):
            opposites.append(f"{opposite}_{rest}")
        known = dict.fromkeys(opposites, Meaning(name, switch=True, negated=True)) | known  # a real flag wins
    return known


class Installed(NamedTuple):
    folder: Path
    version: str

    @classmethod
    def at(cls, folder: Path) -> Self:
        """Reads the version that vLLM's build wrote into this package folder. A bare checkout has none."""
        stamp = "".join(path.read_text() for path in folder.glob("_version.py"))
        found = re.search(r"""version\w* = ['"](\d[^'"]*)""", stamp)
        return cls(folder, found[1] if found else "of unknown version")

    @property
    def release(self) -> Release:
        """The release whose interfaces this version is expected to have.

        A build from source is named after the last tag before it. So `0.35.1.dev40` is on its way to 0.36, and a build
        that found no tag, such as `0.1.dev9000`, is taken for the newest release that we know.
        """
        found = re.match(r"(\d+)\.(\d+)\.(\d+)", self.version)
        if found is None or found.groups()[:2] in (("0", "0"), ("0", "1")):
            return SUPPORTED[-1]
        major, minor, patch = map(int, found.groups())
        return major, minor + (patch > 0 and self._is_between_releases)

    @property
    def public_version(self) -> str:
        """The version without a label such as `+cpu`, by which the builds of one source for several devices differ."""
        return self.version.partition("+")[0]

    @property
    def is_tested(self) -> bool:
        """Whether it is a supported release or one of its patch releases. A release candidate is neither."""
        is_numbered = self.version.startswith(tuple(f"{major}.{minor}." for major, minor in SUPPORTED))
        return is_numbered and not self._is_between_releases and "rc" not in self.public_version

    @property
    def refusal(self) -> str:
        """What the user is told if this version is untested and the config does not allow that."""
        *older, newest = (f"{major}.{minor}" for major, minor in SUPPORTED)
        remedy = f"install {', '.join(older)} or {newest}, or set `allow_untested_vllm: true` to try it"
        return f"vLLM {self.version} is not supported: {remedy}"

    @property
    def _is_between_releases(self) -> bool:
        """`dev0` is no commit past a tag: it marks a release that was built with local changes."""
        return re.search(r"dev[1-9]", self.version) is not None


@cache
def installed_vllm() -> Installed:
    """Finds vLLM without importing it. Raises DeploymentError if it is missing."""
    spec = find_spec("vllm")
    if spec is None or spec.origin is None:
        raise DeploymentError("vLLM is not installed: install ray-epd with its `cpu`, `cuda` or `npu` extra")
    return Installed.at(Path(spec.origin).parent)


@cache
def _fields(section: Section) -> dict[str, bool]:
    """Maps each field of a section to whether it is a switch.

    The fields are read from vLLM's source, since importing vLLM is slow and may need a GPU.
    """
    return {
        field.target.id: ast.unparse(field.annotation) in ("bool", "bool | None")
        for node in _statements(section)
        if isinstance(node, ast.ClassDef) and node.name in _SOURCES[section][1]
        for field in node.body
        if isinstance(field, ast.AnnAssign) and isinstance(field.target, ast.Name) and field.target.id[0] != "_"
    }


def _added_flags() -> Iterator[list[str]]:
    """Yields the names in each call in vLLM's source such as `add_argument("--tensor-parallel-size", "-tp")`."""
    for statement in (*_statements("engine"), *_statements("api")):
        for node in ast.walk(statement):
            if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "add_argument":
                flags = [str(word.value) for word in node.args if isinstance(word, ast.Constant)]
                if flags and flags[0].startswith("--"):
                    yield [flag.lstrip("-").replace("-", "_") for flag in flags]


def _statements(section: Section) -> Iterator[ast.stmt]:
    for path in installed_vllm().folder.glob(_SOURCES[section][0]) if find_spec("vllm") else ():
        yield from parse_file(path).body


def parse_file(path: Path) -> ast.Module:
    """Safe on any thread. CPython 3.11 shares a parser's depth between threads, and then raises a SystemError."""
    with _PARSER_LOCK:
        return ast.parse(path.read_bytes())
