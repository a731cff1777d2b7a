"""The `args` of a Serve application, as a pydantic model. `parse` also checks that its keys agree with each other."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from math import prod
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    IPvAnyNetwork,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from ray_epd.configs import engine_checks, vllm_spelling
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.fields import ANY_CASE, Duration, Section, Size, VllmArguments, describe_error
from ray_epd.configs.packing import whole_devices
from ray_epd.configs.platform.tenants import TenantConfigs, shared_keys
from ray_epd.configs.vllm_args import Installed, installed_vllm

Role = Literal["encoder", "prefill", "decode"]
Device = Literal["cpu", "cuda", "npu"]
Backend = Literal["mooncake", "p2p", "vllm"]
Split = Literal["auto", "always", "never"]
ROLES: tuple[Role, ...] = ("encoder", "prefill", "decode")
_REQUESTS_OF_ALL_PROXIES = 4000  # the proxies' total admission limit, just under HAProxy's connection limit
MOST_REPLICAS = 1024  # the most that a live resize may ask for, so that a typo cannot swamp the cluster


class RoleConfig(Section):
    replicas: int = Field(default=1, ge=0)
    engine: VllmArguments = {}
    accelerator_type: str | None = None
    resources: dict[str, float] = {}
    device_fraction: float = Field(default=1, gt=0, le=1)


class PrefillConfig(RoleConfig):
    span_nodes: bool = False


class DecodeConfig(PrefillConfig):
    replicas: int = Field(default=1, ge=1)


class ProxyConfig(Section):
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


class TransferConfig(Section):
    backend: Annotated[Literal["auto", Backend], ANY_CASE] = "auto"
    protocol: Annotated[Literal["auto", "tcp", "rdma", "ascend"], ANY_CASE] = "auto"
    mode: Annotated[Literal["get", "put", "put_async"], ANY_CASE] = "get"
    buffer_size: Size = Field(default=256 << 20, ge=16 << 10)
    connector: dict[str, Any] = {}
    pool_size: Size = 2 << 30
    share_prefixes: bool = True


class DiskCacheConfig(Section):
    path: str
    size: Size

    @field_validator("path")
    @classmethod
    def _is_absolute(cls, path: str) -> str:
        if not path.startswith(("/", "~/")) or "\0" in path:
            raise ValueError(f"'{path}' must be an absolute path, since each node has its own working folder")
        return path

    @field_validator("size")
    @classmethod
    def _is_usable(cls, size: int) -> int:
        if size > 1 << 60:
            raise ValueError(f"{size} bytes are more than any disk has")
        if size < 1 << 20:
            raise ValueError(f"{size} bytes are too few; give a size with its unit, such as 2TiB")
        return size


class RoutingConfig(Section):
    split: Annotated[Split, ANY_CASE] = "auto"


class TargetsConfig(Section):
    """The SLO's targets for TTFT and ITL, in seconds. An omitted one is derived from the fleet's measured speeds."""

    first_token: Duration | None = None
    token_gap: Duration | None = None


class _Bounds(Section):
    encoder: int | None = Field(default=None, ge=0)
    prefill: int | None = Field(default=None, ge=0)
    decode: int | None = Field(default=None, ge=1)


class AutoscaleConfig(Section):
    max_devices: int = Field(ge=1)
    min_replicas: _Bounds = _Bounds()
    max_replicas: _Bounds = _Bounds()
    advise_only: bool = False


class LimitsConfig(Section):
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


def _local_vllm_version() -> str:
    with suppress(DeploymentError):  # without vLLM a config can still be simulated
        return installed_vllm().public_version
    return ""


@cache
def _local_release() -> str:
    with suppress(metadata.PackageNotFoundError):  # the source may have come as a `py_modules` folder
        return metadata.version("ray-epd")
    return ""


class Config(Section):
    model: str = Field(min_length=1)
    device: Annotated[Literal["auto", Device], ANY_CASE] = "auto"
    engine: VllmArguments = {}
    api: VllmArguments = {}
    encoder: RoleConfig = RoleConfig()
    prefill: PrefillConfig = PrefillConfig()
    decode: DecodeConfig = DecodeConfig()
    proxy: ProxyConfig = ProxyConfig()
    transfer: TransferConfig = TransferConfig()
    disk_cache: DiskCacheConfig | None = None
    routing: RoutingConfig = RoutingConfig()
    targets: TargetsConfig = TargetsConfig()
    autoscale: AutoscaleConfig | None = None
    limits: LimitsConfig = Field(default=LimitsConfig(), validate_default=True)
    tenants: TenantConfigs = {}
    allow_mixed_weights: bool = False
    allow_untested_vllm: bool = False
    placement_timeout_s: float = Field(default=20, gt=0)
    start_timeout_s: float = Field(default=3600, gt=0)
    canary_timeout_s: float = Field(default=120, ge=0)
    _vllm_version: str = PrivateAttr(default_factory=_local_vllm_version)  # no key, but it is pickled with the keys
    _release: str = PrivateAttr(default_factory=_local_release)

    @field_validator(*ROLES, mode="before")
    @classmethod
    def _inherit_shared_engine(cls, given: Any, info: ValidationInfo) -> Any:
        """Applies the dotted keys in a role's `engine` to the values of the top-level `engine`."""
        with suppress(KeyError, TypeError, AttributeError, ValueError):  # the role's own validation names the mistake
            return {**given, "engine": vllm_spelling.inherit(info.data["engine"], given["engine"])}
        return given

    @field_validator("limits")
    @classmethod
    def _default_request_limit(cls, limits: LimitsConfig, info: ValidationInfo) -> LimitsConfig:
        """Increases the default of `limits.requests` when there are few proxies.

        The limit is per proxy, and a single GPU can run 1,024 requests. So with few proxies, the usual default would
        refuse requests that the workers have room for.
        """
        if "requests" in limits.model_fields_set or not (proxy := info.data.get("proxy")):
            return limits
        share = _REQUESTS_OF_ALL_PROXIES // (proxy.max_replicas or proxy.replicas)
        return limits.model_copy(update={"requests": max(limits.requests, share)})

    @property
    def vllm_version(self) -> str:
        """The vLLM of the process that parsed the config. Every proxy and worker of this config must have it too.

        They send each other vLLM's records, which are encoded by position and differ from version to version.
        """
        return self._vllm_version

    @property
    def release(self) -> str:
        """The ray-epd of the process that parsed the config. A proxy uses only workers of its own release."""
        return self._release

    def with_software_of(self, other: "Config") -> Self:
        """Returns a copy for the vLLM and the ray-epd of another config, which may not be those in this process.

        Raises DeploymentError if that vLLM is untested and this config does not allow it, since no worker could start.
        """
        vllm = Installed(Path(), other.vllm_version)
        if vllm.version and not (vllm.is_tested or self.allow_untested_vllm):
            raise DeploymentError(vllm.refusal)
        return self._for_software(other.vllm_version, other.release)

    def saved(self) -> dict[str, Any]:
        """The config as plain data. It has every key, so that a later release's defaults do not change it."""
        return {"args": self.model_dump(), "vllm": self.vllm_version, "release": self.release}

    @classmethod
    def restored(cls, saved: Mapping[str, Any]) -> Self:
        return cls.model_validate(saved["args"])._for_software(saved["vllm"], saved["release"])

    def _for_software(self, vllm_version: str, release: str) -> Self:
        copy = self.model_copy()
        copy._vllm_version, copy._release = vllm_version, release
        return copy

    def require_same_vllm(self) -> None:
        """Raises DeploymentError unless this process has the config's vLLM."""
        if (here := installed_vllm().public_version) != self.vllm_version:
            raise DeploymentError(
                f"this node has vLLM {here}, and the application was built with vLLM {self.vllm_version}: "
                "install one version on every node, and then deploy the application again"
            )

    def role(self, role: Role) -> RoleConfig:
        return {"encoder": self.encoder, "prefill": self.prefill, "decode": self.decode}[role]

    def engine_of(self, role: Role) -> dict[str, Any]:
        """Returns the role's engine arguments: the top-level ones, overridden by its own."""
        return self.engine | self.role(role).engine

    def parallel_size(self, role: Role, kind: str) -> int:
        return int(self.engine_of(role).get(f"{kind}_parallel_size") or 1)

    @property
    def may_hand_off_within_a_device(self) -> bool:
        """Whether a prefill and a decode worker may share a device. The p2p backend cannot connect such a pair."""
        return self.prefill.replicas > 0 and self.prefill.device_fraction + self.decode.device_fraction <= 1

    def ranks(self, role: Role) -> int:
        """Returns the number of ranks in one replica of this role, which has a worker for each data-parallel rank."""
        return self.parallel_size(role, "data") * self.engine_ranks(role)

    def engine_ranks(self, role: Role) -> int:
        """Returns the number of ranks in one worker's engine."""
        return prod(self.parallel_size(role, kind) for kind in ("tensor", "pipeline", "prefill_context"))

    def devices(self, replicas: Mapping[Role, int]) -> float:
        """Returns how many devices these replicas ask for, including fractions. On a CPU, each rank counts as one."""
        return round(sum(n * self.ranks(role) * self.role(role).device_fraction for role, n in replicas.items()), 6)

    def occupied(self, replicas: Mapping[Role, int]) -> int:
        """Returns how many whole devices these workers occupy once their fractions are packed."""
        return whole_devices(size for role, count in replicas.items() for size in [self.devices({role: 1})] * count)

    def replica_bounds(self, role: Role) -> tuple[int, int]:
        """Returns the fewest and the most workers of a role that `autoscale` allows.

        A role with `replicas: 0` stays off, unless `min_replicas` or `max_replicas` gives it a bound above 0.
        """
        assert self.autoscale is not None
        least, most = getattr(self.autoscale.min_replicas, role), getattr(self.autoscale.max_replicas, role)
        is_on = bool(self.role(role).replicas or least) and most != 0
        if least is None:
            least = int(is_on and (role == "decode" or (role == "prefill" and self.routing.split == "always")))
        return least, MOST_REPLICAS * is_on if most is None else most

    @property
    def device_budget(self) -> int | None:
        """The most devices that the workers may occupy at any moment, or None if there is no limit."""
        return self.autoscale.max_devices if self.autoscale and not self.autoscale.advise_only else None

    def beyond_autoscale(self, replicas: Mapping[Role, int]) -> Iterator[str]:
        """Yields each limit of `autoscale` that these worker counts would break. `replicas` must list all roles."""
        if self.device_budget is None:
            return
        for role, count in replicas.items():
            least, most = self.replica_bounds(role)
            if not least <= count <= most:
                key, bound = ("min", least) if count < least else ("max", most)
                yield f"autoscale.{key}_replicas.{role}: it is {bound}, and {role} would have {count} workers"
        if (devices := self.occupied(replicas)) > self.device_budget:
            yield f"autoscale.max_devices: it is {self.device_budget}, and the workers would take {devices:g}"

    def replica_spans_nodes(self, role: Role) -> bool:
        return bool(getattr(self.role(role), "span_nodes", False))

    def spans_nodes(self, role: Role) -> bool:
        """Whether one worker may have devices on several nodes. A data-parallel rank never has."""
        return self.replica_spans_nodes(role) and self.parallel_size(role, "data") == 1

    def api_keys(self) -> list[str]:
        """Returns the keys that belong to no tenant: `api.api_key`, or else this process's VLLM_API_KEY."""
        keys = self.api.get("api_key") or os.environ.get("VLLM_API_KEY") or []
        return [str(key) for key in keys] if isinstance(keys, list) else [str(keys)]

    def all_keys(self) -> list[str]:
        """Returns `api_keys`, and then those of the tenants that this process can read."""
        return [*self.api_keys(), *(key for tenant in self.tenants.values() for key in tenant.texts())]

    @property
    def needs_a_key(self) -> bool:
        return bool(self.tenants or self.api_keys())

    @property
    def api_key(self) -> str | None:
        return next(iter(self.all_keys()), None)


