"""How a prompt's KV gets from prefill to decode: where it lies, and what decode's ranks ask of the prefill worker.

A decode rank calls GetRanks once for each prefill worker. For each prompt it then reads the pages, and calls Confirm.
If the prompt is still being computed, it learns from AwaitKV which pages it can read already.
"""

from typing import Any

from ray_epd.connectors.layout.layout import Layout, Tables
from ray_epd.connectors.records import Address, Message


class Prefilled(Message, frozen=True, kw_only=True):
    """The result of a prefill job, which is sent as a HeldKV or a StockKV. The figures are for the client's `usage`."""

    cached_tokens: int = 0  # tokens that prefill found in a cache
    cacheable_tokens: int = 0  # the cached tokens, plus those that prefill has added to its cache


class HeldKV(Prefilled, frozen=True, kw_only=True):
    """A whole prompt's pages, which the worker keeps while its prefill job is open."""

    worker: Address
    job: str
    tokens: int
    tables: Tables  # the pages of each of vLLM's cache groups, in the order of the tokens
    preemptions: int = 0  # how often the job was preempted, which invalidates pages read earlier
    compare_bytes: bool = False  # decode must compare what has arrived with the source, by Checksum


class PendingKV(Message, frozen=True, kw_only=True):
    """A prompt that prefill is still computing. AwaitKV gives its pages."""

    worker: Address
    job: str
    tokens: int
    compare_bytes: bool = False


class StockKV(Prefilled, frozen=True, kw_only=True):
    """A prompt's pages as a stock vLLM KV connector holds them. Only `actors/engine/handoff.py` reads `params`."""

    params: dict[str, Any]


ReadableKV = HeldKV | PendingKV  # what our own ranks can load
AnyKV = Prefilled | HeldKV | StockKV | PendingKV  # msgspec decodes only the classes that a union names


class GetRanks(Message, frozen=True):
    """Asks how the engine's ranks lay their caches out, and where they can be read.

    Replies: RankList.
    """


class Rank(Message, frozen=True):
    """One process of an engine. As a call, it introduces that rank's KV plugin to its own worker.

    Replies: nothing.
    """

    layout: Layout
    endpoint: str  # what a transport needs to read its memory


class RankList(Message, frozen=True):
    ranks: tuple[Rank, ...]


class AwaitKV(Message, frozen=True):
    """Follows a prefill job that is running.

    Replies: Computed after each chunk, and then HeldKV. If the job has been closed, the call ends with no HeldKV.
    """

    job: str


class Computed(Message, frozen=True, kw_only=True):
    """The part of a prompt that a running prefill has computed. Pages read from it are invalid after a preemption.

    Each prefill rank sends it to its worker as a call. The worker passes on the progress that every rank has reached.

    Replies: nothing.
    """

    job: str
    tokens: int  # computed so far
    total: int
    tables: Tables  # the pages that can be read now; a cache group whose pages may still change has none
    preemptions: int


class Checksum(Message, frozen=True, kw_only=True):
    """Asks for the CRC-32 of pieces of one rank's cache, in this order. The worker passes it on to that rank.

    Replies: Checksummed.
    """

    endpoint: str  # the rank's
    addresses: bytes  # an array of int64, like `sizes`
    sizes: bytes


class Checksummed(Message, frozen=True):
    crc: int


class Confirm(Message, frozen=True):
    """Asks, after a copy, whether the job has held its pages until now. If not, the copy must not be used.

    Replies: Confirmed, or nothing if the job has released its pages.
    """

    job: str


class Confirmed(Message, frozen=True):
    pass
