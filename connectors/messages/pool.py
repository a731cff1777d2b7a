"""Calls to a connector, about the pool of its node. `connectors/pool/server.py` answers them.

A call keeps its lease, reservation or lock until it is closed.
"""

from typing import NamedTuple

from ray_epd.connectors.records import Address, Message, Shape

NO_ROOM = "the pool had no room for what the disk has; raise `transfer.pool_size`"


class Extent(Message, frozen=True, kw_only=True):
    """Where an entry lies in a pool. It is valid only while the call that returned it is open."""

    path: str  # the file through which processes on the pool's node open its memory
    offset: int
    shape: Shape
    endpoint: str | None = None  # other nodes read the entry through Mooncake, at this endpoint and `address`
    address: int = 0


class Gathered(NamedTuple):
    """What a pool had to get from elsewhere for a lease."""

    remote_bytes: int = 0  # from another node
    disk_bytes: int = 0  # from a disk; those from another node's disk count in both
    disk_s: float = 0.0
    error: str | None = None  # why entries that a disk had are missing

    def plus(self, other: "Gathered") -> "Gathered":
        remote, disk = self.remote_bytes + other.remote_bytes, self.disk_bytes + other.disk_bytes
        return Gathered(remote, disk, self.disk_s + other.disk_s, self.error or other.error)


class Extents(Message, frozen=True):
    found: dict[str, Extent]  # by key
    fetched: Gathered = Gathered()


class Blob(Message, frozen=True):
    data: bytes


class Lease(Message, frozen=True):
    """Keeps entries from being moved or evicted. Those that the pool lacks are first fetched from a disk or `source`.

    Replies: Extents of the keys that were found or fetched.
    """

    keys: tuple[str, ...]
    user: str  # the attempt, so that its several leases count as one use of an entry
    source: Address | None = None
    reads_disk: bool = False  # whether a pool that lacks entries looks on its disk


class Read(Message, frozen=True):
    """Reads an entry's bytes, for another node's connector that cannot use Mooncake. The caller must hold a Lease.

    Replies: a Blob, or nothing if the pool lacks the entry.
    """

    key: str


class GetChecksums(Message, frozen=True):
    """For `epd verify`, which checks that the entries that one pool has fetched from another equal their source.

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
    optional: bool = False  # nobody waits for these entries, so they evict only entries that are worth less


class Commit(Message, frozen=True):
    """Publishes the entries that were written into reserved room, which lets other callers find and lease them.

    They stay leased until the Reserve call closes. If that call has closed already, the Commit is ignored.

    Replies: nothing.
    """

    ticket: str
    supersedes: tuple[str, ...] = ()  # entries that are not worth keeping any more


class Claim(Message, frozen=True):
    """Takes the lock for encoding a media item, so that two requests do not both have it encoded.

    Replies: Claimed, once no earlier Claim on the key is open.
    """

    key: str


class Claimed(Message, frozen=True):
    pool: Address | None  # the pool named by the last Announce of this key, if there was one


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
