"""The autoscaling policy. Pure: `decide` takes observations and its state, and returns a decision and a new state.

The fleet gets the workers that the last minutes' traffic would fully use, times a *margin*. The right margin depends on
the traffic's bursts, the SLO and the step-time model's errors, so it cannot be computed. SLO misses set it: it rises
while more requests have missed than was planned, and falls while fewer have.

The policy never waits for a worker to finish starting, so a worker that cannot be placed holds nothing up.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf, sqrt
from statistics import median

from ray_epd.actors.autoscale import capacity
from ray_epd.actors.autoscale.capacity import FleetCapacity, Workload
from ray_epd.actors.control.scaling import PARTNER
from ray_epd.configs.packing import whole_devices
from ray_epd.configs.schema import ROLES, Role
from ray_epd.connectors.messages.traffic import Traffic

PERIOD_S = 5  # the time between two decisions
LONGEST_SPAN_S = 900  # how much traffic history is kept, and the longest delay of a scale-down
GOOD_SHARE = 0.95  # the SLO attainment to aim for: the share of requests within targets
# Traffic is averaged over two windows, or *spans*: a worker's start time, and three times that. These are their bounds.
_SHORT_SPAN_S, _LONG_SPAN_S = (20, 120), (60, 300)
_SLACK = 1.12  # the fleet grows once the traffic, with its margin, exceeds its capacity by this factor
_LEAST_MARGIN, _USUAL_MARGIN, _MOST_MARGIN = 0.85, 1.2, 1.5
_MOST_IF_OFTEN_LATE = 2.0  # the margin's limit while even the median minute misses the SLO too often
_MOST_FOR_A_QUEUE = 0.5  # the most that the margin rises for queued requests that will miss their TTFT target
_MISSES_HALF_LIFE_S = 5400
# The margin rises by this factor times the excess misses, taken as a share of the requests in the long window.
_MISSES_GAIN = 1.5
# Missing less than planned builds up credit. It is capped at this share of the long window's requests, so that a good
# day does not hide a bad night.
_MOST_CREDIT = 0.4
_FEW_REQUESTS = 20  # added to the long window's requests, so that one miss in light traffic counts for little
# The share of the error budget, after unavoidable misses, that the policy plans to spend. The rest is a reserve.
_PLANNED_SHARE = 0.55
_MOST_UNAVOIDABLE = 0.04  # the largest share of requests whose misses may count as unavoidable
_UNDONE_SOON_S = 300  # if the fleet grows again within this time after a shrink, the next shrink is delayed
_LEAST_SHRINK_DELAY_S = 120
# At `max_devices`, a role gives up a worker that it needs only if its load would then still be below this share of the
# receiving role's load.
_WORTH_A_MOVE = 0.8
_WORK: dict[Role, str] = {"encoder": "media", "prefill": "prompts", "decode": "streams"}


@dataclass(frozen=True)
class Situation:
    now: float
    series: Sequence[Traffic]  # one for each second, the latest last
    supply: FleetCapacity
    wanted: Mapping[Role, int]
    max_devices: float
    start_s: float  # how long a worker takes to start
    relabels: bool = False  # whether a worker can switch between prefill and decode without a restart


@dataclass(frozen=True)
class PolicyState:
    grew_at: float = -inf
    shrank_at: float = -inf
    excess_misses: float = 0.0  # actual SLO misses minus planned ones, with exponential decay
    # Fewer workers must have been enough for this long before the fleet shrinks. Doubles when a shrink is undone soon.
    shrink_delay_s: float = 0.0
    needed: tuple[tuple[float, Mapping[Role, int]], ...] = ()  # (time, replicas needed) at each decision in that delay


@dataclass(frozen=True)
class Decision:
    replicas: dict[Role, int]
    reason: str


@dataclass(frozen=True)
class _Needs:
    replicas: dict[Role, int]
    filled: dict[Role, float]  # how many workers each role's own kind of work would fill


def decide(seen: Situation, state: PolicyState) -> tuple[Decision | None, PolicyState]:
    """Returns new replica counts, or None to keep the present ones, and the next state. Call it every `PERIOD_S`."""
    if len(seen.series) < _SHORT_SPAN_S[0]:
        return None, state
    short, long = _within(seen.start_s, _SHORT_SPAN_S), _within(3 * seen.start_s, _LONG_SPAN_S)
    margin, excess_misses = _margin(seen.series, state.excess_misses, long)
    needs = _needs(seen, margin, short, long)
    kept = [(at, needed) for at, needed in state.needed if at > seen.now - state.shrink_delay_s]
    state = replace(state, excess_misses=excess_misses, needed=(*kept, (seen.now, needs.replicas)))
    note = f"; late requests have raised the margin to {margin - 1:.0%}" if margin > _USUAL_MARGIN * _SLACK else ""

    replicas = {role: seen.supply.kinds[role].bounded(seen.wanted[role]) for role in ROLES}
    reasons = _grow(replicas, seen, needs, may_move=seen.now >= max(state.grew_at, state.shrank_at) + short)
    if replicas != seen.wanted:
        is_more = devices(replicas, seen.supply) > devices(seen.wanted, seen.supply)
        if is_more and state.grew_at < state.shrank_at > seen.now - _UNDONE_SOON_S - state.shrink_delay_s:
            state = replace(
                state, shrink_delay_s=min(LONGEST_SPAN_S, max(_LEAST_SHRINK_DELAY_S, 2 * state.shrink_delay_s))
            )
        reason = "; ".join(reasons) + note if reasons else "the numbers were outside their limits"
        return Decision(replicas, reason), replace(state, grew_at=seen.now)

    # Do not shrink while a role lacks workers. Another role may seem to have spare workers only because `needs` assumes
    # that the lacking ones are there.
    is_stuck = any(needs.replicas[role] > replicas[role] for role in ROLES)
    has_settled = seen.now >= max(state.grew_at + min(seen.start_s, long), state.shrank_at) + short
    fewer = {role: min(replicas[role], max(needed[role] for _, needed in state.needed)) for role in ROLES}
    if is_stuck or not has_settled or len(seen.series) < long or fewer == replicas:
        return None, state
    if state.shrank_at > state.grew_at:  # the last shrink was not undone
        state = replace(state, shrink_delay_s=state.shrink_delay_s // 2)
    reasons = [_describe_load(role, needs, replicas) for role in ROLES if fewer[role] < replicas[role]]
    return Decision(fewer, "; ".join(reasons)), replace(state, shrank_at=seen.now)


def devices(replicas: Mapping[Role, int], supply: FleetCapacity) -> float:
    return whole_devices(size for role, count in replicas.items() for size in [supply.kinds[role].devices] * count)


def _within(seconds: float, bounds: tuple[int, int]) -> int:
    return round(max(bounds[0], min(bounds[1], seconds)))


def _margin(series: Sequence[Traffic], excess_misses: float, span: int) -> tuple[float, float]:
    """Returns the margin and the new `excess_misses`.

    The excess is capped at one span's requests, so that an outage does not keep the margin high for long.
    """
    latest, in_span = Traffic.total(series[-PERIOD_S:]), Traffic.total(series[-span:])
    usual = _usual_misses(series)
    unavoidable = min(_MOST_UNAVOIDABLE, usual)  # such as prompts too long for their target
    planned = unavoidable + _PLANNED_SHARE * (1 - GOOD_SHARE - unavoidable)
    excess_misses = excess_misses * 0.5 ** (PERIOD_S / _MISSES_HALF_LIFE_S) + latest.missed - planned * latest.judged
    seconds = min(span, len(series))
    requests = in_span.requests * span / seconds + _FEW_REQUESTS
    excess_misses = max(-_MOST_CREDIT * requests, min(excess_misses, in_span.requests))
    # A miss is counted only when its request ends, which is late. But if more requests wait than arrive within one
    # TTFT target, the surplus will miss, so count it now.
    overdue = max(0.0, series[-1].waiting - in_span.first_token / seconds)
    each = _MISSES_GAIN / requests
    most = _MOST_IF_OFTEN_LATE if usual > 1 - GOOD_SHARE else _MOST_MARGIN
    margin = max(_LEAST_MARGIN, min(most, _USUAL_MARGIN + each * excess_misses))
    return margin + min(_MOST_FOR_A_QUEUE, each * overdue), excess_misses


def _usual_misses(series: Sequence[Traffic]) -> float:
    """The share of the requests that miss in the median minute."""
    minutes = (series[max(0, end - 60) : end] for end in range(len(series), 0, -60))
    return median(sum(t.missed for t in minute) / (sum(t.judged for t in minute) or 1) for minute in minutes)


def _needs(seen: Situation, margin: float, short: int, long: int) -> _Needs:
    """Returns the workers needed for the busier of the two spans.

    A count of N requests has a sampling error of sqrt(N). The bounds are widened by that, so that noise does not
    cause scaling.
    """
    at_least, at_most, filled, supply, rate = [], [], dict.fromkeys(ROLES, 0.0), seen.supply, inf
    for span in (long, short):
        traffic, seconds = Traffic.total(seen.series[-span:]), min(span, len(seen.series))
        noise = 1 / sqrt(traffic.requests + 1)
        # If the rate rose from the long span to the short one, assume that it keeps rising while a worker starts.
        rise, rate = max(1.0, traffic.requests / seconds / rate - noise), (traffic.requests + 1) / seconds
        at_least.append(Workload(traffic, seconds, supply, margin * rise / (_SLACK + noise)))
        at_most.append(Workload(traffic, seconds, supply, margin * (1 + noise if span == long else rise)))
        shares = capacity.filled(traffic, seconds, supply)
        if not supply.has_prefill:  # so the prompts are decode's work
            shares["decode"] = Workload(traffic, seconds, supply, 1).decodes(seen.wanted["encoder"], 0)
        filled = {role: max(filled[role], shares[role]) for role in ROLES}
    return _Needs(capacity.needs(at_least, at_most, seen.wanted, supply), filled)


def _grow(replicas: dict[Role, int], seen: Situation, needs: _Needs, *, may_move: bool) -> list[str]:
    """Adds workers one by one to the most loaded role that lacks any, and returns the reasons."""

    def load(role: Role, change: int = 0) -> float:
        return needs.filled[role] / max(replicas[role] + change, 0.5)

    def can_give(donor: Role, role: Role) -> bool:
        is_spare = replicas[donor] > needs.replicas[donor]
        is_less_loaded = may_move and load(donor, -1) < _WORTH_A_MOVE * load(role) and load(role) > 1
        return donor != role and replicas[donor] > kinds[donor].least and (is_spare or is_less_loaded)

    kinds, reasons, stuck, gave = seen.supply.kinds, dict[Role, str](), set[Role](), set[Role]()
    while lacking := [r for r in ROLES if replicas[r] < needs.replicas[r] and r not in stuck | gave]:
        role = max(lacking, key=load)
        reason, before, partner = _describe_load(role, needs, seen.wanted), dict(replicas), PARTNER.get(role)
        if seen.relabels and partner and replicas[partner] > needs.replicas[partner]:
            replicas[partner] -= 1
        while devices({**replicas, role: replicas[role] + 1}, seen.supply) > seen.max_devices:
            donors = [other for other in ROLES if other not in reasons and can_give(other, role)]
            if not donors:
                stuck.add(role)
                replicas.update(before)
                break
            replicas[min(donors, key=lambda other: load(other, -1))] -= 1
        else:
            replicas[role] += 1
            gave |= {other for other in ROLES if replicas[other] < before[other]}
            reasons[role] = reason
    return [*reasons.values(), *(f"{role} can best spare a worker" for role in ROLES if role in gave)]


def _describe_load(role: Role, needs: _Needs, replicas: Mapping[Role, int]) -> str:
    return f"{_WORK[role]} fill {needs.filled[role]:.2f} workers, and {role} has {replicas[role]}"
