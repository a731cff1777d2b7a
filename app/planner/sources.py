"""The two sources of workers' speeds, an estimate and a profile. Each turns a config into a `SimulationConfig`."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import NamedTuple

import msgspec

from ray_epd.actors.control import scaling
from ray_epd.app.planner import accelerators, accuracy, settings
from ray_epd.app.planner.checkpoint import architecture, model_config, precision
from ray_epd.app.planner.load import OfferedLoad
from ray_epd.app.planner.roofline import Roofline
from ray_epd.app.planner.simulator.simulation_config import (
    Disk,
    Elasticity,
    Machine,
    Proxies,
    SimulationConfig,
    Workers,
)
from ray_epd.app.proxy.observe import profile
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import ROLES, Config, Role
from ray_epd.connectors.step_time import MOST_PREPROCESSORS

# A proxy's default CPU costs, in seconds. docs/sizing.md says where they come from.
_PROXIES = Proxies(request=5e-3, token=45e-6, text_token=3e-6, image_token=50e-6, file_token=3e-6)
_CALL_S = 1e-3  # the assumed latency of a call: two hops, each a message and a process wake-up
_START_S = 120.0
_GANG_SIZES = 8, 16, 32, 64
# What each further core adds to a CPU engine's speed, as a share of its speed on one core. The first value is for
# prefill and image encoding, and the second for decode.
_CORE_GAINS = 0.8, 0.3


class UnfitShapeError(DeploymentError):
    """A worker of this many devices cannot hold the model, or has no known speeds."""


class ModelFigures(NamedTuple):
    """The model's sizes, which a report shows so that a reader can compare them with the model card."""

    parameters: int
    active_parameters: int  # for a token of text
    weight_bytes: int
    kv_bytes_per_token: int  # on average, at the load's lengths
    shapes_from: str


class SpeedSource(ABC):
    name: str  # for a report
    device: str  # what its devices are called
    takes_media: bool
    start_s = _START_S
    disk_bytes_per_s = Disk.read_bytes_per_s
    machine: Machine | None = None
    has_mps = has_deepep = False
    knows_memory = False  # whether it can tell that a worker does not fit
    proxies = _PROXIES
    counted: Collection[str] = settings.COUNTED  # the vLLM arguments that it models

    def notes(self, config: Config, load: OfferedLoad) -> list[str]:
        """Says what has not been checked, and which settings are left out."""
        left_out = ", ".join(f"`{key}`" for key in settings.left_out(config, self.counted))
        return [*self._caveats(config, load), *[f"Not simulated: {left_out}."] * bool(left_out)]

    def model_figures(self, config: Config, load: OfferedLoad) -> ModelFigures | None:
        return None

    def ranges(self, load: OfferedLoad) -> accuracy.Ranges | None:
        """Returns how far real measurements lay from this source's predictions, or None if that is unknown."""
        return None

    @abstractmethod
    def _caveats(self, config: Config, load: OfferedLoad) -> list[str]: ...

    @abstractmethod
    def tensor_sizes(self) -> list[int | None]:
        """The tensor parallel sizes for which this source has speeds. None stands for the size that the config sets."""

    def gang_sizes(self) -> list[int]:
        """The numbers of data-parallel ranks that are worth trying with expert parallelism."""
        return []

    @abstractmethod
    def _workers(self, config: Config, role: Role, load: OfferedLoad) -> Workers: ...

    @abstractmethod
    def _bytes(self, config: Config, load: OfferedLoad) -> tuple[int, int]:
        """Returns the bytes of one token's KV, and of one embedding."""

    def simulation_config(self, config: Config, load: OfferedLoad) -> SimulationConfig:
        """Builds the simulator's config. Raises DeploymentError if such a fleet could not start or take this load."""
        if load.usual.image and not self.takes_media:
            raise DeploymentError(f"the load has images, and {config.model} has no vision tower")
        scales = config.device_budget is not None
        bounds = {r: config.replica_bounds(r) if scales else (config.role(r).replicas,) * 2 for r in ROLES}
        if not self.takes_media:
            bounds["encoder"] = 0, 0
        roles = {role: self._workers(config, role, load) for role in ROLES if bounds[role][1]}
        token_bytes, embedding_bytes = self._bytes(config, load)
        return SimulationConfig(
            roles,
            config.targets,
            config.routing.split,
            token_bytes=max(1, token_bytes),
            embedding_bytes=embedding_bytes,
            pool_bytes=config.transfer.pool_size,
            disk=Disk(config.disk_cache.size, self.disk_bytes_per_s) if config.disk_cache else None,
            share_prefixes=config.transfer.share_prefixes,
            call_s=_CALL_S,
            proxies=replace(self.proxies, replicas=config.proxy.max_replicas or config.proxy.replicas),
            machine=self.machine,
            elasticity=self._elasticity(config, bounds),
            has_mps=self.has_mps,
        )

    def _elasticity(self, config: Config, bounds: dict[Role, tuple[int, int]]) -> Elasticity | None:
        if config.device_budget is None:
            return None
        relabels = scaling.relabels(config) and not self.device.startswith("Ascend")
        return Elasticity(config.device_budget, bounds, self.start_s, relabels)


