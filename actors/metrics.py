"""Prometheus samples as they travel between our processes: gathered from workers and pools, and handed to Ray."""

import asyncio
import logging
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import NoReturn

from msgspec.structs import replace
from prometheus_client.registry import CollectorRegistry
from ray.util.metrics import Gauge

from ray_epd.connectors import messages as m
from ray_epd.connectors.records import Family, Sample
from ray_epd.connectors.rpc.wire import Peers

logger = logging.getLogger(__name__)

# The metrics that only an engine knows. The rest of vLLM's describe requests, and come from the proxies.
OF_ENGINES = re.compile(
    r"vllm:(num_requests_|kv_cache|kv_block|(external_)?prefix_cache|prompt_tokens_cached_by_source|spec_decode"
    r"|cache_config|lora|engine_sleep|estimated_|nixl)"
)
_EXPORT_PERIOD_S = 5.0  # Ray forgets a gauge that is not set again


def collect(registry: CollectorRegistry, wanted: Callable[[str], object] = bool) -> list[Family]:
    """The registry's metrics whose names pass `wanted`, without the `_created` timestamps."""

    def samples(found: Iterable[tuple[str, dict[str, str], float]]) -> list[Sample]:
        return [Sample(name, labels, value) for name, labels, value in found if not name.endswith("_created")]

    metrics = (metric for metric in registry.collect() if wanted(metric.name))
    return [Family(f.name, f.type, f.documentation, samples(s[:3] for s in f.samples)) for f in metrics]


def labelled(families: Iterable[Family], **labels: str) -> list[Family]:
    return [replace(f, samples=[replace(s, labels=s.labels | labels) for s in f.samples]) for f in families]


def single(name: str, meaning: str, value: float, labels: Mapping[str, str] = {}) -> Family:
    """A family with one sample: a counter if the name ends in `_total`, else a gauge."""
    kind = "counter" if name.endswith("_total") else "gauge"
    return Family(name.removesuffix("_total"), kind, meaning, [Sample(name, dict(labels), float(value))])


def of_state(state: str) -> Family:
    return single("epd:state", "1 for the state that the fleet is in.", 1, {"state": state})


async def of_fleet(members: m.Members, peers: Peers) -> list[Family]:
    """Asks every worker and pool for its metrics, and counts the workers. Any that does not answer is left out."""

    async def worker(member: m.Member) -> list[Family]:
        answer = await peers.ask(member.address, m.GetMetrics())
        return labelled(answer.families, role=member.role, worker=member.id) if isinstance(answer, m.Metrics) else []

    async def pool(connector: m.ConnectorInfo) -> list[Family]:
        if not isinstance(pool := await peers.ask(connector.address, m.GetStatus()), m.PoolStatus):
            return []
        figures = [
            single("epd:pool_used_bytes", "Embeddings, prefixes and KV in a node's pool.", pool.bytes_used),
            single("epd:pool_size_bytes", "The size of a node's pool.", pool.bytes_total),
            single("epd:pool_leases", "Leases on a node's pool.", pool.leases),
        ]
        if disk := pool.disk:
            figures += [
                single(
                    "epd:disk_up", "1 if a node's disk cache is in use, and 0 if it has failed.", disk.state == "ready"
                ),
                single("epd:disk_used_bytes", "What a node's disk cache takes.", disk.bytes_used),
                single("epd:disk_size_bytes", "The most that it may take.", disk.bytes_total),
                single("epd:disk_read_bytes_total", "Bytes read from it.", disk.bytes_read),
                single("epd:disk_written_bytes_total", "Bytes written to it.", disk.bytes_written),
                single("epd:disk_damaged_total", "Damaged entries and files that were found in it.", disk.damaged),
                single("epd:disk_late_reads_total", "Reads that were given up.", disk.late_reads),
                single("epd:disk_skipped_writes_total", "Entries that it could not write.", disk.skipped_writes),
            ]
        return labelled(figures, node=connector.node)

    counts = Counter((member.role, member.state) for member in members.workers)
    families = [single("epd:workers", "Workers.", n, {"role": r, "state": s}) for (r, s), n in counts.items()]
    families.append(of_state(members.state))
    for kind, failure, count in members.event_counts:
        labels = {"kind": kind, "failure": str(failure).lower()}
        families.append(single("epd:events_total", "Starts, deaths, updates and the like.", count, labels))
    parts = await asyncio.gather(*map(worker, members.workers), *map(pool, members.connectors))
    return families + [family for part in parts for family in part]


async def export_to_ray(gather: Callable[[], Awaitable[list[Family]]], application: str) -> NoReturn:
    """Copies our metrics and vLLM's from `gather` into Ray's, every few seconds.

    Every sample, a histogram's buckets included, becomes a Ray gauge named after it. So the queries for /metrics also
    work on Ray's endpoint, and recording a token costs no call into Ray.
    """
    gauges: dict[tuple[str, ...], Gauge] = {}

    def export(families: list[Family]) -> None:
        for family in labelled(families, application=application):
            if not family.name.startswith(("vllm:", "epd:")):
                continue
            for sample in family.samples:
                if (key := (sample.name, *sample.labels)) not in gauges:
                    gauges[key] = Gauge(sample.name.replace(":", "_"), family.meaning, key[1:])
                gauges[key].set(sample.value, sample.labels)

    while True:
        await asyncio.sleep(_EXPORT_PERIOD_S)
        try:
            await asyncio.to_thread(export, await gather())
        except Exception:  # serving goes on without them
            logger.exception("Metrics were not handed to Ray")
