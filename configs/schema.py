"""The `args` of a Serve application, as a pydantic model."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from math import prod
from typing import Annotated, Any, Literal, Self, get_args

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
from ray_epd.configs.packing import whole_devices

Role = Literal["encoder", "prefill", "decode"]
Device = Literal["cpu", "cuda", "npu"]
Backend = Literal["mooncake", "p2p", "vllm"]
Split = Literal["auto", "always", "never"]
ROLES: tuple[Role, ...] = ("encoder", "prefill", "decode")
_REQUESTS_OF_ALL_PROXIES = 4000  # just under the connections that HAProxy takes
_MOST_REPLICAS = 1024  # that a live resize may ask for, so that a slip cannot swamp the cluster


def _bytes(size: Any) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(size))
    except ValidationError:
        raise ValueError(f"'{size}' is not a size such as 512MiB") from None


def _seconds(duration: Any) -> float:
    match = re.fullmatch(r"\s*(\d*\.?\d+(?:e-?\d+)?)\s*(ms|s|min|)\s*", str(duration), re.IGNORECASE)
    if not match:
        raise ValueError(f"'{duration}' is not a time such as 2s or 100ms")
    return float(match[1]) / {"ms": 1000, "min": 1 / 60}.get(match[2].lower(), 1)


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
Duration = Annotated[float, BeforeValidator(_seconds), Field(gt=0, allow_inf_nan=False)]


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
    device_fraction: float = Field(default=1, gt=0, le=1)


class PrefillConfig(RoleConfig):
    span_nodes: bool = False


class DecodeConfig(PrefillConfig):
    replicas: int = Field(default=1, ge=1)


class ProxyConfig(_Section):
    replicas: int = Field(default=1, ge=1)
    max_replicas: int | None = Field(default=None, ge=1)

    @model_validator(mode="after")
    def _bounds_agree(self) -> Self:
        if self.max_replicas is not None and self.max_replicas < self.replicas:
            raise ValueError(f"`max_replicas` must be at least `replicas`, which is {self.replicas}")
        return self

    @property
    def scales(self) -> bool:
        return (self.max_replicas or 0) > self.replicas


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


class TargetsConfig(_Section):
    """In seconds. One that is left out follows from the fleet's measured speeds."""

    first_token: Duration | None = None
    token_gap: Duration | None = None


class _Bounds(_Section):
    encoder: int | None = Field(default=None, ge=0)
    prefill: int | None = Field(default=None, ge=0)
    decode: int | None = Field(default=None, ge=1)