class Estimate(SpeedSource):
    """Speeds from the model's `config.json` and an accelerator's specification."""

    counted, knows_memory = settings.ESTIMATED, True

    def __init__(self, accelerator: str, config: Config) -> None:
        self.accelerator = accelerators.named(accelerator)
        self.device = self.accelerator.name
        self.name = f"an estimate from the specification of the {self.device}"
        self.has_mps = not self.device.startswith("Ascend")
        self.has_deepep = self.device.startswith(("H", "B"))  # Hopper and Blackwell
        self._files = model_config.read(config.model, config.engine_of("decode"))
        try:
            self._model = architecture.read(self._files)
        except ValueError as error:
            raise DeploymentError(f"config.json of {config.model}: {error}") from None
        # keyed by the vLLM arguments that affect precision
        self._precisions: dict[tuple[object, ...], precision.Precision] = {}
        self.takes_media = self._model.tower is not None and not config.engine_of("decode").get("language_model_only")

    def model_figures(self, config: Config, load: OfferedLoad) -> ModelFigures:
        model, roofline = self._model, self._roofline(config, "decode", load)
        always = sum(model.values[use] for use in ("shared", "head", "embedding"))
        return ModelFigures(
            parameters=model.values.total(),
            active_parameters=round(always + model.expert_share * model.values["experts"]),
            weight_bytes=round(sum(roofline.bits.weight_bytes.values())),
            kv_bytes_per_token=round(roofline.token_bytes),
            shapes_from=model.source,
        )

    def ranges(self, load: OfferedLoad) -> accuracy.Ranges:
        return accuracy.OF_IMAGES if load.usual.image else accuracy.OF_TEXT

    def _caveats(self, config: Config, load: OfferedLoad) -> list[str]:
        notes, fleet = [], self.simulation_config(config, load)
        if cases := accuracy.unchecked(self._model, self.accelerator, config, load):
            notes.append(f"Outside all that was checked, so the error may be larger: {'; '.join(cases)}.")
        if fleet.kv_tokens < (longest := fleet.kind("decode").longest):
            notes.append(
                f"vLLM may refuse to start: a KV cache holds about {fleet.kv_tokens:,} tokens, and `max_model_len` is "
                f"{longest:,}."
            )
        if self.has_mps and any(kind.devices < 1 for kind in fleet.roles.values()):
            notes.append("Workers that share a GPU are taken to have MPS.")
        return notes

    def tensor_sizes(self) -> list[int | None]:
        return [size for size in (1, 2, 4, 8) if self._model.heads % size == 0]

    def gang_sizes(self) -> list[int]:
        experts = round(self._model.active_experts / (self._model.expert_share or 1))
        return [size for size in _GANG_SIZES if experts and experts % size == 0]

    def _roofline(self, config: Config, role: Role, load: OfferedLoad) -> Roofline:
        engine = config.engine_of(role)
        key = tuple(str(engine.get(name)) for name in ("dtype", "quantization", "kv_cache_dtype"))
        try:
            if key not in self._precisions:
                self._precisions[key] = precision.of(self._model, self._files, engine)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise DeploymentError(f"the quantisation of {config.model}: {error}") from None
        return Roofline(self._model, self._precisions[key], self.accelerator, config, role, load.usual)

    def _workers(self, config: Config, role: Role, load: OfferedLoad) -> Workers:
        if role != "encoder" and self._model.heads % (size := config.parallel_size(role, "tensor")):
            raise DeploymentError(f"{role}: tensor_parallel_size {size} must divide the {self._model.heads} heads")
        roofline, decodes = self._roofline(config, role, load), config.decode.replicas
        try:
            # Iterate to a fixed point: more streams activate more experts, so steps slow and more streams are open.
            for _ in range(8 if self._model.expert_share else 1):
                workers = roofline.workers()
                ranks, streams = workers.per_replica, roofline.usual.streams / workers.per_replica
                step = workers.speeds.step_seconds(ceil(streams), round(streams * load.usual.sequence))
                streams = (load.at_once or load.rate * load.answer * step) / decodes
                streams = max(
                    1.0, min(streams, ranks * workers.streams, ranks * workers.kv_tokens / load.usual.sequence)
                )
                roofline = replace(roofline, usual=load.usual._replace(streams=streams))
        except (ValueError, TypeError) as error:
            raise DeploymentError(f"{role}.engine: {error}") from None
        if workers.kv_tokens < 1:
            raise UnfitShapeError(
                f"{role}: the model does not fit into {workers.devices:g} {self.device}; "
                "raise `tensor_parallel_size` or `device_fraction`, or quantise it"
            )
        preprocess = self.proxies.image_token / MOST_PREPROCESSORS
        return replace(workers, speeds=msgspec.structs.replace(workers.speeds, preprocess=preprocess))

    def _bytes(self, config: Config, load: OfferedLoad) -> tuple[int, int]:
        return round(self._roofline(config, "decode", load).token_bytes), 2 * self._model.width


