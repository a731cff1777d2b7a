"""Calls between a worker and the plugins in its engine, which run in vLLM's scheduler and in each rank.

A plugin dials its worker and introduces itself. From then on, either side calls over that link.
"""

from ray_epd.connectors.layout.prefix_keys import CacheSpec, Page
from ray_epd.connectors.messages.handoff import HeldKV, Rank
from ray_epd.connectors.messages.pool import Extent, Gathered
from ray_epd.connectors.records import Address, Message
from ray_epd.connectors.step_time import Speeds, Work


class Copied(Message, frozen=True, kw_only=True):
    """How a copy of pages ended. Each rank reports its own part, and the worker sums the parts."""

    nbytes: int = 0
    seconds: float = 0.0
    waited: float = 0.0  # the part of `seconds` spent waiting for prefill, a step or another copy
    error: str | None = None
    unsettled: bool = False  # it failed, and may still write to the pages


# KV from prefill. A rank introduces itself with Rank, and offers chunks with Computed; both are in `handoff`.


class Loaded(Copied, frozen=True, kw_only=True):
    """Rank to worker: a load of KV from prefill has succeeded or failed.

    The worker sums the reports of all ranks, and sends the result to the job's proxy.

    Replies: nothing.
    """

    job: str
    transport: str
    tokens: int
    from_spool: bool = False  # only the local copy of prefetched KV into pages; the Prefetch reported the transfer


class Prefetch(Message, frozen=True):
    """Worker to rank: fetch KV before there are pages for it, and keep it while the call is open.

    Replies: Loaded.
    """

    job: str
    kv: HeldKV
    pool: Address  # the pool that holds the KV if the rank's buffer is full


class AwaitJobs(Message, frozen=True):
    """Waits for some jobs. What it waits for depends on the direction.

    Prefill rank to worker: until the jobs have ended. In p2p's `put` mode, this holds up a step until the KV of the
    prompts that have just finished has been sent.

    Worker to decode rank, after a load that is `unsettled`: until the jobs' failed copies can no longer write.

    Replies: nothing. The call ends when the wait is over.
    """

    jobs: tuple[str, ...]


# The time of steps


class Stepped(Message, frozen=True):
    """Scheduler to worker: what some recent steps did, and how many seconds each took.

    Replies: Pace.
    """

    steps: list[tuple[Work, float]]


class Pace(Message, frozen=True):
    speeds: Speeds
    gap: float  # the ITL target in seconds; 0 until a proxy has given one


# Cached prefixes


class JoinPrefixRanks(Message, frozen=True):
    """Rank to worker: introduces a rank that copies pages to and from the pool.

    Replies: RankList, once all ranks of the engine have called.
    """

    rank: Rank
    ranks: int  # in its engine


class CacheShape(Message, frozen=True):
    """Scheduler to worker: how the engine cuts prompts into blocks and names them.

    Replies: nothing.
    """

    spec: CacheSpec


class CacheChanged(Message, frozen=True):
    """Scheduler to worker: the blocks that have entered and left the engine's own cache, by their shortened keys.

    Replies: nothing.
    """

    added: list[str]
    removed: list[str]


class PrefixLoaded(Copied, frozen=True, kw_only=True):
    """Rank to worker: a load of a prefix from the pool has succeeded or failed.

    The worker sums the reports of all ranks, and sends the result to the job's proxy.

    Replies: nothing.
    """

    job: str
    tokens: int
    fetched: Gathered = Gathered()  # the worker adds it


class Save(Message, frozen=True, kw_only=True):
    """Scheduler to worker: put these blocks into the pool. The worker goes on with WritePages and ConfirmSave.

    Replies: nothing.
    """

    id: str
    attempt: str
    pages: list[Page]
    supersedes: list[str]  # the keys of earlier pages that these make useless
    compare_bytes: bool = False


class WritePages(Message, frozen=True):
    """Worker to rank: copy your part of a save's blocks into the pool.

    Replies: Copied.
    """

    save: str
    path: str  # the file that opens the pool
    offsets: list[int | None]  # for each page of the save; None if the pool does not want it
    compare_bytes: bool = False


class ConfirmSave(Message, frozen=True):
    """Worker to scheduler, after the ranks have written. Asks whether the blocks kept their content until now.

    Replies: Confirmed, or nothing if any of the blocks was given to another request.
    """

    save: str


# Embeddings on their way into the model


class Importer(Message, frozen=True):
    """Rank to worker: introduces a rank that feeds embeddings to its model.

    Replies: nothing.
    """

    machine: str  # see `rank_link.machine`; the rank can open the pool if the worker is on the same machine


class FetchEmbeddings(Message, frozen=True):
    """Scheduler to worker: have the ranks import some of the embeddings that the job has borrowed.

    Replies: Imported once every rank has them, or nothing if the job has ended.
    """

    id: str
    job: str
    names: tuple[str, ...]


class Import(Message, frozen=True):
    """Worker to rank: read embeddings from the pool, and keep them until they are used up or the call is closed.

    Replies: Imported.
    """

    id: str  # the id of the FetchEmbeddings
    job: str
    extents: dict[str, Extent]
    opens_pool: bool  # whether the rank can open the pool itself; if not, it asks its worker with ReadEmbedding


class Imported(Message, frozen=True):
    pass


class ReadEmbedding(Message, frozen=True):
    """Rank to worker: read part of an embedding, for a rank that is not on the pool's node.

    Replies: a Blob, or nothing if the job has ended.
    """

    job: str
    name: str
    start: int
    nbytes: int


# Embeddings on their way out


class Exporter(Message, frozen=True):
    """Rank to worker: introduces the one rank of an engine that hands out the embeddings that it computes.

    Replies: nothing.
    """


class Inspect(Message, frozen=True):
    """Worker to rank: asks how much room an embedding needs.

    Replies: its Shape once the device has computed it, or nothing if this rank does not have it.
    """

    name: str


class Export(Message, frozen=True):
    """Worker to rank: write an embedding into the pool. The room must stay reserved until the reply.

    Replies: Exported, or nothing if this rank does not have it.
    """

    name: str
    to: Extent


class Exported(Message, frozen=True):
    pass


class Forget(Message, frozen=True):
    """Worker to rank: let go of embeddings that were kept for an Export.

    Replies: nothing.
    """

    names: tuple[str, ...]