class AutoscaleConfig(_Section):
    max_devices: int = Field(ge=1)
    min_replicas: _Bounds = _Bounds()
    max_replicas: _Bounds = _Bounds()
    advise_only: bool = False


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
    encoder: RoleConfig = RoleConfig()
    prefill: PrefillConfig = PrefillConfig()
    decode: DecodeConfig = DecodeConfig()
    proxy: ProxyConfig = ProxyConfig()
    transfer: TransferConfig = TransferConfig()
    routing: RoutingConfig = RoutingConfig()
    targets: TargetsConfig = TargetsConfig()
    autoscale: AutoscaleConfig | None = None
    limits: LimitsConfig = Field(default=LimitsConfig(), validate_default=True)
    allow_mixed_weights: bool = False
    placement_timeout_s: float = Field(default=20, gt=0)
    start_timeout_s: float = Field(default=3600, gt=0)

    @field_validator(*ROLES, mode="before")
    @classmethod
    def _inherit_shared_engine(cls, given: Any, info: ValidationInfo) -> Any:
        """Applies the dotted keys in a role's `engine` to the values of the top-level `engine`."""
        with suppress(KeyError, TypeError, AttributeError, ValueError):  # the role's own validation names the mistake
            return {**given, "engine": vllm_spelling.inherit(info.data["engine"], given["engine"])}
        return given

    @field_validator("limits")
    @classmethod
    def _admit_what_a_few_devices_hold(cls, limits: LimitsConfig, info: ValidationInfo) -> LimitsConfig:
        """One GPU runs up to 1,024 requests at once, so few proxies admit more than the default each."""
        if "requests" in limits.model_fields_set or not (proxy := info.data.get("proxy")):
            return limits
        share = _REQUESTS_OF_ALL_PROXIES // (proxy.max_replicas or proxy.replicas)
        return limits.model_copy(update={"requests": max(limits.requests, share)})

    def role(self, role: Role) -> RoleConfig:
        return {"encoder": self.encoder, "prefill": self.prefill, "decode": self.decode}[role]

    def engine_of(self, role: Role) -> dict[str, Any]:
        """Returns the role's engine arguments: the top-level ones, overridden by its own."""
        return self.engine | self.role(role).engine

    def parallel_size(self, role: Role, kind: str) -> int:
        return int(self.engine_of(role).get(f"{kind}_parallel_size") or 1)

    @property
    def may_hand_off_within_a_device(self) -> bool:
        """Whether a prefill and a decode worker may be placed on the same one. p2p cannot pair those."""
        return self.prefill.replicas > 0 and self.prefill.device_fraction + self.decode.device_fraction <= 1

    def ranks(self, role: Role) -> int:
        """Returns the number of ranks in one worker of this role."""
        return prod(self.parallel_size(role, kind) for kind in ("tensor", "pipeline", "prefill_context", "data"))

    def devices(self, replicas: Mapping[Role, int]) -> float:
        """How many these workers take. On a CPU, each rank counts as one."""
        return round(sum(n * self.ranks(role) * self.role(role).device_fraction for role, n in replicas.items()), 6)

    def occupied(self, replicas: Mapping[Role, int]) -> int:
        """The same in whole devices."""
        return whole_devices(size for role, count in replicas.items() for size in [self.devices({role: 1})] * count)

    def replica_bounds(self, role: Role) -> tuple[int, int]:
        """The fewest and the most workers that `autoscale` allows. A role with `replicas: 0` stays off unless named."""
        assert self.autoscale is not None
        least, most = getattr(self.autoscale.min_replicas, role), getattr(self.autoscale.max_replicas, role)
        is_on = bool(self.role(role).replicas or least) and most != 0
        if least is None:
            least = int(is_on and (role == "decode" or (role == "prefill" and self.routing.split == "always")))
        return least, _MOST_REPLICAS * is_on if most is None else most

    @property
    def device_budget(self) -> int | None:
        """The devices that workers must stay within at every moment."""
        return self.autoscale.max_devices if self.autoscale and not self.autoscale.advise_only else None

    def beyond_autoscale(self, replicas: Mapping[Role, int]) -> Iterator[str]:
        """Yields each limit of `autoscale` that these numbers of all three roles would break."""
        if self.device_budget is None:
            return
        for role, count in replicas.items():
            least, most = self.replica_bounds(role)
            if not least <= count <= most:
                key, bound = ("min", least) if count < least else ("max", most)
                yield f"autoscale.{key}_replicas.{role}: it is {bound}, and {role} would have {count} workers"
        if (devices := self.occupied(replicas)) > self.device_budget:
            yield f"autoscale.max_devices: it is {self.device_budget}, and the workers would take {devices:g}"

    def spans_nodes(self, role: Role) -> bool:
        return bool(getattr(self.role(role), "span_nodes", False))

    def api_keys(self) -> list[str]:
        """Returns the keys that clients may use: `api.api_key`, or else this process's VLLM_API_KEY."""
        keys = self.api.get("api_key") or os.environ.get("VLLM_API_KEY") or []
        return [str(key) for key in keys] if isinstance(keys, list) else [str(keys)]

    @property
    def api_key(self) -> str | None:
        return next(iter(self.api_keys()), None)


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
        mistakes += _autoscale_mistakes(config)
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
            kind = section.model_fields[name].annotation
            section = next(iter(get_args(kind)), kind)  # a section that may be absent is a union with None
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
    rules: list[tuple[Collection[str], Collection[Role], str]] = [
        (vllm_args.SAME_FOR_ALL_ROLES, ROLES, ""),
        (vllm_args.SAME_FOR_PREFILL_AND_DECODE, ("prefill", "decode"), ""),
    ]
    if not config.allow_mixed_weights:
        choice = ", or accept answers that neither model would give alone, with `allow_mixed_weights: true`"
        rules += [(vllm_args.OF_THE_WEIGHTS, ROLES, choice), (vllm_args.OF_THE_LANGUAGE_MODEL, ROLES[1:], choice)]
        if len({config.engine_of(role).get("load_format") == "dummy" for role in present}) > 1:
            rules.append((["load_format"], ROLES, choice))
    for keys, roles, alternative in rules:
        for key in keys:
            values = {r: config.engine_of(r).get(key, "the default") for r in roles if r in present}
            if any(str(value) != str(values["decode"]) for value in values.values()):
                seen = ", ".join(f"{role} has {value}" for role, value in values.items())
                yield f"{key}: the roles disagree ({seen}); set it once, under `engine`{alternative}"


def _autoscale_mistakes(config: Config) -> Iterator[str]:
    """`replicas` are the numbers that the fleet starts with, so they must lie within the limits too."""
    if config.autoscale is None:
        return
    bounds = {role: config.replica_bounds(role) for role in ROLES}
    if crossed := [role for role, (least, most) in bounds.items() if least > most]:
        yield from (f"autoscale.min_replicas.{role}: must not be above `max_replicas.{role}`" for role in crossed)
    elif bounds["prefill"][1] and not config.prefill.replicas:
        yield "autoscale: prefill can only be scaled if it starts with `prefill.replicas` above 0"
    else:
        numbers = {role: config.role(role).replicas for role in ROLES}
        yield from (f"{mistake} at the start; change `replicas`" for mistake in config.beyond_autoscale(numbers))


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
    if config.api.get("mm_tensor_refs_config") and len(config.api_keys()) > 1:
        yield "api.mm_tensor_refs_config: not with several API keys, since each could name the others' stored media"
    if transfer.backend == "vllm" and "kv_connector" not in transfer.connector:
        yield "transfer.connector.kv_connector: required, such as NixlConnector"
    for role in ROLES:
        if config.role(role).device_fraction < 1 and (config.ranks(role) > 1 or config.spans_nodes(role)):
            yield f"{role}.device_fraction: only for workers of one rank"
    for role in filter(config.spans_nodes, ROLES):
        if config.parallel_size(role, "data") > 1:
            yield f"{role}.span_nodes: not supported with data_parallel_size; use `replicas` across nodes"
        if role == "decode" and transfer.mode != "get":
            yield f"{role}.span_nodes: not supported with `transfer.mode: {transfer.mode}`; use `get`"