class Profiled(SpeedSource):
    """Speeds that `epd profile` has saved."""

    def __init__(self, path: Path) -> None:
        try:
            stored = msgspec.json.decode(path.read_text("utf-8-sig"), type=dict)
            if stored.get("format", profile.FORMAT) != profile.FORMAT:
                raise ValueError(f"it has format {stored['format']}, which needs a newer ray-epd")
            self._profile = found = msgspec.convert(stored, profile.Profile)
            if "decode" not in found.roles:
                raise ValueError("it has no decode worker")
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise DeploymentError(f"cannot read {path} as a profile from `epd profile`: {error}") from None
        self.name, self.device = f"the profile {path}, of {found.model}", "device"
        self.takes_media, self.start_s = found.takes_media, found.start_seconds or _START_S
        if costs := found.proxy:
            self.proxies = Proxies(costs.request, costs.image, costs.token, file_token=0.0)
        if cores := found.cpu_cores:
            self.machine = Machine(cores, *(1 + gain * (cores - 1) for gain in _CORE_GAINS))

    def _caveats(self, config: Config, load: OfferedLoad) -> list[str]:
        notes = [
            "On a CPU, a profile predicted other loads to within 17%. On accelerators that is unchecked.",
            "Its speeds are those of the settings that the application had.",
        ]
        if config.model != self._profile.model:
            notes.append(f"The config has another model, {config.model}, and is simulated with the profile's speeds.")
        if "prompts" in self._profile.roles["decode"].speeds.guessed:
            notes.append("The application had seen no long prompt, so its speed for prompts is a guess.")
        if self._profile.proxy is None:
            notes.append("The proxy had seen too little traffic, so its costs are the usual ones.")
        return notes

    def tensor_sizes(self) -> list[int | None]:
        return [None]

    def _workers(self, config: Config, role: Role, load: OfferedLoad) -> Workers:
        """Returns a role's workers as profiled. A role that the profile lacks gets decode's figures."""
        seen, engine = self._profile.roles.get(role, self._profile.roles["decode"]), config.engine_of(role)
        if load.usual.image and "media" in seen.speeds.guessed:
            raise DeploymentError("the load has images, and the application had encoded none when it was profiled")
        if config.ranks(role) != seen.ranks:
            raise UnfitShapeError(f"{role}: the profile has speeds only for replicas of {seen.ranks} ranks")
        given = {key: value for key, value in engine.items() if isinstance(value, int) and value > 0}
        return Workers(
            config.role(role).replicas,
            msgspec.structs.replace(seen.speeds, guessed=()),
            kv_tokens=max(1, int(seen.kv_tokens * min(1.0, config.role(role).device_fraction / seen.device_fraction))),
            batch_tokens=given.get("max_num_batched_tokens", seen.batch_tokens),
            streams=given.get("max_num_seqs", seen.streams),
            devices=config.devices({role: 1}),
            longest=given.get("max_model_len", seen.longest),
            per_replica=seen.workers,
            is_gang=seen.is_gang,
        )

    def _bytes(self, config: Config, load: OfferedLoad) -> tuple[int, int]:
        return self._profile.token_bytes, SimulationConfig.embedding_bytes
