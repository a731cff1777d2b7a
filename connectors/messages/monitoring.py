"""What proxies and the fleet ask of any process, to show its state and to route by its load."""

from typing import NamedTuple

from ray_epd.connectors.records import Family, Message, Usage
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


class PoolStatus(Message, frozen=True, kw_only=True):
    bytes_used: int
    bytes_total: int
    leases: int
    kv_bytes_spilled: int = 0  # KV that has waited in the pool because a rank's buffer was full, since the start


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


class Burden(NamedTuple):
    """The load that some jobs put on a worker."""

    tokens: int = 0  # prompt tokens still to be computed
    embeddings: int = 0  # embeddings still to be encoded
    jobs: int = 0  # jobs that are decoding, or soon will be
    context: int = 0  # tokens in those jobs' prompts
    reserved: int = 0  # tokens of KV cache that will be needed by the jobs that have not begun to generate


class Report(Message, frozen=True, kw_only=True):
    """The changes in a cache, and a worker's load. The keys are shortened by `prefix_keys.brief`."""

    held: list[str]  # in the first report all keys that the cache has, and later those that were added
    gone: list[str]  # keys that have left the cache since the last report
    speeds: Speeds = Speeds()
    others: Burden = Burden()  # the load of the jobs that other proxies have open
    cache_used: float = 0.0  # the share of its KV cache that requests hold


class Drain(Message, frozen=True):
    """From the fleet, before it dismisses a worker: first to every proxy, then to that worker.

    Replies: nothing. The call ends when the receiver has no more work for the worker.
    """

    worker: str


class AwaitDeath(Message, frozen=True):
    """From the fleet to a worker, to learn why it ends.

    Replies: Crashed, just before a worker whose engine has failed exits.
    """
