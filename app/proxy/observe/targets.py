"""The `targets` section of /epd/status: the SLO, and how well recent requests have met it.

The read-only key may see this, so it holds only figures over many requests, and nothing that identifies a request.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

from ray_epd.app.proxy.observe.trace import QUEUEING_STAGES, Trace
from ray_epd.app.proxy.observe.trace_store import Listing
from ray_epd.app.proxy.routing import targets
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.app.proxy.routing.route import Demand, Targets
from ray_epd.configs.schema import TargetsConfig


def in_effect(membership: Membership) -> Targets:
    """Returns the targets for the shortest prompt. The default TTFT target grows with a request's size."""
    return targets.of(Demand(0), configured(membership), membership.view.snapshot())


def summary(membership: Membership, ended: Listing) -> dict[str, Any]:
    given = configured(membership)
    has_speeds = membership.ready("decode") or membership.ready("prefill")  # default targets need a worker's speeds
    urgent = [trace for trace in ended.traces if trace.priority <= 0]
    verdicts = [trace.within_targets for trace in urgent if trace.within_targets is not None]
    # Both medians are of the same requests, so that they can be compared.
    pairs = [(p, real) for t in urgent if (p := t.predicted_first_token_ms) and (real := t.first_token_ms)]
    return {
        "configured": _in_ms(given),
        "in_effect": _in_ms(in_effect(membership) if has_speeds else given),
        "requests": len(verdicts),
        "share_within": sum(verdicts) / len(verdicts) if verdicts else None,
        "why_missed": "; ".join(_why_missed([trace for trace in urgent if trace.within_targets is False])) or None,
        "predicted_first_token_ms": round(median(predicted for predicted, _ in pairs), 1) if pairs else None,
        "first_token_ms": round(median(real for _, real in pairs), 1) if pairs else None,
        "partial": ended.partial,
    }


def _why_missed(missed: Sequence[Trace]) -> Iterator[str]:
    """Says how many requests missed each target. One may have missed both."""
    served = [(trace, trace.targets) for trace in missed if trace.targets and trace.outcome != "failed"]
    if late := [trace for trace, due in served if _first_token_or_end_ms(trace) > due.first_token_ms]:
        spent = Counter[str]()
        for trace in late:
            spent.update(_ttft_ms_by_stage(trace))
        yield f"{len(late)} missed the TTFT target, with most time {max(spent, key=spent.__getitem__)}"
    if slow := sum((trace.longest_gap_ms or 0) > due.token_gap_ms for trace, due in served):
        yield f"{slow} missed the ITL target"
    if failed := len(missed) - len(served):
        yield f"{failed} failed"


def _first_token_or_end_ms(trace: Trace) -> float:
    return (trace.end_ms or 0) if trace.first_token_ms is None else trace.first_token_ms


def _ttft_ms_by_stage(trace: Trace) -> dict[str, float]:
    """Splits the TTFT among the stages.

    Stages can overlap, so each moment is charged to the earliest stage that had not ended by then.
    """
    ends = {"in the proxy": (prepared := trace.prepared_ms or 0), "held back for memory": prepared + trace.held_ms}
    for name in QUEUEING_STAGES:
        ends[f"in {name}"] = max((stage.end_ms or 0 for stage in trace.stages if stage.name == name), default=0)
    spent, reached = {}, 0.0
    for place, end in ends.items():
        spent[place] = max(0.0, min(end, _first_token_or_end_ms(trace)) - reached)
        reached += spent[place]
    return spent


def configured(membership: Membership) -> TargetsConfig:
    live = membership.members.live
    return TargetsConfig.model_validate_json(live.targets) if live else TargetsConfig()


def _in_ms(given: Targets | TargetsConfig) -> dict[str, float | None]:
    seconds = {"first_token_ms": given.first_token, "token_gap_ms": given.token_gap}
    return {name: None if value is None else round(value * 1000, 1) for name, value in seconds.items()}
