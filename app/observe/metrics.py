"""Counts one proxy replica's requests as Prometheus metrics, and gathers the whole application's for /metrics."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from types import SimpleNamespace

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram, Metric, generate_latest

from ray_epd.actors import metrics
from ray_epd.app.observe.trace import Stage, Trace
from ray_epd.app.observe.trace_store import Traces
from ray_epd.app.routing.membership import Membership
from ray_epd.connectors import messages as m
from ray_epd.connectors.records import Family
from ray_epd.connectors.rpc.wire import UnknownMessageError

_SECONDS = (0.005, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Observer:
    """Turns the requests of one proxy replica into stored traces and metrics."""

    def __init__(self, membership: Membership, replica: str) -> None:
        self.traces = Traces(membership)
        self.of_vllm: Callable[[], Awaitable[list[Family]]] | None = None  # set once vLLM's API layer has started
        self._membership, self._replica = membership, replica
        self._registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"epd:{name}", meaning, labels, registry=registry)

        stage = ("stage", "role", "worker")
        self._seconds = Histogram("epd:stage_seconds", "Time in a stage.", stage, registry=registry, buckets=_SECONDS)
        self._bytes = counter("moved_bytes", "Embeddings stored, prefixes loaded and KV transferred.", *stage)
        self._requests = counter("requests", "Requests, by how they were served.", "route")
        self._tokens = counter("prompt_tokens", "Prompt tokens, by where their KV came from.", "source")
        self._media = counter("media_items", "Media items, by where their embeddings came from.", "source")
        self._recomputes = counter("recomputes", "Work that was done again because something was lost.")
        self._workers: set[str] = set()  # those that occur in the metrics' labels

    def begin(self, engine_id: str, trace: Trace, prompt_tokens: int) -> None:
        """Stores the trace, and has its stages counted as they end. Call as each sequence of a request starts."""
        trace.on_stage = self._count_stage
        self.traces.add(engine_id, trace, prompt_tokens)

    def finish(self, trace: Trace) -> None:
        """Counts the request, and queues its trace for the fleet. Call once, when the request has ended."""
        self.traces.share(trace)
        self._requests.labels("failed" if trace.error else "split" if trace.route.prefill else "whole").inc()
        pooled = min(trace.pool_tokens, trace.cached_tokens)
        self._tokens.labels("computed").inc(max(0, trace.prompt_tokens - trace.cached_tokens))
        self._tokens.labels("cache").inc(trace.cached_tokens - pooled)
        self._tokens.labels("pool").inc(pooled)
        self._media.labels("encoded").inc(trace.media_encoded)
        self._media.labels("reused").inc(trace.media_reused)
        self._recomputes.inc(trace.recomputes)

    def _count_stage(self, stage: Stage) -> None:
        """Each stage is counted as it ends, since a long trace keeps only their sums."""
        role = next((worker.role for worker in self._membership.members.workers if worker.id == stage.worker), None)
        if role and stage.end_ms is not None:
            self._workers.add(stage.worker)
            self._seconds.labels(stage.name, role, stage.worker).observe((stage.end_ms - stage.start_ms) / 1000)
            if stage.bytes:
                self._bytes.labels(stage.name, role, stage.worker).inc(stage.bytes)

    async def answer(self, message: m.Message) -> m.Message | None:
        """Answers the fleet, which gathers traces and metrics from every replica on behalf of one."""
        match message:
            case m.GetTrace(ids=keys):
                return self.traces.own(keys)
            case m.GetRecent():
                return self.traces.own_recent()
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
        of_http = metrics.collect(REGISTRY, lambda name: not name.startswith("vllm:"))
        return metrics.labelled([*of_vllm, *metrics.collect(self._registry), *of_http], proxy=self._replica)

    async def exposition(self) -> bytes:
        """Returns the text of /metrics. If the fleet does not answer, the other proxy replicas are missing."""
        membership = self._membership
        of_fleet, answer = await asyncio.gather(
            metrics.of_fleet(membership.members, membership.peers), membership.ask_fleet(m.GetMetrics())
        )
        of_proxies = answer.families if isinstance(answer, m.Metrics) else await self.own_metrics()
        return await asyncio.to_thread(_text, [*of_fleet, *of_proxies])


def _text(families: Iterable[Family]) -> bytes:
    """Merges the families of the same name, and renders them in Prometheus' text format."""
    merged: dict[str, Metric] = {}
    for family in families:
        metric = merged.setdefault(family.name, Metric(family.name, family.meaning, family.kind))
        for sample in family.samples:
            metric.add_sample(sample.name, sample.labels, sample.value)
    return generate_latest(SimpleNamespace(collect=merged.values))
