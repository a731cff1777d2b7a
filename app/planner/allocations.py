"""The ways to divide some devices among the roles, and which of them are worth simulating. Pure arithmetic."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import ceil, floor
from typing import Any, NamedTuple

from ray_epd.actors.autoscale.policy import GOOD_SHARE
from ray_epd.app.planner.load import OfferedLoad
from ray_epd.app.planner.simulator import loading
from ray_epd.app.planner.simulator.simulation_config import SimulationConfig
from ray_epd.app.planner.sources import SpeedSource, UnfitShapeError
from ray_epd.configs.schema import ROLES, Role, parse

# the shares of a device's memory to try for a colocated encoder
_ENCODER_FRACTIONS = (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5)
_SHORTLISTED_PER_FAMILY = 3  # how many allocations to simulate in each family that has no encoders
_DEEPEP_BACKENDS = {"prefill": "deepep_high_throughput", "decode": "deepep_low_latency"}


class Allocation(NamedTuple):
    encoder: int
    prefill: int
    decode: int
    prefill_tensor: int | None  # the tensor parallel size; None keeps the size that the config sets
    decode_tensor: int | None
    shares: float = 0.0  # if above 0, each worker that computes prompts gives this share of its device to an encoder
    prefill_gang: int = 0  # if above 0, a replica has so many data-parallel ranks, with expert parallelism
    decode_gang: int = 0
    deepep: bool = False  # the gangs use DeepEP's kernels

    @property
    def replicas(self) -> dict[Role, int]:
        return {"encoder": self.encoder, "prefill": self.prefill, "decode": self.decode}

    @property
    def is_plain(self) -> bool:
        return not (self.encoder or self.prefill)

    @property
    def family(self) -> tuple[bool, bool, bool, float]:
        """Groups similar allocations: by whether they have encoders, prefill and gangs, and by `shares`."""
        return bool(self.encoder), bool(self.prefill), bool(self.decode_gang), self.shares

    @property
    def host(self) -> Role:
        """The role that computes prompts."""
        return "prefill" if self.prefill else "decode"

    def applied(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a copy of a config's `args` with this allocation applied, and without `autoscale`."""
        config, args = parse(args), {key: deepcopy(value) for key, value in args.items() if key != "autoscale"}
        tensors = {"encoder": 1, "prefill": self.prefill_tensor, "decode": self.decode_tensor}
        gangs: dict[Role, int] = {"prefill": self.prefill_gang * bool(self.prefill), "decode": self.decode_gang}
        fractions = {"encoder": self.shares, self.host: round(1 - self.shares, 6)} if self.shares else {}
        for role, count in self.replicas.items():
            section = args[role] = dict(args.get(role) or {}) | {"replicas": count}
            section.pop("device_fraction", None)
            if role in fractions:
                section["device_fraction"] = fractions[role]
            if self.decode_tensor and count:
                section["engine"] = config.role(role).engine | {"tensor_parallel_size": tensors[role]}
            if gang := gangs.get(role):
                section["engine"] |= {"data_parallel_size": gang, "enable_expert_parallel": True}
                if self.deepep and "all2all_backend" not in config.engine_of(role):
                    section["engine"]["all2all_backend"] = _DEEPEP_BACKENDS[role]
                section["span_nodes"] = gang > SimulationConfig.devices_per_node
            elif self.decode_tensor and count and config.parallel_size(role, "data") > 1:
                section["engine"]["data_parallel_size"] = 1
                section.pop("span_nodes", None)
        if config.routing.split != "auto":
            args["routing"] = {"split": "auto"}
        return args


def sets_a_length(args: Mapping[str, Any]) -> bool:
    return str(parse(args).engine_of("decode").get("max_model_len")) not in ("None", "-1", "auto")


@dataclass(frozen=True)
class _Costing:
    """The costs of one choice of roles and parallel sizes, which hold for any numbers of workers."""

    fleet: SimulationConfig
    filled: dict[Role, float]  # how many workers of each role a rate of one request a second would saturate
    idle_within_targets: float  # the SLO attainment on an idle fleet
    idle_ttft_share: float  # the mean share of its TTFT target that a request takes on an idle fleet


