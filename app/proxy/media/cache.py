"""Lets a request name an item by its `uuid` or hash alone, whichever proxy replica was sent the data.

Each replica has vLLM's cache of processed items, and beside it our table of *aliases*, which are the clients' own names
for those items. A replica that lacks an item or an alias asks the fleet which replica has it, and copies it from there.
Items and aliases are named by digests that include the request's namespace, so a request cannot reach those of another
namespace.
"""

import asyncio
import pickle
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from math import inf, nextafter
from typing import Any, TypeVar

from ray import cloudpickle

from ray_epd.app.proxy.admission.request_budget import RefusedError, current_exchange
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.connectors import messages as m
from ray_epd.connectors.alias_table import AliasTable
from ray_epd.connectors.messages.media import AliasMeaning
from ray_epd.connectors.rpc.background import Background
from ray_epd.connectors.rpc.wire import ASK_TIMEOUT_S, Caller, CallError, UnknownMessageError, dial, expect, listen

_READ_TIMEOUT_S = 60.0  # the other replica may first have to process other media
_COPIES_OF_AN_ITEM = 3  # copies in memory while an item is fetched: as received, as a message, and unpickled
_ALIASES_KEPT = 100_000  # the size of the LRU table of aliases, about 30 MB
_RETRY_S = 0.25  # the delay between attempts to send new aliases to a fleet that is unreachable
T = TypeVar("T")


def reserve(nbytes: int) -> None:
    """Reserves memory for the current request.

    A refusal is raised as vLLM's GracefulHTTPError, since vLLM would answer our RefusedError with a 500.
    """
    from vllm.exceptions import GracefulHTTPError  # the proxy imports this module before vLLM

    try:
        if exchange := current_exchange.get(None):
            exchange.reserve(nbytes)
    except RefusedError as refusal:
        raise GracefulHTTPError(str(refusal), refusal.status) from None


class Aliases:
    """Maps a client's own name for a media item to the data that was last sent with that name.

    Such a name is a `uuid`, or the hash in a rendered request. Its *alias* is its digest within the namespace, and the
    alias's *meaning* is the item that it points to, with the time at which that was sent. Items are cached by their
    content, so a name that is reused for other data cannot bring back the earlier item. The fleet broadcasts each new
    meaning to every replica.
    """

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._unpublished: set[str] = set()  # aliases whose new meaning the fleet has not confirmed
        self._background = Background()
        self._retry_task: asyncio.Task[None] | None = None
        self._table = AliasTable(_ALIASES_KEPT)
        self._lock = threading.RLock()  # the processor's thread recalls aliases too

    def meaning(self, alias: str) -> AliasMeaning | None:
        with self._lock:
            return self._table.use(alias)

    def recall(self, alias: str) -> str | None:
        """Returns the name of the item that the alias points to, or None if this replica does not know the alias."""
        return meaning.item if (meaning := self.meaning(alias)) else None

    async def assign(self, aliases: Mapping[str, str]) -> None:
        """Records which item a request has sent with each alias, and has the fleet broadcast that to all replicas.

        An unchanged alias is broadcast too, since another replica may have received other data for it that we have not
        heard of yet. The call waits for the broadcast only if an alias used to point to another item, because the other
        replicas would use that stale item until they get the update.
        """
        news, replaces = {}, False
        for alias, item in aliases.items():
            known = self.meaning(alias) or AliasMeaning(0.0, item)
            # The new timestamp must be later than the old one, even if that came from a node whose clock is ahead.
            news[alias] = AliasMeaning(max(time.time(), nextafter(known.sent_at, inf)), item)
            replaces |= known.item != item
        self.learn(news)
        if news:
            telling = self._background.start(self._publish(news))
            if replaces:
                await asyncio.wait([telling], timeout=ASK_TIMEOUT_S)

    def learn(self, meanings: Mapping[str, AliasMeaning]) -> None:
        """Stores each alias's meaning, unless this replica already knows a more recent one."""
        with self._lock:
            self._table.merge(meanings)

    async def _publish(self, news: dict[str, AliasMeaning]) -> None:
        try:
            await self._membership.tell_fleet(m.MediaAliases(news))
        except CallError:
            self._unpublished.update(news)
            if self._retry_task is None or self._retry_task.done():
                self._retry_task = asyncio.create_task(self._retry_publishing())

    async def _retry_publishing(self) -> None:
        """Keeps sending the unconfirmed aliases to the fleet until it answers.

        The fleet needs them even if they are late, since it hands its table of aliases to each replica that joins.
        """
        while self._unpublished:
            await asyncio.sleep(_RETRY_S)
            with self._lock:
                known, unpublished, self._unpublished = self._table.meanings, self._unpublished, set()
                news = {alias: known[alias] for alias in unpublished if alias in known}
            await self._publish(news)


