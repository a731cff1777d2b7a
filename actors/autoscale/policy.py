"""When to change the numbers of workers. Pure: `decide` takes what was seen and what it remembered, and returns both.

It grows by a short span of traffic and shrinks by a long one, with a stricter tolerance, so that it does not flap.
Both spans follow the time that a start takes, since a worker that is slow to start is costly to let go.
It never waits for a start to end, so a worker that cannot be placed holds nothing up.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf

from ray_epd.actors.autoscale import capacity
from ray_epd.actors.autoscale.capacity import Needs, Supply
from ray_epd.actors.control.scaling import PARTNER
from ray_epd.configs.packing import whole_devices
from ray_epd.configs.schema import ROLES, Role
from ray_epd.connectors.messages.traffic import Traffic

PERIOD_S = 5  # between two decisions
LONGEST_SPAN_S = 900
GOOD_SHARE = 0.95  # of the requests, that should be within targets
_SHORT_SPAN_S, _LONG_SPAN_S = (20, 120), (60, 300)  # the bounds of one start's time, and of three
_LATE_TO_GROW, _LATE_TO_SHRINK = 0.05, 0.025
_MARGIN_TO_SHRINK = 1.05
_MOST_PATIENCE = 16
_MOST_GROWTH = 1.25  # that a trend is trusted to bring
_MOST_CAUTION, _CAUTION_STEP, _CAUTION_HALF_LIFE_S = 2.0, 1.15, 600.0
_ENOUGH_VERDICTS, _ENOUGH_TO_DARE = 20, 3000
_PLANNED_MISSES, _DARING_SPAN = 0.045, 0.01  # shares of the requests
_WITHOUT_MARGINS = 0.85
_VERDICT_HALF_LIFE_S = 3600.0
_WORTH_A_MOVE = 0.8  # at `max_devices`, a role gives up a worker only if it is then less loaded by this factor
_WORK: dict[Role, str] = {"encoder": "media", "prefill": "prompts", "decode": "streams"}


@dataclass(frozen=True)
class Situation:
    now: float
    series: Sequence[Traffic]  # one for each second, the latest last
    supply: Supply
    wanted: Mapping[Role, int]
    max_devices: float
    start_s: float  # that a worker takes to start
    relabels: bool = False  # a worker can move between prefill and decode as it is
    starting: bool = False  # some wanted worker is not ready


@dataclass(frozen=True)
class Recollection:
    grew_at: float = -inf
    changed_at: float = -inf
    patience: int = 1  # multiplies the long span. It doubles when a shrink has to be undone soon
    caution: float = 1.0  # multiplies the demand. It rises when requests miss that the model took to be safe
    cautioned_at: float = -inf
    judged: float = 0.0  # requests, with older ones counting less
    missed: float = 0.0
    needed: tuple[tuple[float, Mapping[Role, int]], ...] = ()  # at each decision in the long span


@dataclass(frozen=True)
class Decision:
    replicas: dict[Role, int]
    reason: str


def decide(seen: Situation, memory: Recollection) -> tuple[Decision | None, Recollection]:
    """Call every `PERIOD_S`."""
    short = _within(seen.start_s, _SHORT_SPAN_S)
    long = min(LONGEST_SPAN_S, memory.patience * _within(3 * seen.start_s, _LONG_SPAN_S))
    if len(seen.series) < _SHORT_SPAN_S[0]:
        return None, memory
    recent = seen.series[-short:]
    memory = _learn(seen, memory, Traffic.total(recent), short)
    growth = _growth(seen, memory, short)
    now = capacity.needs(recent, seen.supply, growth, _LATE_TO_GROW, seen.wanted["decode"])
    kept = [(at, needed) for at, needed in memory.needed if at > seen.now - long]
    memory = replace(memory, needed=(*kept, (seen.now, now.replicas)))
    replicas = {role: seen.supply.kinds[role].bounded(seen.wanted[role]) for role in ROLES}
    reasons = _grow(replicas, seen, now, may_move=seen.now >= memory.changed_at + short)
    if replicas != seen.wanted:
        undoes_a_shrink = memory.grew_at < memory.changed_at and seen.now < memory.changed_at + long
        patience = min(_MOST_PATIENCE, 2 * memory.patience) if undoes_a_shrink else memory.patience
        memory = replace(memory, grew_at=seen.now, changed_at=seen.now, patience=patience)
        return Decision(replicas, "; ".join(reasons) or "the numbers were outside their limits"), memory
    if len(seen.series) < long or seen.now < memory.grew_at + min(seen.start_s, _LONG_SPAN_S[1]) + long:
        return None, memory
    peak = {role: max(needed[role] for _, needed in memory.needed) for role in ROLES}
    spans = (recent, seen.series[-long:])
    lately = [capacity.needs(span, seen.supply, _MARGIN_TO_SHRINK * growth, _LATE_TO_SHRINK) for span in spans]
    fewer = {role: min(replicas[role], max(peak[role], *(needs.replicas[role] for needs in lately))) for role in ROLES}
    if fewer == replicas or not _covers(fewer, lately[1], seen):
        calm = seen.now > memory.changed_at + 2 * LONGEST_SPAN_S
        return None, replace(memory, patience=1) if calm else memory
    reasons = [_load(role, lately[1], replicas) for role in ROLES if fewer[role] < replicas[role]]
    return Decision(fewer, f"for {long} s, {'; '.join(reasons)}"), replace(memory, changed_at=seen.now)


def devices(replicas: Mapping[Role, int], supply: Supply) -> float:
    return whole_devices(size for role, count in replicas.items() for size in [supply.kinds[role].devices] * count)


def _within(seconds: float, bounds: tuple[int, int]) -> int:
    return round(max(bounds[0], min(bounds[1], seconds)))


def _covers(replicas: Mapping[Role, int], needs: Needs, seen: Situation) -> bool:
    """A role may look idle only because `needs` counts on workers of another that there is no room for."""
    return devices(replicas, seen.supply) >= min(
        devices(needs.replicas, seen.supply), devices(seen.wanted, seen.supply)
    )


def _growth(seen: Situation, memory: Recollection, span: int) -> float:
    """How much more demand there will be when a new worker is ready: by the trend, and for the queue to be cleared.

    The targets allow some misses. While few have been used, it leaves out the trend and the margins, and so rides out
    a burst that would be over before a worker had started.
    """
    recent, before = (sum(t.requests for t in part) for part in (seen.series[-span:], seen.series[-2 * span : -span]))
    trend = 1.0
    if len(seen.series) >= 2 * span and recent:
        rise = recent - before - 2 * (recent + before) ** 0.5  # beyond what chance would give
        trend = min(_MOST_GROWTH, 1 + max(0.0, rise) / recent * (seen.start_s / span + 0.5))
    left = (_PLANNED_MISSES - memory.missed / memory.judged) if memory.judged >= _ENOUGH_TO_DARE else 0.0
    daring = max(0.0, min(1.0, left / _DARING_SPAN))
    return (
        daring * _WITHOUT_MARGINS
        + (1 - daring) * memory.caution * trend
        + min(1.0, seen.series[-1].waiting / max(1.0, recent))
    )


def _learn(seen: Situation, memory: Recollection, recent: Traffic, span: int) -> Recollection:
    """Misses count against the model only if all wanted workers have served throughout."""
    news, kept = Traffic.total(seen.series[-PERIOD_S:]), 0.5 ** (PERIOD_S / _VERDICT_HALF_LIFE_S)
    memory = replace(memory, judged=kept * memory.judged + news.judged, missed=kept * memory.missed + news.missed)
    caution = 1 + (memory.caution - 1) * 0.5 ** (PERIOD_S / _CAUTION_HALF_LIFE_S)
    settled = not seen.starting and seen.now >= max(memory.cautioned_at, memory.grew_at + seen.start_s) + span
    if settled and recent.judged >= _ENOUGH_VERDICTS and recent.missed > 2 * (1 - GOOD_SHARE) * recent.judged:
        return replace(memory, caution=min(_MOST_CAUTION, caution * _CAUTION_STEP), cautioned_at=seen.now)
    return replace(memory, caution=caution)


def _grow(replicas: dict[Role, int], seen: Situation, needs: Needs, *, may_move: bool) -> list[str]:
    """Adds workers one by one to the most loaded role that lacks any, and returns the reasons."""

    def load(role: Role, change: int = 0) -> float:
        return needs.filled[role] / max(replicas[role] + change, 0.5)

    def can_give(donor: Role, role: Role) -> bool:
        is_spare = replicas[donor] > needs.replicas[donor]
        is_calmer = may_move and load(donor, -1) < _WORTH_A_MOVE * load(role) and load(role) > 1
        return donor != role and replicas[donor] > kinds[donor].least and (is_spare or is_calmer)

    kinds, reasons, stuck, gave = seen.supply.kinds, dict[Role, str](), set[Role](), set[Role]()
    while lacking := [r for r in ROLES if replicas[r] < needs.replicas[r] and r not in stuck | gave]:
        role = max(lacking, key=load)
        reason, before, partner = _load(role, needs, seen.wanted), dict(replicas), PARTNER.get(role)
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


def _load(role: Role, needs: Needs, replicas: Mapping[Role, int]) -> str:
    return f"{_WORK[role]} fill {needs.filled[role]:.2f} workers, and {role} has {replicas[role]}"