def parse(args: Mapping[str, Any]) -> Config:
    """Returns the config for an application's `args`. Raises DeploymentError with one line for each mistake."""
    try:
        config = Config.model_validate(args)
        roles = [role for role in ROLES if config.role(role).replicas]
        mistakes = [*_unusable_arguments(config), *_disagreements(config, roles), *_conflicts(config)]
        mistakes += _autoscale_mistakes(config)
    except ValidationError as error:
        mistakes = [describe_error(Config, detail) for detail in error.errors()]
    if mistakes:
        raise DeploymentError("the config has mistakes:\n" + "\n".join(f"  {line}" for line in mistakes))
    return config


def check_roles(config: Config, roles: Collection[Role]) -> None:
    """Raises DeploymentError unless workers of these roles could work together."""
    if mistake := next(_disagreements(config, roles), None):
        raise DeploymentError(mistake)


def _unusable_arguments(config: Config) -> Iterator[str]:
    places = {"engine": config.engine, "api": config.api} | {f"{r}.engine": config.role(r).engine for r in ROLES}
    unusable = list(engine_checks.unusable_arguments(places))
    if unusable and config.vllm_version and not (config.allow_untested_vllm or installed_vllm().is_tested):
        yield installed_vllm().refusal  # first, since an argument may be unknown only to this version
    yield from unusable


def _disagreements(config: Config, present: Collection[Role]) -> Iterator[str]:
    engines: dict[str, dict[str, Any]] = {role: config.engine_of(role) for role in ROLES if role in present}
    return engine_checks.disagreements(engines, allow_mixed_weights=config.allow_mixed_weights)


def _autoscale_mistakes(config: Config) -> Iterator[str]:
    """Yields the mistakes in `autoscale`. The fleet starts with `replicas`, so those must lie within its limits too."""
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
    if config.api.get("mm_tensor_refs_config") and len(config.api_keys()) + len(config.tenants) > 1:
        yield "api.mm_tensor_refs_config: not with several API keys, since each could name the others' stored media"
    yield from shared_keys(config.tenants, config.api_keys())
    if transfer.backend == "vllm" and "kv_connector" not in transfer.connector:
        yield "transfer.connector.kv_connector: required, such as NixlConnector"
    for role in ROLES:
        if config.role(role).device_fraction < 1 and (config.ranks(role) > 1 or config.spans_nodes(role)):
            yield f"{role}.device_fraction: only for workers of one rank"
    if config.spans_nodes("decode") and transfer.mode != "get":
        yield f"decode.span_nodes: not supported with `transfer.mode: {transfer.mode}`; use `get`"
