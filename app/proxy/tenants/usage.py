"""What each tenant has used on this proxy replica: as counters for /metrics, and lately for the status."""

from collections import deque
from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge

from ray_epd.app.proxy.observe.trace import OUTCOMES
from ray_epd.configs.platform.tenants import TenantConfig
from ray_epd.connectors import messages as m

LATELY_S = 300
_SLICE_S = 5


class UsageCounters:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"epd:tenant_{name}", meaning, ("tenant", *labels), registry=registry)

        self._requests = counter("requests", "A tenant's requests, by how they ended.", "outcome")
        self._tokens = counter("tokens", "Its tokens, as in `usage`. The cached ones are part of the prompt.", "kind")
        self._media = counter("media_items", "The images, videos and audio clips in its requests.")
        self._judged = counter("request_targets", "Its requests, by whether they kept their latency targets.", "result")
        self._quota = Gauge("epd:tenant_quota_tokens_per_minute", "Its quota.", ("tenant",), registry=registry)
        self._slices: deque[tuple[float, dict[str, m.TenantUse]]] = deque(maxlen=LATELY_S // _SLICE_S + 1)

    def follow(self, tenants: Mapping[str, TenantConfig]) -> None:
        """Starts each tenant's series at zero, so that their first increase shows. A removed tenant's series stay."""
        self._quota.clear()
        for name, tenant in tenants.items():
            self._count(name, m.TenantUse())
            for outcome in {*OUTCOMES, "throttled"} - {"running"}:
                self._requests.labels(name, outcome)
            if tenant.tokens_per_minute:
                self._quota.labels(name).set(tenant.tokens_per_minute)

    def add(self, name: str, outcome: str, used: m.TenantUse, now: float) -> None:
        self._requests.labels(name, "throttled" if used.throttled else outcome).inc()
        self._count(name, used)
        if not self._slices or now >= self._slices[-1][0] + _SLICE_S:
            self._slices.append((now, {}))
        latest = self._slices[-1][1]
        latest[name] = m.TenantUse.total([latest.get(name, m.TenantUse()), used])

    def lately(self, now: float) -> m.TenantUses:
        return m.TenantUses.total(m.TenantUses(uses) for began, uses in self._slices if began > now - LATELY_S)

    def _count(self, name: str, used: m.TenantUse) -> None:
        self._tokens.labels(name, "prompt").inc(used.prompt_tokens)
        self._tokens.labels(name, "cached").inc(used.cached_tokens)
        self._tokens.labels(name, "output").inc(used.output_tokens)
        self._media.labels(name).inc(used.media_items)
        self._judged.labels(name, "within").inc(used.within)
        self._judged.labels(name, "missed").inc(used.judged - used.within)
