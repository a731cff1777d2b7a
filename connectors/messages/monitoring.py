"""What proxies and the fleet ask of any process, to show its state and to route by its load."""

from ray_epd.connectors.records import Family, Message, Speeds, Usage


class GetStatus(Message, frozen=True):
    """To a worker or a connector. Also serves as a sign of life.

    Replies: WorkerStatus or PoolStatus.
    """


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
    """To a worker or a proxy for its own, or to the fleet for those of all proxies.

    Replies: Metrics.
    """


class Metrics(Message, frozen=True):
    families: list[Family]


class Follow(Message, frozen=True):
    """From a proxy to a worker or a connector, to keep its picture of their caches and load current.

    Replies: a Report at once, and another after each change, until the call is closed.
    """


class Report(Message, frozen=True, kw_only=True):
    held: list[str]  # brief keys; in the first report all that the cache has, and later those that have come
    gone: list[str]  # brief keys that have left the cache since the last report
    speeds: Speeds = Speeds()
    tokens: int = 0  # of prompts that other proxies have sent and that are still to be computed
    jobs: int = 0  # that other proxies have open


class Drain(Message, frozen=True):
    """From the fleet, before it dismisses a worker: first to every proxy, then to that worker.

    Replies: nothing. The call ends when the receiver has no more work for the worker.
    """

    worker: str
