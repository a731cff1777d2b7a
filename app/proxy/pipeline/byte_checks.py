"""Byte-for-byte checks of every copy that `epd verify` causes, since logprobs may not reveal a corrupt page."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from msgspec.structs import replace

from ray_epd.app.proxy.pipeline.errors import UnservableError
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import CallError, expect


def comparing_bytes(job: m.Job) -> m.Job:
    """Returns the job with flags that make the worker compare each hand-off, load and save with its source.

    A hand-off through one of vLLM's stock connectors cannot be compared, since those give us no memory addresses.
    """
    kv = replace(job.kv, compare_bytes=True) if isinstance(job.kv, m.ReadableKV) else job.kv
    return replace(job, kv=kv, compare_bytes=True)


async def compare_fetches(membership: Membership, jobs: Iterable[m.Job], pool_key: Callable[[str], str]) -> None:
    """Raises UnservableError if a page or embedding that a job's pool has fetched differs from its source.

    `pool_key` gives the key of a media item's embedding.
    """

    async def checksums(pool: m.Address, keys: tuple[str, ...]) -> dict[str, int]:
        with suppress(CallError):  # a pool that has died since holds nothing
            return expect(m.Checksums, await membership.peers.call(pool, m.GetChecksums(keys))).found
        return {}

    for job in jobs:
        fetches = [(job.pages_at, job.pages), *((pool, (pool_key(item),)) for item, pool in job.borrow.items())]
        for source, keys in fetches:
            if source and job.pool and source != job.pool:
                theirs, ours = await checksums(source, keys), await checksums(job.pool, keys)
                if any(ours[key] != theirs[key] for key in ours.keys() & theirs.keys()):
                    raise UnservableError(
                        f"the bytes that arrived in the pool on {job.pool.host} differ from those on {source.host}"
                    )
