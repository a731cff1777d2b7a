"""One proxy replica's view of a tenant's quota. It reads no clock, and does no I/O.

The fleet has the true bucket. Between two reports to it, a replica spends only its *share*: an equal part of what was
left, or of `_LENT` of a minute's worth if that is less. The fleet does not set shares aside, since an idle replica
would never give its own back. So a burst can overspend, by at most the shares that are out. Each refills at its part of
the rate.
"""

from ray_epd.actors.fleet.quotas import TokenBucket
from ray_epd.connectors import messages as m

_LENT = 0.05


class Quota:
    def __init__(self, per_minute: int, now: float) -> None:
        self.per_minute = per_minute
        self._share = TokenBucket(per_minute, per_minute, now)
        self._total = self._confirmed = 0.0  # tokens spent here, and those of them that the fleet knows of
        self._heard = TokenBucket(per_minute, per_minute, now)  # the fleet's bucket, as it was after `_confirmed`
        self._replicas = 1
        self.is_known = False  # the fleet has told its level at least once

    def spend(self, tokens: float, now: float) -> None:
        self._total += tokens
        self._share.spend(tokens, now)

    def has_room(self, now: float) -> bool:
        """Whether a request may start. It may be larger than what is left, and the tenant then waits longer."""
        return self._share.spend(0, now) > 0

    def left(self, now: float) -> float:
        """What the tenant has left on all replicas, as far as this one knows."""
        return min(self.per_minute, self._heard.spend(0, now) - (self._total - self._confirmed))

    def seconds_until(self, tokens: float, now: float) -> float:
        return max(0.0, tokens - self.left(now)) * 60 / self.per_minute

    def report(self, now: float) -> m.Spending:
        return m.Spending(self.per_minute, self._total, self._confirmed, self._heard.spend(0, now))

    def hear(self, reported: m.Spending, level: float, replicas: int, now: float) -> None:
        """Takes the fleet's answer to a report."""
        self._confirmed, self._replicas, self.is_known = reported.total, replicas, True
        self._take_share(level, now)

    def hear_nothing(self, now: float) -> None:
        """Stands in for a fleet that does not answer, and assumes that the other replicas spend as this one does.

        The fleet is never told of these tokens. It would charge them at once, though they were spent over a long time.
        """
        level = self._heard.spend((self._total - self._confirmed) * self._replicas, now)
        self._total = self._confirmed
        self._take_share(level, now)

    def _take_share(self, level: float, now: float) -> None:
        replicas = self._replicas
        self._heard = TokenBucket(self.per_minute, level, now)
        self._share = TokenBucket(self.per_minute / replicas, min(level, _LENT * self.per_minute) / replicas, now)
        self._share.spend(self._total - self._confirmed, now)
