"""The fleet's store of the traces of ended requests, which keeps them beyond the life of their proxy replica."""

from collections import OrderedDict
from collections.abc import Mapping
from itertools import islice

from ray_epd.actors.fleet import trace_keys

_TRACES_KEPT = 10_000
_TRACE_BYTES_KEPT = 64 << 20


class EndedTraces:
    """Holds each trace as its proxy has encoded it, under a key from `trace_keys`."""

    def __init__(self) -> None:
        self._traces: OrderedDict[str, bytes] = OrderedDict()  # the oldest first
        self._bytes = 0

    def put(self, traces: Mapping[str, bytes]) -> None:
        """Stores these traces, and drops the oldest beyond the limits."""
        for key, trace in traces.items():
            self._bytes += len(trace) - len(self._traces.pop(key, b""))
            self._traces[key] = trace
        while len(self._traces) > _TRACES_KEPT or self._bytes > _TRACE_BYTES_KEPT:
            self._bytes -= len(self._traces.popitem(last=False)[1])

    def find(self, beginnings: tuple[str, ...]) -> list[bytes]:
        """The one trace that `trace_keys.best` picks, or an empty list."""
        return [self._traces[key]] if (key := trace_keys.best(self._traces, beginnings)) else []

    def of_tenant(self, tenant: str | None) -> dict[str, bytes]:
        """One tenant's traces by key, the oldest first. With None, everyone's."""
        return {key: trace for key, trace in self._traces.items() if trace_keys.belongs_to(key, tenant)}

    def newest(self, count: int) -> list[bytes]:
        """The last traces that were stored, the newest first."""
        return list(islice(reversed(self._traces.values()), count))
