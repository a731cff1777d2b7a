"""Which workers serve a request. Pure functions of a snapshot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ray_epd.configs.schema import Role, Split
from ray_epd.connectors.messages import Member

SHORT_PROMPT = 32  # tokens; computing so few on decode costs no more than one of its steps


@dataclass(frozen=True)
class Snapshot:
    workers: Sequence[Member]  # ready to serve; ties go to the earlier one
    load: Mapping[str, int]  # jobs in flight, by worker id

    def least_loaded(self, role: Role) -> Member | None:
        return min((w for w in self.workers if w.role == role), key=lambda w: self.load.get(w.id, 0), default=None)


@dataclass(frozen=True)
class Demand:
    tokens: int
    media: int
    unsplittable: str | None = None  # why its prompt must be computed where it is decoded


@dataclass(frozen=True)
class Route:
    use_encoders: bool
    prefill: Member | None
    decode: Member
    reason: str


def choose(demand: Demand, split: Split, fleet: Snapshot) -> Route | None:
    """None if no worker with a language model is ready."""
    prefill, decode = fleet.least_loaded("prefill"), fleet.least_loaded("decode")
    encoders = split != "never"
    if decode is None:
        return Route(encoders, None, prefill, "no decode worker is ready") if prefill else None
    if split == "never":
        return Route(encoders, None, decode, "routing.split is never")
    if demand.unsplittable:
        return Route(encoders, None, decode, demand.unsplittable)
    if prefill is None:
        return Route(encoders, None, decode, "no prefill worker is ready")
    if split == "always":
        return Route(encoders, prefill, decode, "routing.split is always")
    if demand.tokens <= SHORT_PROMPT:
        return Route(encoders, None, decode, "the prompt is too short to be worth a hop")
    return Route(encoders, prefill, decode, "the prompt would stall other streams on decode")
