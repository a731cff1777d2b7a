"""vLLM's request metrics, recorded separately for each worker that generates answers."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from vllm.v1.metrics.loggers import PrometheusStatLogger

from ray_epd.actors import metrics
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.connectors import messages as m
from ray_epd.connectors.records import Family

_OF_THE_PROXY = ("vllm:admission_", "vllm:mm_cache_")


class _Logger(PrometheusStatLogger):
    """vLLM's logger with a Prometheus registry of its own, so that a process can have several."""

    def __init__(self, vllm_config: Any, engine_indexes: list[int] | None = None) -> None:
        self.registry = CollectorRegistry()
        self._gauge_cls = partial(Gauge, registry=self.registry)
        self._counter_cls = partial(Counter, registry=self.registry)
        self._histogram_cls = partial(Histogram, registry=self.registry)
        super().__init__(vllm_config, engine_indexes)


class _AsyncLLMLogger(_Logger):
    """The logger that AsyncLLM makes. It keeps the proxy's own metrics, and passes those of requests to `owner`."""

    owner: "RequestMetrics"

    def __init__(self, vllm_config: Any, engine_indexes: list[int] | None = None) -> None:
        super().__init__(vllm_config, engine_indexes)
        self.owner.own = self

    def record(
        self, scheduler_stats: None, iteration_stats: Any, mm_cache_stats: Any = None, engine_idx: int = 0
    ) -> None:
        super().record(None, None, mm_cache_stats)
        self.owner.record(iteration_stats)


class RequestMetrics:
    def __init__(self, membership: Membership, answering: Callable[[], m.Member]) -> None:
        """`answering` returns the worker whose outputs vLLM is recording."""
        self._membership, self._answering = membership, answering
        self._loggers: dict[tuple[str, str], _Logger] = {}
        self.logger = type("Logger", (_AsyncLLMLogger,), {"owner": self})  # for AsyncLLM, which takes a class
        self.own: _Logger | None = None  # the instance of it that AsyncLLM has made

    def record(self, iteration_stats: Any) -> None:
        self._of(self._answering()).record(None, iteration_stats)

    async def collect(self) -> list[Family]:
        """Returns vLLM's request metrics, without the series of workers that have left.

        They are read in a thread, since there may be thousands of series.
        """
        if self.own is None:
            return []
        present = {worker.id for worker in self._membership.members.workers}
        self._loggers = {key: logger for key, logger in self._loggers.items() if key[1] in present}
        for worker in self._membership.ready("decode"):
            self._of(worker)
        return await asyncio.to_thread(_collect, self.own, dict(self._loggers))

    def _of(self, worker: m.Member) -> _Logger:
        assert self.own is not None
        if (key := (worker.role, worker.id)) not in self._loggers:
            self._loggers[key] = _Logger(self.own.vllm_config)
        return self._loggers[key]


def _collect(own: _Logger, loggers: Mapping[tuple[str, str], _Logger]) -> list[Family]:
    families = metrics.collect(own.registry, lambda name: name.startswith(_OF_THE_PROXY))
    for (role, worker_id), logger in loggers.items():
        families += metrics.labelled(metrics.collect(logger.registry, _of_requests), role=role, worker=worker_id)
    return families


def _of_requests(name: str) -> bool:
    return not (name.startswith(_OF_THE_PROXY) or metrics.OF_ENGINES.match(name))
