"""What proxies and the fleet ask of any process, to show its state and its traces, and to route by its load."""

from typing import Literal, NamedTuple

import msgspec

from ray_epd.connectors.records import Family, Message, Record, Usage
from ray_epd.connectors.step_time import Speeds


class GetStatus(Message, frozen=True):
    """Asks for a process's status. To a worker or a connector, it also serves as a liveness check.

    The fleet answers with the replies of all proxies.

    Replies: WorkerStatus from a worker, PoolStatus from a connector, and LastVerdicts from a proxy or the fleet.
    """


class LastVerdicts(Message, frozen=True):
    """What each proxy replica has last named as the bottleneck. The fleet only gathers these, and reads none."""

    encoded: list[bytes]


class WorkerStatus(Message, frozen=True, kw_only=True):
    running: int
    waiting: int
    kv_blocks_held: int
    kv_blocks_total: int = 0
    usage: Usage = Usage()


DiskState = Literal["starting", "ready", "failed"]


class DiskStatus(Record, frozen=True, kw_only=True):
    """docs/api.md describes the fields. The counts are since the connector's start."""

    state: DiskState
    error: str | None
    bytes_used: int
    bytes_total: int
    entries: int
    bytes_read: int
    bytes_written: int
    read_bytes_per_s: int | None
    damaged: int
    late_reads: int
    skipped_writes: int


class PoolStatus(Message, frozen=True, kw_only=True):
    bytes_used: int
    bytes_total: int
    leases: int
    kv_bytes_spilled: int = 0  # KV that has waited in the pool because a rank's buffer was full, since the start
    disk: DiskStatus | None = None


class GetMetrics(Message, frozen=True):
    """Asks for Prometheus metrics. A worker or a proxy returns its own, and the fleet those of all proxies.

    Replies: Metrics.
    """


class Metrics(Message, frozen=True):
    families: list[Family]


class GetSpeeds(Message, frozen=True):
    """Asks a worker for its measured speeds, for `epd profile`.

    Replies: Measured.
    """


class Measured(Message, frozen=True):
    speeds: Speeds
    unhindered: Speeds  # as if it had its device or cores to itself
    chunk: int  # the most tokens in one step
    cores: int  # of its machine


class Follow(Message, frozen=True):
    """From a proxy to a worker or a connector, to keep its view of their caches and load current.

    Replies: a Report at once, and another after each change, until the call is closed.
    """


class FollowDisk(Message, frozen=True):
    """Like Follow, to a connector that has a disk cache, for the keys that its disk or its pool has.

    Replies: a Report at once, and another after each change, until the call is closed.
    """


class DiskSpeed(NamedTuple):
    byte_s: float = 0.0  # the seconds to read a byte
    backlog_s: float = 0.0  # the seconds of reads that are under way


class Burden(NamedTuple):
    """The load that some jobs put on a worker."""

    tokens: int = 0  # prompt tokens still to be computed
    embeddings: int = 0  # embeddings still to be encoded
    jobs: int = 0  # jobs that are decoding, or soon will be
    context: int = 0  # tokens in those jobs' prompts
    reserved: int = 0  # tokens of KV cache that will be needed by the jobs that have not begun to generate
    pairs: int = 0  # attention pairs of `tokens`
    late_ms: int = 0  # the work of the prompts that miss their TTFT target anyway, and that others therefore overtake


class Report(Message, frozen=True, kw_only=True):
    """The changes in a cache, and a worker's load. The keys are shortened by `prefix_keys.brief`."""

    held: list[str]  # keys that the cache has: at first all, a few thousand at a time, and later those that were added
    gone: list[str]  # keys that have left the cache since the last report
    speeds: Speeds = Speeds()
    others: Burden = Burden()  # the load of the jobs that other proxies have open
    cache_used: float = 0.0  # the share of its KV cache that requests hold
    disk: DiskSpeed = DiskSpeed()


class Drain(Message, frozen=True):
    """From the fleet, before it dismisses a worker: first to every proxy, then to that worker.

    Replies: nothing. The call ends when the receiver has no more work for the worker.
    """

    worker: str


class AwaitDeath(Message, frozen=True):
    """From the fleet to a worker, to learn why it ends.

    Replies: Crashed, just before a worker whose engine has failed exits.
    """


# Traces


class PutTraces(Message, frozen=True):
    """Gives the fleet the traces of requests that have ended, so that they outlive their proxy.

    Replies: nothing.
    """

    traces: dict[str, bytes]  # JSON, by key


class GetTrace(Message, frozen=True):
    """Looks up a request's trace. A proxy returns its best match, and the fleet its own match and each proxy's.

    Replies: Recent.
    """

    ids: tuple[str, ...]  # prefixes of trace keys, the preferred one first


class GetRecent(Message, frozen=True):
    """To a proxy for its latest traces, or to the fleet for those of all proxies.

    Replies: Recent.
    """

    text: str = ""  # with `text` or `outcome` it is a search, which covers all stored traces
    outcome: str = ""
    tenant: str | None = None  # only the traces of this API key; None for everyone's

    def candidates(self, traces: dict[str, bytes]) -> list[bytes]:
        """Returns the last 500 of the fleet's traces that may match a search. The asking proxy filters them exactly."""
        if not self.text and not self.outcome:
            return []
        text = msgspec.json.encode(self.text)[1:-1]
        outcome = f'"outcome":"{self.outcome}'.encode()
        return [trace for trace in traces.values() if text in trace and outcome in trace][-500:]


class GetEnded(Message, frozen=True):
    """To the fleet, for the traces of the requests that have ended last. It asks no proxy, so none can delay it.

    Replies: Recent.
    """

    count: int


class Recent(Message, frozen=True):
    traces: list[bytes]
