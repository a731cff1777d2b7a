"""When one sequence's tokens are due, and how urgent each of its jobs therefore is."""

from dataclasses import dataclass

from ray_epd.app.proxy.observe.trace import TargetsMs, Trace
from ray_epd.app.proxy.routing.route import Route, Targets
from ray_epd.connectors import messages as m

_BEYOND_HOPE_S = -1.0
# Of the time to the first token, that is kept for the steps that a job shares with others once its turn has come. An
# overloaded queue serves each job at the last moment, so with no margin all of them would be just too late.
_MARGIN = 0.2


@dataclass(frozen=True)
class Origin:
    tenant: str = ""  # stands for the API key
    priority: int = 0  # vLLM's field: lower goes first


class Deadline:
    """It outlives the sequence's attempts, so a pause for a resumption counts as a gap."""

    def __init__(self, origin: Origin, targets: Targets, trace: Trace) -> None:
        self.targets, self._origin, self._trace = targets, origin, trace
        self._last_token_ms: float | None = None
        self._hopeless = False
        if trace.targets is None:
            trace.targets = TargetsMs(round(targets.first_token * 1000, 1), round(targets.token_gap * 1000, 1))

    @property
    def priority(self) -> int:
        return self._origin.priority

    @property
    def left(self) -> float:
        """Seconds until the first token is due. A stream that is resumed has that long again."""
        return self.targets.first_token - (self._trace.now_ms() - (self._last_token_ms or 0)) / 1000

    def plan(self, route: Route) -> None:
        self._hopeless = route.work > self.left
        if self._trace.predicted_first_token_ms is None and route.first_token:  # a pinned route has none
            self._trace.predicted_first_token_ms = round(self._trace.now_ms() + route.first_token * 1000, 1)

    def urgency(self, afterwards: float = 0.0) -> m.Urgency:
        """For a job after which so many seconds of work remain before the first token."""
        resumed = self._last_token_ms is not None  # somebody is watching it stand still
        return m.Urgency(
            slack=_BEYOND_HOPE_S if self._hopeless else self.left - afterwards - _MARGIN * self.targets.first_token,
            gap=self.targets.token_gap,
            priority=self._origin.priority - (resumed and self._origin.priority == 0),
            tenant=self._origin.tenant,
        )

    def token_sent(self) -> None:
        self._last_token_ms = self.note_gap()

    def note_gap(self) -> float:
        """Counts the time since the last token as a gap, as when a client stops waiting. Returns the time now."""
        trace, before = self._trace, self._last_token_ms
        now = trace.exact_ms()
        if before is not None and now - before > (trace.longest_gap_ms or 0):
            trace.longest_gap_ms = round(now - before, 1)
        return now
