"""The `targets` of /epd/status: what they are, and how well recent requests have kept them.

The read-only key may see this, so it holds only figures over many requests, and nothing that names one.
"""

from statistics import median
from typing import Any

from ray_epd.app.observe.trace_store import Listing
from ray_epd.app.routing import targets
from ray_epd.app.routing.membership import Membership
from ray_epd.app.routing.route import Demand, Targets
from ray_epd.configs.schema import TargetsConfig


def in_effect(membership: Membership) -> Targets:
    """The targets of the shortest prompt. A derived target for the first token is longer for a larger request."""
    return targets.of(Demand(0), configured(membership), membership.view.snapshot())


def summary(membership: Membership, ended: Listing) -> dict[str, Any]:
    given = configured(membership)
    has_speeds = membership.ready("decode") or membership.ready("prefill")  # or there is nothing to derive them from
    verdicts = [t.within_targets for t in ended.traces if t.within_targets is not None and t.priority <= 0]
    # Both medians are of the same requests, so that they can be compared.
    pairs = [(p, real) for t in ended.traces if (p := t.predicted_first_token_ms) and (real := t.first_token_ms)]
    return {
        "configured": _in_ms(given),
        "in_effect": _in_ms(in_effect(membership) if has_speeds else given),
        "requests": len(verdicts),
        "share_within": sum(verdicts) / len(verdicts) if verdicts else None,
        "predicted_first_token_ms": round(median(predicted for predicted, _ in pairs), 1) if pairs else None,
        "first_token_ms": round(median(real for _, real in pairs), 1) if pairs else None,
        "partial": ended.partial,
    }


def configured(membership: Membership) -> TargetsConfig:
    live = membership.members.live
    return TargetsConfig.model_validate_json(live.targets) if live else TargetsConfig()


def _in_ms(given: Targets | TargetsConfig) -> dict[str, float | None]:
    seconds = {"first_token_ms": given.first_token, "token_gap_ms": given.token_gap}
    return {name: None if value is None else round(value * 1000, 1) for name, value in seconds.items()}
