"""The `args` of a Serve application, as a pydantic model."""

import hashlib
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from math import prod
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    IPvAnyNetwork,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from ray_epd.configs import vllm_args, vllm_spelling
from ray_epd.configs.errors import DeploymentError, unknown_key

Role = Literal["encoder", "prefill", "decode"]
Device = Literal["cpu", "cuda", "npu"]
Backend = Literal["mooncake", "p2p", "vllm"]
Split = Literal["auto", "always", "never"]
ROLES: tuple[Role, ...] = ("encoder", "prefill", "decode")
_MOST_REPLICAS = 1024  # that a live resize may ask for, so that a slip cannot swamp the cluster


def _bytes(size: Any) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(size))
    except ValidationError:
        raise ValueError(f"'{size}' is not a size such as 512MiB") from None


def _normalize(arguments: dict[str, Any]) -> dict[str, Any]:
    """Gives each of vLLM's arguments its one name, checks parallel sizes, and turns `512MiB` into bytes."""
    named = vllm_spelling.normalize(arguments)
    for key, value in named.items():
        if key.endswith("_parallel_size") and not (str(value).isdigit() and int(value)):
            raise ValueError(f"{key} must be a whole number above 0")
        if key.endswith("_bytes") and isinstance(value, str) and value.upper().endswith("B"):
            named[key] = _bytes(value)
    return named


VllmArguments = Annotated[dict[str, Any], AfterValidator(_normalize)]
_ANY_CASE = BeforeValidator(lambda word: word.lower() if isinstance(word, str) else word)
Size = Annotated[int, BeforeValidator(_bytes), Field(gt=0)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, given: Any) -> Any:
        """Drops known keys whose value is null, as YAML reads a section whose lines are all commented out."""
        if not isinstance(given, Mapping):
            return given
        return {key: value for key, value in given.items() if value is not None or key not in cls.model_fields}


class RoleConfig(_Section):
    replicas: int = Field(default=1, ge=0)
    engine: VllmArguments = {}
    accelerator_type: str | None = None
    resources: dict[str, float] = {}


class EncoderConfig(RoleConfig):
    device_fraction: float = Field(default=1, gt=0, le=1)


class PrefillConfig(RoleConfig):
    span_nodes: bool = False


class DecodeConfig(PrefillConfig):
    replicas: int = Field(default=1, ge=1)


class ProxyConfig(_Section):
    replicas: int = Field(default=1, ge=1)


class TransferConfig(_Section):
    backend: Annotated[Literal["auto", Backend], _ANY_CASE] = "auto"
    protocol: Annotated[Literal["auto", "tcp", "rdma", "ascend"], _ANY_CASE] = "auto"
    mode: Annotated[Literal["get", "put", "put_async"], _ANY_CASE] = "get"
    buffer_size: Size = Field(default=256 << 20, ge=16 << 10)
    connector: dict[str, Any] = {}
    pool_size: Size = 2 << 30
    share_prefixes: bool = True


class RoutingConfig(_Section):
    split: Annotated[Split, _ANY_CASE] = "auto"


class LimitsConfig(_Section):
    requests: int = Field(default=1024, ge=1)
    memory: Size = 8 << 30
    body_size: Size = 256 << 20
    upload_timeout_s: float = Field(default=20, gt=0)
    json_depth: int = Field(default=128, ge=1)
    json_values: int = Field(default=131_072, ge=1)
    sequences: int = Field(default=4096, ge=1)
    items: int = Field(default=256, ge=1)
    pixels: int = Field(default=1_000_000_000, ge=1)
    frames: int = Field(default=1024, ge=1)
    media_networks: list[IPvAnyNetwork] = []


class Config(_Section):
    model: str = Field(min_length=1)
    device: Annotated[Literal["auto", Device], _ANY_CASE] = "auto"
    engine: VllmArguments = {}
    api: VllmArguments = {}
    encoder: EncoderConfig = EncoderConfig()
    prefill: PrefillConfig = PrefillConfig()
    decode: DecodeConfig = DecodeConfig()
    proxy: ProxyConfig = ProxyConfig()
    transfer: TransferConfig = TransferConfig()
    routing: RoutingConfig = RoutingConfig()
    limits: LimitsConfig = LimitsConfig()
    placement_timeout_s: float = Field(default=20, gt=0)
    start_timeout_s: float = Field(default=3600, gt=0)

    @field_validator(*ROLES, mode="before")
    @classmethod
    def _inherit_shared_engine(cls, given: Any, info: ValidationInfo) -> Any:
        """Applies the dotted keys in a role's `engine` to the values of the top-level `engine`."""
        with suppress(KeyError, TypeError, AttributeError, ValueError):  # the role's own validation names the mistake
            return {**given, "engine": vllm_spelling.inherit(info.data["engine"], given["engine"])}
        return given

    def role(self, role: Role) -> RoleConfig:
        return {"encoder": self.encoder, "prefill": self.prefill, "decode": self.decode}[role]

    def engine_of(self, role: Role) -> dict[str, Any]:
        """Returns the role's engine arguments: the top-level ones, overridden by its own."""
        return self.engine | self.role(role).engine

    def parallel_size(self, role: Role, kind: str) -> int:
        return int(self.engine_of(role).get(f"{kind}_parallel_size") or 1)

    def ranks(self, role: Role) -> int:
        """Returns the number of ranks in one worker of this role."""
        return prod(self.parallel_size(role, kind) for kind in ("tensor", "pipeline", "prefill_context", "data"))

    def spans_nodes(self, role: Role) -> bool:
        return bool(getattr(self.role(role), "span_nodes", False))

    def api_keys(self) -> list[str]:
        """Returns the keys that clients may use: `api.api_key`, or else this process's VLLM_API_KEY."""
        keys = self.api.get("api_key") or os.environ.get("VLLM_API_KEY") or []
        return [str(key) for key in keys] if isinstance(keys, list) else [str(keys)]

    @property
    def api_key(self) -> str | None:
        return next(iter(self.api_keys()), None)

    @property
    def generation(self) -> str:
        """A hash of the config, by which a proxy avoids the workers of an earlier or later deployment."""
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:16]


