"""How the proxies find and copy the processed media items that a request names by `uuid` alone."""

from typing import NamedTuple

from ray_epd.connectors.records import Address, Message


class FindMedia(Message, frozen=True):
    """Asks which proxy has a processed media item. It goes to the fleet, which passes it on to the proxies.

    Replies: MediaAt, or nothing if no proxy has the item.
    """

    name: bytes  # the item's key in a proxy's cache, or an alias


class AliasMeaning(NamedTuple):
    """The data that an alias stands for."""

    sent_at: float  # by the wall clock
    item: str  # its digest


class MediaAliases(Message, frozen=True):
    """To the fleet, which passes it on to all proxies: clients have sent these aliases with data.

    Replies: nothing, once each proxy has answered or has been silent for too long.
    """

    items: dict[str, AliasMeaning]  # by alias


class MediaAt(Message, frozen=True):
    proxy: Address


class ReadMedia(Message, frozen=True):
    """Reads a processed media item from the proxy that MediaAt names.

    Replies: a Blob, or nothing if the item has been evicted since.
    """

    name: bytes
