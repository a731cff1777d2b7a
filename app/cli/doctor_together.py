"""The part of `epd doctor` that checks what several applications share: memory, disks and a gateway."""

import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import combinations
from pathlib import Path

from ray_epd.app.cli.findings import OK, PROBLEM, WARNING, Finding
from ray_epd.app.client.remote import keys_of
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.file import ServeFile
from ray_epd.configs.platform.applications import entries, is_gateway, name_of
from ray_epd.configs.platform.gateway import parse_gateway
from ray_epd.configs.schema import Config

_GIB = 1 << 30


def pools(applications: Sequence[ServeFile], reserved_bytes: float, node_bytes: float) -> Finding:
    """Says whether a node's memory holds a pool of each application, beside what CPU workers reserve there.

    It is only a warning, since a pool takes memory as it fills, and not every node has workers of each application.
    """
    need = sum(served.config.transfer.pool_size for served in applications)
    seen = f"the pools take up to {_gib(need)} on a node that has workers of each application"
    seen += f", and the workers reserve {_gib(reserved_bytes)}" if reserved_bytes else ""
    if need + reserved_bytes <= node_bytes:
        return Finding(OK, "memory", seen)
    return Finding(WARNING, "memory", f"{seen}; a node has {_gib(node_bytes)}", "lower `transfer.pool_size`")


def cpu_caches(cache_bytes: Mapping[str, int], total_bytes: int, free_bytes: int) -> Iterator[Finding]:
    """Checks that this machine holds the KV caches of the CPU workers, whose sizes are given by application."""
    need, remedy = sum(cache_bytes.values()), "lower `kv_cache_memory_bytes` or `replicas`"
    whose = f"the KV caches of {' and '.join(cache_bytes)}" if len(cache_bytes) > 1 else "the workers' KV caches"
    seen = f"{whose} take {_gib(need)} together, and this machine has"
    if need > total_bytes:
        yield Finding(PROBLEM, "memory", f"{seen} {_gib(total_bytes)}", remedy)
    elif need > free_bytes:
        yield Finding(WARNING, "memory", f"{seen} only {_gib(free_bytes)} free now", remedy)


def disk_caches(applications: Sequence[ServeFile], is_local: bool) -> Iterator[Finding]:
    """Adds up the disk caches: by file system if the workers will run on this machine, and otherwise by path."""
    sizes: Counter[Path] = Counter()
    for served in applications:
        if disk := served.config.disk_cache:
            sizes[_mount_of(disk.path) if is_local else Path(disk.path)] += disk.size
    for place, size in sizes.items():
        seen = f"the disk caches take up to {_gib(size)} in {place}"
        if is_local and size > (total := shutil.disk_usage(place).total):
            yield Finding(WARNING, "disk", f"{seen}, which holds {_gib(total)}", "lower `disk_cache.size`")
        else:
            yield Finding(OK, "disk", seen)


def _mount_of(path: str) -> Path:
    folder = Path(path).expanduser()
    with suppress(OSError):  # a folder on the way is closed to this user
        folder = folder.resolve()
        return next(place for place in (folder, *folder.parents) if place.is_mount())
    return Path("/")


def gateways(applications: Sequence[ServeFile]) -> Iterator[Finding]:
    """Checks the canaries of each gateway in the file. Reading the file has found a gateway's other mistakes."""
    by_name = {served.name: served for served in applications}
    for gateway in filter(is_gateway, entries(applications[0].serve)):
        with suppress(DeploymentError):
            shares = parse_gateway(gateway.get("args") or {}).applications
            if shares.keys() <= by_name.keys():
                yield from _canaries(name_of(gateway), shares, by_name)


def _canaries(gateway: str, shares: Mapping[str, float], by_name: Mapping[str, ServeFile]) -> Iterator[Finding]:
    models = {name: _model_names(by_name[name].config) for name in shares}
    pairs = [(one, other) for one, other in combinations(shares, 2) if models[one] & models[other]]
    yield Finding(OK, "gateway", f"{gateway} serves {', '.join(sorted(set().union(*models.values())))}")
    for name, share in shares.items():
        if share != 1 and not any(name in pair for pair in pairs):
            seen = f"{name} has a share of {share:g}, but no other application of {gateway} serves its model's name"
            yield Finding(WARNING, "gateway", seen, "give both sides of a canary one `engine.served_model_name`")
    for one, other in pairs:
        if set(keys_of(by_name[one])) != set(keys_of(by_name[other])):
            seen = f"{one} and {other} share a model's traffic but not their keys, so some requests would get a 401"
            yield Finding(WARNING, "gateway", seen, "give both the same keys")


def _model_names(config: Config) -> set[str]:
    names = config.engine_of("decode").get("served_model_name") or config.model
    return set(map(str, names if isinstance(names, list) else [names]))


def _gib(size: float) -> str:
    return f"{size / _GIB:,.1f} GiB"