class MediaCache:
    """This replica's processor cache, shared with the other replicas. Every lookup misses until `attach` is called."""

    def __init__(self, membership: Membership, host: str) -> None:
        """Other replicas reach this one at `host`."""
        self._membership, self._host = membership, host
        self._cache: Any = None
        self.aliases = Aliases(membership)

    async def attach(self, renderer: Any, api: str) -> None:
        """Starts to serve cached items to the other replicas. Does nothing if vLLM's processor cache is off.

        `api` is the digest from `digests.api`. Only replicas with the same digest share items, because during a rollout
        another replica may process the same data differently.
        """
        self._api = api
        if renderer.mm_processor_cache is None:
            return
        self._address = await listen(self._host, self._serve_peer)
        self._cache, self._thread = renderer.mm_processor_cache, renderer._mm_executor

    def whereabouts(self, name: bytes) -> m.MediaAt | None:
        """Answers the fleet's FindMedia: where to read the item or alias if this replica has it, or else None."""
        api, _, own_name = name.decode().partition("/")
        return m.MediaAt(self._address) if self._has(own_name) and api == self._api else None

    async def borrow(self, names: Iterable[str]) -> bool:
        """Copies from other replicas the items and aliases that this one lacks. Returns False if any is not found."""
        if self._cache is None:
            return False
        for name in names:
            if not self._has(name):
                if (pickled := await self._read(name)) is None:
                    return False
                reserve(_COPIES_OF_AN_ITEM * len(pickled))
                await self._on_processor_thread(self._store, name, pickled)
        return True

    async def item(self, name: str) -> Any:
        """Returns the processed item from this replica or another, or None if no replica has it."""
        return await self._on_processor_thread(self._item, name) if await self.borrow([name]) else None

    async def kept_item(self, alias: str) -> Any:
        """Returns the item that `keep` last stored under this alias on any replica, or None if no replica has it."""
        name = self.aliases.recall(alias) if await self.borrow([alias]) else None
        return await self.item(name) if name else None

    async def keep(self, alias: str, name: str, item: Any) -> None:
        """Caches an item that a client sent already processed. `name` must be a digest of its content."""
        if self._cache is not None:
            await self._on_processor_thread(self._cache.get_and_update_item, (item, []), name)
            await self.aliases.assign({alias: name})

    def _item(self, name: str) -> Any:
        return self._cache.get_and_update_item(None, name)[0] if self._cache.is_cached_item(name) else None

    def _has(self, name: str) -> bool:
        return self._cache is not None and bool(self._cache.is_cached_item(name) or self.aliases.recall(name))

    async def _read(self, name: str) -> bytes | None:
        """Returns the pickled item or alias from whichever replica has it, or None."""
        found = await self._membership.ask_fleet(m.FindMedia(f"{self._api}/{name}".encode()))
        if not isinstance(found, m.MediaAt):
            return None
        try:
            with closing(await dial(found.proxy)) as link:
                return expect(m.Blob, await link.call(m.ReadMedia(name.encode()), _READ_TIMEOUT_S)).data
        except CallError:  # the replica has died, or its cache has dropped the item
            return None

    async def _serve_peer(self, message: m.Message, _: Caller) -> m.Message | None:
        if isinstance(message, m.ReadMedia):
            return await self._on_processor_thread(self._pickled, message.name.decode())
        raise UnknownMessageError(message)

    def _pickled(self, name: str) -> m.Blob | None:
        """Returns the pickled item or alias, or None if it is not here.

        A cached item holds functions of the processor, which only cloudpickle can serialize.
        """
        if self._cache.is_cached_item(name):
            return m.Blob(cloudpickle.dumps(self._cache.get_and_update_item(None, name)))
        return m.Blob(pickle.dumps(meaning)) if (meaning := self.aliases.meaning(name)) else None

    def _store(self, name: str, pickled: bytes) -> None:
        if isinstance(lent := pickle.loads(pickled), AliasMeaning):
            self.aliases.learn({name: lent})
        else:
            self._cache.get_and_update_item(lent, name)

    async def _on_processor_thread(self, work: Callable[..., T], *args: Any) -> T:
        """Runs `work` on the thread of vLLM's processor, the only one that may change the cache."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *args)
