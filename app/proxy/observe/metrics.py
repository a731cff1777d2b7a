"""Counts one proxy replica's requests as Prometheus metrics, and gathers the whole application's for /metrics."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from types import SimpleNamespace

import msgspec
from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram, Metric, generate_latest

from ray_epd.actors import metrics
from ray_epd.app.proxy.observe import targets
from ray_epd.app.proxy.observe.proxy_load import ProxyLoad
from ray_epd.app.proxy.observe.trace import OUTCOMES, QUEUEING_STAGES, Stage, Trace
from ray_epd.app.proxy.observe.trace_store import Traces
from ray_epd.app.proxy.observe.verdict import Verdicts
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.connectors import messages as m
from ray_epd.connectors.records import Family
from ray_epd.connectors.rpc.wire import UnknownMessageError

_SECONDS = (0.005, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_RATIOS = (0.25, 0.5, 0.67, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 2, 4, 10)
_HTTP_REQUESTS = "http_requests"
CLIENT_LEFT = 499  # the status under which nginx and Ray Serve log a client that left before any answer
_NOT_COUNTED = ("/load", "/ping", "/version")  # as in vLLM


class HttpCounts:
    """`http_requests_total`, counted by what each client got.

    It takes the place of vLLM's counter, which has the same labels but sits behind our checks. So vLLM's counter
    misses the requests that we refuse. It also counts a request that Serve cancels as an internal error.
    """

    def __init__(self, registry: CollectorRegistry, known_paths: Collection[str]) -> None:
        self._known_paths = known_paths  # other paths are labelled `none`, so that clients cannot add series
        meaning = "Total number of requests by method, status and handler."
        self._requests = Counter(_HTTP_REQUESTS, meaning, ("method", "status", "handler"), registry=registry)

    def count(self, method: str, path: str, route: str | None, status: int) -> None:
        """`route` is the path of the route that vLLM has matched, or None if the request did not get that far."""
        if (handler := route or (path if path in self._known_paths else "none")) not in _NOT_COUNTED:
            self._requests.labels(method, f"{status // 100}xx", handler).inc()


class Observer:
    """Turns the requests of one proxy replica into stored traces and metrics."""

    def __init__(
        self, membership: Membership, replica: str, known_paths: Collection[str] = (), application: str = ""
    ) -> None:
        self.traces, self.load = Traces(membership), ProxyLoad(membership.traffic.handled)
        self.verdicts = Verdicts(membership, self.load)
        self.of_vllm: Callable[[], Awaitable[list[Family]]] | None = None  # set once vLLM's API layer has started
        self._membership, self._replica, self._application = membership, replica, application
        self.registry = registry = CollectorRegistry()
        self.http = HttpCounts(registry, known_paths)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"epd:{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, *labels: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
            return Histogram(f"epd:{name}", meaning, labels, registry=registry, buckets=buckets)

        stage = ("stage", "role", "worker")
        self._seconds = histogram("stage_seconds", "Time in a stage.", *stage)
        self._queued = histogram("stage_queued_seconds", "Time in a stage, waiting for the worker.", "stage", "role")
        self._worked = histogram("stage_work_seconds", "Time in a stage, without that waiting.", "stage", "role")
        self._bytes = counter("moved_bytes", "Embeddings stored, prefixes loaded and KV transferred.", *stage)
        self._requests = counter("requests", "Requests, by how they were served.", "route")
        self._outcomes = counter("request_outcomes", "Requests, by how they ended; also refused ones.", "outcome")
        for outcome in OUTCOMES:
            if outcome != "running":
                self._outcomes.labels(outcome)  # a series that starts at zero shows its first increase
        judged = counter("request_targets", "Requests, by whether they kept their latency targets.", "result")
        self._judged = {True: judged.labels("within"), False: judged.labels("missed")}
        self._ratio = histogram("first_token_ratio", "Measured TTFT divided by predicted TTFT.", buckets=_RATIOS)
        self._tokens = counter("prompt_tokens", "Prompt tokens, by where their KV came from.", "source")
        self._tier_tokens = counter("cache_tier_tokens", "Prompt tokens, by the cache tier that had their KV.", "tier")
        self._tier_bytes = counter("cache_tier_bytes", "The bytes of that KV.", "tier")
        self._media = counter("media_items", "Media items, by where their embeddings came from.", "source")
        self._recomputes = counter("recomputes", "Work that was done again because something was lost.")
        self._workers: set[str] = set()  # those that occur in the metrics' labels

    def begin(self, engine_id: str, trace: Trace, prompt_tokens: int) -> None:
        """Stores the trace, and has its stages counted as they end. Call as each sequence of a request starts."""
        trace.on_stage = self._count_stage
        self.traces.add(engine_id, trace, prompt_tokens)

    def finish(self, trace: Trace) -> None:
        """Counts the request, and queues its trace for the fleet. Call once, when the request has ended."""
        self._conclude(trace)
        self.traces.share(trace)
        if trace.outcome == "failed":
            self._requests.labels("failed").inc()
        elif trace.route.prefill or trace.route.decode:  # if neither, it was refused or abandoned before routing
            self._requests.labels("split" if trace.route.prefill else "whole").inc()
        pooled = min(trace.pool_tokens, trace.cached_tokens)
        if trace.first_token_ms is not None:  # without a token, its prompt may never have been computed
            self._tokens.labels("computed").inc(max(0, trace.prompt_tokens - trace.cached_tokens))
        self._tokens.labels("cache").inc(trace.cached_tokens - pooled)
        self._tokens.labels("pool").inc(pooled)
        for tier, supplied in trace.prompt_from.items():
            self._tier_tokens.labels(tier).inc(supplied.tokens)
            self._tier_bytes.labels(tier).inc(supplied.bytes)
        self._media.labels("encoded").inc(trace.media_encoded)
        self._media.labels("reused").inc(trace.media_reused)
        self._recomputes.inc(trace.recomputes)
        if trace.within_targets is not None:
            self._judged[trace.within_targets].inc()
            self._membership.traffic.judged(within=trace.within_targets)
        if trace.first_token_ms and trace.predicted_first_token_ms and trace.priority <= 0:
            self._ratio.observe(trace.first_token_ms / trace.predicted_first_token_ms)

    def turn_away(self, request_id: str, trace: Trace) -> None:
        """Counts and stores a request that has ended before any sequence began. Call instead of `finish`."""
        self._conclude(trace)
        self.traces.add_unstarted(request_id, trace)

    def _conclude(self, trace: Trace) -> None:
        trace.conclude()
        self._outcomes.labels(trace.outcome).inc()

    def _count_stage(self, stage: Stage) -> None:
        """Adds a stage to the metrics as soon as it ends.

        This cannot wait for the request's end, since a trace with many stages keeps only the sums of the later ones.
        """
        role = next((worker.role for worker in self._membership.members.workers if worker.id == stage.worker), None)
        if role and stage.end_ms is not None:
            self._workers.add(stage.worker)
            seconds, queued = (stage.end_ms - stage.start_ms) / 1000, stage.queued_ms / 1000
            self._seconds.labels(stage.name, role, stage.worker).observe(seconds)
            if stage.name in QUEUEING_STAGES:
                self._queued.labels(stage.name, role).observe(queued)
                self._worked.labels(stage.name, role).observe(max(0.0, seconds - queued))
            if stage.bytes:
                self._bytes.labels(stage.name, role, stage.worker).inc(stage.bytes)

    async def answer(self, message: m.Message) -> m.Message | None:
        """Answers the control plane, which gathers traces and metrics from all replicas when one of them asks."""
        match message:
            case m.GetTrace(ids=beginnings):
                return self.traces.own(beginnings)
            case m.GetRecent():
                return self.traces.own_recent(message)
            case m.GetStatus():
                return m.LastVerdicts([msgspec.msgpack.encode(self.verdicts.own())])
            case m.TakeTraffic():
                membership = self._membership
                return membership.traffic.take(membership.view.snapshot(), targets.configured(membership))
            case m.GetSent():
                return m.SentLately(list(self._membership.traffic.recent))
            case m.GetMetrics():
                return m.Metrics(await self.own_metrics())
            case _:
                raise UnknownMessageError(message)

    async def own_metrics(self) -> list[Family]:
        """Returns this replica's metrics, after dropping the series of workers that have left the fleet."""
        present = {worker.id for worker in self._membership.members.workers}
        for gone in self._workers - present:
            for metric in (self._seconds, self._bytes):
                metric.remove_by_labels({"worker": gone})
        self._workers &= present
        return await asyncio.to_thread(self._collect, await self.of_vllm() if self.of_vllm else [])

    def _collect(self, of_vllm: list[Family]) -> list[Family]:
        of_http = metrics.collect(REGISTRY, lambda name: not name.startswith("vllm:") and name != _HTTP_REQUESTS)
        return metrics.labelled([*of_vllm, *metrics.collect(self.registry), *of_http], proxy=self._replica)

    async def exposition(self, only_tenant: str | None = None) -> bytes:
        """Returns the text of /metrics. If the fleet does not answer, the other proxy replicas are missing."""
        membership = self._membership
        of_fleet, answer = await asyncio.gather(
            metrics.of_fleet(membership.members, membership.peers), membership.ask_fleet(m.GetMetrics())
        )
        of_proxies = answer.families if isinstance(answer, m.Metrics) else await self.own_metrics()
        if membership.members.started and not isinstance(answer, m.Metrics):  # its last report would stand for ever
            state = metrics.of_state("degraded" if membership.can_serve else "failed")
            of_fleet = [state if family.name == state.name else family for family in of_fleet]
        labels = {"application": self._application} if self._application else {}
        return await asyncio.to_thread(_text, [*of_fleet, *of_proxies], labels, only_tenant)


def _text(families: Iterable[Family], labels: dict[str, str], only_tenant: str | None) -> bytes:
    """Merges the families of the same name, adds `labels`, and renders them in Prometheus' text format."""
    merged: dict[str, Metric] = {}
    for family in families:
        metric = merged.setdefault(family.name, Metric(family.name, family.meaning, family.kind))
        for sample in family.samples:
            if only_tenant in (None, sample.labels.get("tenant", only_tenant)):
                metric.add_sample(sample.name, sample.labels | labels, sample.value)
    return generate_latest(SimpleNamespace(collect=merged.values))