class _Replicas(_Section):
    encoder: int = Field(default=0, ge=0, le=_MOST_REPLICAS, strict=True)
    prefill: int = Field(default=0, ge=0, le=_MOST_REPLICAS, strict=True)
    decode: int = Field(default=1, ge=1, le=_MOST_REPLICAS, strict=True)


def parse(args: Mapping[str, Any]) -> Config:
    """Returns the config for an application's `args`. Raises DeploymentError with one line for each mistake."""
    try:
        config = Config.model_validate(args)
        roles = [role for role in ROLES if config.role(role).replicas]
        mistakes = [*_unusable_arguments(config), *_disagreements(config, roles), *_conflicts(config)]
    except ValidationError as error:
        mistakes = [_describe(Config, detail) for detail in error.errors()]
    if mistakes:
        raise DeploymentError("the config has mistakes:\n" + "\n".join(f"  {line}" for line in mistakes))
    return config


def parse_replicas(body: bytes) -> dict[Role, int]:
    """Returns the numbers of the roles that a body of /epd/scale names. Raises DeploymentError for a bad body."""
    try:
        given = _Replicas.model_validate_json(body)
    except ValidationError as error:
        raise DeploymentError("; ".join(_describe(_Replicas, detail, "body") for detail in error.errors())) from None
    return {role: getattr(given, role) for role in ROLES if role in given.model_fields_set}


def check_roles(config: Config, roles: Collection[Role]) -> None:
    """Raises DeploymentError unless workers of these roles could work together."""
    if mistake := next(_disagreements(config, roles), None):
        raise DeploymentError(mistake)


def _describe(section: Any, detail: ErrorDetails, whole: str = "args") -> str:
    """Words one of pydantic's errors about the model `section`. `whole` names the input, for an error of no key."""
    path = [str(part) for part in detail["loc"]]
    message = detail["msg"].removeprefix("Value error, ")
    if detail["type"] == "extra_forbidden":
        for name in path[:-1]:
            section = section.model_fields[name].annotation
        message = unknown_key(path[-1], section.model_fields)
    elif path == ["model"]:
        message = "required: a hub name or a folder"
    return f"{'.'.join(path) or whole}: {message}"


def _unusable_arguments(config: Config) -> Iterator[str]:
    places = {"engine": config.engine, "api": config.api} | {f"{r}.engine": config.role(r).engine for r in ROLES}
    for place, arguments in places.items():
        for key, value in arguments.items():
            if problem := vllm_args.problem_with("api" if place == "api" else "engine", key, value):
                yield f"{place}.{key}: {problem}"


def _disagreements(config: Config, present: Collection[Role]) -> Iterator[str]:
    """Yields a mistake for each engine argument that the `present` roles must share and do not."""
    rules: list[tuple[Collection[str], Collection[Role]]] = [
        (vllm_args.SAME_FOR_ALL_ROLES, ROLES),
        (vllm_args.SAME_FOR_PREFILL_AND_DECODE, ("prefill", "decode")),
    ]
    for keys, roles in rules:
        for key in keys:
            values = {r: config.engine_of(r).get(key, "the default") for r in roles if r in present}
            if any(str(value) != str(values["decode"]) for value in values.values()):
                seen = ", ".join(f"{role} has {value}" for role, value in values.items())
                yield f"{key}: the roles disagree ({seen}); set it once, under `engine`"


def _conflicts(config: Config) -> Iterator[str]:
    """Yields a mistake for each of our own settings that another one rules out."""
    transfer = config.transfer
    applies_to = {
        "protocol": ("auto", "mooncake"),
        "mode": ("auto", "p2p"),
        "buffer_size": ("auto", "p2p"),
        "connector": ("vllm",),
    }
    for key, backends in applies_to.items():
        if key in transfer.model_fields_set and transfer.backend not in backends:
            yield f"transfer.{key}: only applies to `transfer.backend: {backends[-1]}`"
    if transfer.backend == "vllm" and "kv_connector" not in transfer.connector:
        yield "transfer.connector.kv_connector: required, such as NixlConnector"
    if config.encoder.device_fraction < 1 < config.ranks("encoder"):
        yield "encoder.device_fraction: only for encoders of one rank"
    for role in filter(config.spans_nodes, ROLES):
        if config.parallel_size(role, "data") > 1:
            yield f"{role}.span_nodes: not supported with data_parallel_size; use `replicas` across nodes"
        if role == "decode" and transfer.mode != "get":
            yield f"{role}.span_nodes: not supported with `transfer.mode: {transfer.mode}`; use `get`"
