"""When one sequence's tokens are due, and how urgent each of its jobs therefore is."""

from dataclasses import dataclass

from msgspec import structs

from ray_epd.app.proxy.observe.trace import TargetsMs, Trace
from ray_epd.app.proxy.routing.route import Route, Targets
from ray_epd.connectors import messages as m

_HOPELESS_SLACK_S = -1.0  # the slack of a request that would miss its TTFT target even on idle workers
# The share of the TTFT target that is reserved for running the job, so that queueing may not use it up. An overloaded
# queue starts each job at the last moment, so without this margin every job would be just too late.
_RUN_SHARE = 0.2


@dataclass(frozen=True)
class Origin:
    tenant: str = ""  # its name, or a digest of an API key that has none
    priority: int = 0  # vLLM's field: lower goes first
    session: str = ""  # the client's name for the session, within its namespace
    weight: float = 1.0  # the tenant's


class Deadline:
    """Tracks one sequence against its SLO. It spans all attempts, so the pause during a retry counts as an ITL."""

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
        """Seconds until the TTFT target is missed.

        For a stream that is resumed after a failure, the time counts from the last token sent, not from the arrival.
        """
        return self.targets.first_token - (self._trace.now_ms() - (self._last_token_ms or 0)) / 1000

    def plan(self, route: Route) -> None:
        self._hopeless = route.work > self.left
        if self._trace.predicted_first_token_ms is None and route.first_token:  # a pinned route has none
            self._trace.predicted_first_token_ms = round(self._trace.now_ms() + route.first_token * 1000, 1)

    def urgency(self, afterwards: float = 0.0) -> m.Urgency:
        """Returns a job's urgency. `afterwards` is the seconds of work between the job's end and the first token."""
        resumed = self._last_token_ms is not None  # a client is watching a stalled stream, so it goes first
        return m.Urgency(
            slack=_HOPELESS_SLACK_S
            if self._hopeless
            else self.left - afterwards - _RUN_SHARE * self.targets.first_token,
            gap=self.targets.token_gap,
            priority=self._origin.priority - (resumed and self._origin.priority == 0),
            tenant=self._origin.tenant,
            weight=self._origin.weight,
        )

    def yielding(self) -> m.Urgency:
        """Returns the urgency of a video's segment, which lets pass the requests that arrive while it queues.

        All segments have the request's one deadline, and by that a small image would wait for the whole video.
        """
        return structs.replace(self.urgency(), slack=2 * self.targets.first_token, yields=True)

    def token_sent(self) -> None:
        self._last_token_ms = self.note_gap()

    def note_gap(self) -> float:
        """Records the time since the last token as an ITL, and returns the current time in ms.

        It is also called on cancellation, so that a stall counts even if the client gave up before the next token.
        """
        trace, before = self._trace, self._last_token_ms
        now = trace.exact_ms()
        if before is not None and now - before > (trace.longest_gap_ms or 0):
            trace.longest_gap_ms = round(now - before, 1)
        return now
