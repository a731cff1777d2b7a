"""The tenants' token buckets, into which the fleet adds up what all proxies have spent. It reads no clock.

`app/proxy/tenants/quota.py` has the proxies' side. Nothing is saved: a new fleet learns the levels from the proxies.
"""

from dataclasses import dataclass, field

from ray_epd.connectors import messages as m

_FORGOTTEN_AFTER_S = 3600.0


@dataclass
class TokenBucket:
    """Refills steadily, and holds a minute's worth. Its level is below 0 while a large request is being paid off."""

    per_minute: float
    level: float
    at: float  # the time of `level`

    def spend(self, tokens: float, now: float) -> float:
        """Returns the new level. Negative `tokens` are given back."""
        refilled = min(self.per_minute, self.level + (now - self.at) * self.per_minute / 60)
        self.level, self.at = min(self.per_minute, refilled - tokens), now
        return self.level


@dataclass
class _HeardFrom:
    at: float
    totals: dict[str, float] = field(default_factory=dict)


class FleetQuotas:
    def __init__(self) -> None:
        self._buckets: dict[str, TokenBucket] = {}
        self._proxies: dict[str, _HeardFrom] = {}

    def add(self, report: m.TokensSpent, now: float) -> dict[str, float]:
        """Returns the levels of the report's tenants. A report that comes twice counts once."""
        heard = self._proxies.setdefault(report.proxy, _HeardFrom(now))
        levels = {}
        for name, spending in report.tenants.items():
            bucket = self._buckets.setdefault(name, TokenBucket(spending.per_minute, spending.level, now))
            raised = max(0.0, spending.per_minute - bucket.per_minute)  # a higher quota helps at once
            bucket.per_minute = spending.per_minute
            levels[name] = bucket.spend(spending.total - heard.totals.get(name, spending.confirmed) - raised, now)
        heard.at, heard.totals = now, {name: spending.total for name, spending in report.tenants.items()}
        self._buckets = {name: one for name, one in self._buckets.items() if now - one.at < _FORGOTTEN_AFTER_S}
        self._proxies = {name: one for name, one in self._proxies.items() if now - one.at < _FORGOTTEN_AFTER_S}
        return levels
