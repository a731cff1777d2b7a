"""Calls to a connector, about the pool of its node. `connectors/pool/server.py` answers them.

Whatever such a call holds, it holds until the call is closed.
"""

from ray_epd.connectors.records import Address, Message, Shape


class Extent(Message, frozen=True, kw_only=True):
    """Where an entry lies in a pool. It is good only while the call that returned it is open."""

    path: str  # opens the pool's memory on its own node
    offset: int
    shape: Shape
    endpoint: str | None = None  # with `address`, reads it from another node through Mooncake
    address: int = 0


class Extents(Message, frozen=True):
    found: dict[str, Extent]  # by key
    fetched: int = 0  # bytes that came from another node


class Blob(Message, frozen=True):
    data: bytes


class Lease(Message, frozen=True):
    """Keeps entries from being moved or evicted. Those that the pool lacks are first fetched from `source`, if given.

    Replies: Extents of the keys that could be had.
    """

    keys: tuple[str, ...]
    user: str  # the attempt, so that its several leases count as one use of an entry
    source: Address | None = None


class Read(Message, frozen=True):
    """From another node's connector that has no Mooncake. It must hold a Lease on the key.

    Replies: a Blob, or nothing if the pool lacks the entry.
    """

    key: str


class GetChecksums(Message, frozen=True):
    """For `epd verify`, which compares what one pool has fetched from another.

    Replies: Checksums.
    """

    keys: tuple[str, ...]


class Checksums(Message, frozen=True):
    found: dict[str, int]  # the CRC-32 of each entry that the pool has


class Reserve(Message, frozen=True):
    """Sets room aside for new entries. Nobody else sees them unless the ticket is committed before the call closes.

    Replies: Extents of the entries for which there is room.
    """

    ticket: str
    shapes: dict[str, Shape]
    user: str
    optional: bool = False  # nobody waits for them, so they displace only what is worth less


class Commit(Message, frozen=True):
    """Publishes what was written into reserved room, which stays leased to the Reserve. A late ticket is ignored.

    Replies: nothing.
    """

    ticket: str
    supersedes: tuple[str, ...] = ()  # entries that are not worth keeping any more


class Claim(Message, frozen=True):
    """Takes the lock for encoding a media item, so that no two proxies have the same embedding computed.

    Replies: Claimed, once no earlier Claim on the key is open.
    """

    key: str


class Claimed(Message, frozen=True):
    pool: Address | None  # where the key was last announced


class Announce(Message, frozen=True):
    """Tells those who wait in a Claim which pool has the embedding now.

    Replies: nothing.
    """

    key: str
    pool: Address


class Credit(Message, frozen=True):
    """From a decode rank: asks for room for KV that arrives before the engine has allocated pages for it.

    Replies: Granted if the rank may use its own buffer, or else an Extent of the pool, or nothing if that is full too.
    """

    buffer: str  # names the rank's buffer
    capacity: int  # the limit on all bytes granted to this buffer, these included; 0 if they do not fit in it
    nbytes: int


class Granted(Message, frozen=True):
    pass