class Allocations:
    def __init__(self, args: Mapping[str, Any], source: SpeedSource, load: OfferedLoad) -> None:
        self._args, self._source, self._load = args, source, load
        self._traffic = loading.traffic_of(load.arrivals)
        self._spread = load.arrivals[:: len(load.arrivals) // 2000 + 1]

    @cached_property
    def _costings(self) -> dict[Allocation, _Costing]:
        """The costs of each shape whose workers can hold the model. Raises UnfitShapeError if there is none.

        A *shape* is an allocation with one worker in each of its roles, so it fixes everything but the worker counts.
        """
        sizes = self._source.tensor_sizes()
        shapes = [Allocation(0, 0, 1, None, size) for size in sizes]
        shapes += [Allocation(0, 1, 1, prefill, decode) for prefill, decode in product(sizes, sizes)]
        shapes += [shape._replace(deepep=self._source.has_deepep) for shape in self._gang_shapes(sizes[-1])]
        if self._load.usual.image:
            shapes += [shape._replace(encoder=1) for shape in shapes]
        found, refusal = {}, UnfitShapeError()
        for shape in shapes:
            try:
                found[shape] = costing = self._costing(shape)
            except UnfitShapeError as error:
                refusal = error if shape.is_plain else refusal
                continue
            if shape.encoder and costing.fleet.roles[shape.host].devices == 1 and not costing.fleet.machine:
                found |= self._shared_costings(shape)
        if not found:
            raise refusal
        return found

    def _gang_shapes(self, tensor: int | None) -> Iterator[Allocation]:
        """Decode as a gang of one-device ranks: alone, after prefill gangs, or after prefill of this tensor size."""
        sizes = self._source.gang_sizes()
        for decode in sizes:
            yield Allocation(0, 0, 1, None, 1, decode_gang=decode)
            yield Allocation(0, 1, 1, tensor, 1, decode_gang=decode)
            yield from (
                Allocation(0, 1, 1, 1, 1, prefill_gang=size, decode_gang=decode) for size in sizes if size <= decode
            )

    def _shared_costings(self, shape: Allocation) -> dict[Allocation, _Costing]:
        """Returns the costs of `shape` with its encoder colocated on another worker's device.

        Two fractions are tried: the config's own `device_fraction`, and the smallest fraction in which an encoder
        fits. The smallest leaves the most memory for the other worker's KV cache.
        """
        found, own = {}, parse(self._args).encoder.device_fraction
        for fractions in ([own] * (own < 1), _ENCODER_FRACTIONS if self._source.knows_memory else [0.2]):
            for shared in (shape._replace(shares=fraction) for fraction in fractions):
                with suppress(UnfitShapeError):
                    found[shared] = self._costing(shared)
                    break
        return found

    def _costing(self, shape: Allocation) -> _Costing:
        fleet = self._source.simulation_config(parse(shape.applied(self._args)), self._load)
        longest = fleet.kind("decode").longest
        if sets_a_length(self._args) and fleet.kv_tokens < longest < 1 << 30:
            raise UnfitShapeError(f"the KV cache of {fleet.kv_tokens:,} tokens cannot hold `max_model_len`; lower that")
        filled = loading.by_role(fleet, shape.replicas, self._traffic, self._traffic.requests)
        prompts, media, decode = (
            fleet.kind(shape.host),
            fleet.kind("encoder" if shape.encoder else shape.host),
            fleet.kind("decode"),
        )
        ttft_shares, within = [], 0
        for arrival in self._spread:
            alone = prompts.speeds.step + prompts.speeds.prompt_seconds(arrival.prompt)
            alone -= prompts.shared_token * arrival.prompt * (1 - 1 / prompts.per_replica)
            alone += media.speeds.embedding * (max if shape.encoder else sum)((0, *arrival.images))
            ttft_shares.append(alone / fleet.targets_of(arrival).first_token)
            fits = arrival.prompt + arrival.answer <= decode.sequence
            within += fits and ttft_shares[-1] <= 1 and decode.speeds.step_seconds(1, arrival.prompt) <= fleet.gap
        return _Costing(fleet, filled, within / len(ttft_shares), sum(ttft_shares) / len(ttft_shares))

    def _costing_of(self, allocation: Allocation) -> _Costing:
        return self._costings[
            allocation._replace(encoder=int(allocation.encoder > 0), prefill=int(allocation.prefill > 0), decode=1)
        ]

    @property
    def smallest_fleet(self) -> SimulationConfig:
        """The smallest fleet that can hold the model."""
        return next(iter(self._costings.values())).fleet

    @property
    def is_infeasible(self) -> bool:
        return not self._feasible

    @cached_property
    def _feasible(self) -> list[Allocation]:
        """The shapes that meet the SLO on an idle fleet.

        The idle estimate ignores prefix caching, so a lower SLO attainment is accepted if the load repeats prefixes.
        """
        has_prefixes = self._traffic.tokens < 0.95 * sum(arrival.prompt for arrival in self._load.arrivals)
        least = 0.8 if has_prefixes else GOOD_SHARE
        return [shape for shape, costing in self._costings.items() if costing.idle_within_targets >= least]

    def quickest(self) -> Allocation:
        """Returns the shape that would do best on an idle fleet."""
        return max(
            self._costings, key=lambda s: (self._costings[s].idle_within_targets, -self._costings[s].idle_ttft_share)
        )

    def fewest_devices(self, rate: float) -> int:
        """Returns a lower bound on the devices. With fewer, no allocation could both meet the SLO and keep up."""
        return min(max(self.devices(s), floor(rate * self.devices(s) / self.ceiling(s))) for s in self._feasible)

    def devices(self, allocation: Allocation) -> int:
        fleet = self._costing_of(allocation).fleet
        return ceil(round(sum(count * fleet.kind(role).devices for role, count in allocation.replicas.items()), 6))

    def ceiling(self, allocation: Allocation) -> float:
        """Returns an upper bound on the request rate.

        This rate would saturate all the devices, even if each of them could take on the work of any role.
        """
        costing = self._costing_of(allocation)
        return self.devices(allocation) / sum(
            n * ceil(costing.fleet.roles[r].devices) for r, n in costing.filled.items()
        )

    def _estimated_goodput(self, allocation: Allocation) -> float:
        """Returns the rate that would saturate the busiest role, less a margin for queueing.

        The margin is the share of the TTFT target that a request already takes on an idle fleet.
        """
        costing = self._costing_of(allocation)
        shares = {role: filled / allocation.replicas[role] for role, filled in costing.filled.items()}
        if allocation.shares:
            shares[allocation.host] += shares.pop("encoder")
        return max(0.1, 1 - costing.idle_ttft_share) / max(shares.values())

    def shortlist(self, devices: int) -> list[Allocation]:
        """Returns the most promising allocations of each family, on at most `devices`."""
        families: dict[tuple[bool, bool, bool, float], list[Allocation]] = {}
        for shape in self._feasible:
            if best := max(self._candidate_counts(shape, devices), key=self._estimated_goodput, default=None):
                families.setdefault(shape.family, []).append(best)
        return [
            allocation
            for (has_encoders, *_), family in families.items()
            for allocation in sorted(family, key=self._estimated_goodput, reverse=True)[
                : 1 if has_encoders else _SHORTLISTED_PER_FAMILY
            ]
        ]

    def _candidate_counts(self, shape: Allocation, devices: int) -> Iterator[Allocation]:
        """Yields allocations of this shape whose worker counts are roughly in proportion to each role's work."""
        costing = self._costings[shape]
        size = {role: ceil(costing.fleet.kind(role).devices) for role in ROLES}
        rate = devices / self.devices(shape) * self.ceiling(shape)

        def near(role: Role) -> range:
            ideal = rate * (costing.filled.get(role, 0) + (costing.filled["encoder"] if shape.shares else 0))
            return range(max(1, floor(ideal) - 1), ceil(ideal) + 2) if shape.replicas[role] else range(1)

        for encoder, prefill in product(range(1) if shape.shares else near("encoder"), near("prefill")):
            if (decode := (devices - encoder * size["encoder"] - prefill * size["prefill"]) // size["decode"]) >= 1:
                yield shape._replace(
                    encoder=(prefill or decode) if shape.shares else encoder, prefill=prefill, decode=decode
                )

    def neighbours(self, allocation: Allocation, devices: int) -> list[Allocation]:
        """Returns the allocations whose number of encoder or prefill workers differs from this one's by one step.

        A step is one worker, or a sixteenth of the devices in a large fleet. Decode gets the remaining devices.
        """
        found, step = [], max(1, devices // 16)
        for change in (-step, step):
            prefill, encoder = allocation.prefill + change, allocation.encoder + change
            if allocation.prefill and prefill > 0:
                found.append(
                    allocation._replace(prefill=prefill, encoder=prefill if allocation.shares else allocation.encoder)
                )
            if allocation.encoder and encoder > 0 and not allocation.shares:
                found.append(allocation._replace(encoder=encoder))
        size = ceil(self._costing_of(allocation).fleet.roles["decode"].devices)
        found = [other._replace(decode=other.decode + (devices - self.devices(other)) // size) for other in found]
        return [other for other in found if other.decode >= 1]
