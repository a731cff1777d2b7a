"""Lets a request name an item by its `uuid` or hash alone, whichever proxy replica was sent the data.

vLLM keeps processed items in a cache of each process, and we keep the aliases of those items beside it. A replica that
lacks an item or an alias asks the fleet which other has it, and copies it from there. The names of both are digests
within a namespace, so a request can only ask for those of its own.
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
from ray_epd.connectors.messages.fleet import AliasMeaning
from ray_epd.connectors.rpc.background import Background
from ray_epd.connectors.rpc.wire import ASK_TIMEOUT_S, Caller, CallError, UnknownMessageError, dial, expect, listen

_READ_TIMEOUT_S = 60.0  # the other replica may first have to process other media
_COPIES_OF_AN_ITEM = 3  # as received, as a message, and unpickled
_ALIASES_KEPT = 100_000  # about 30 MB; the least recently used goes first
_RETRY_S = 0.25  # between tries to tell a fleet that is away
T = TypeVar("T")


def reserve(nbytes: int) -> None:
    """Reserves memory for the current request. A refusal is raised as vLLM's error, as ours would become a 500."""
    from vllm.exceptions import GracefulHTTPError  # the proxy imports this module before vLLM

    try:
        if exchange := current_exchange.get(None):
            exchange.reserve(nbytes)
    except RefusedError as refusal:
        raise GracefulHTTPError(str(refusal), refusal.status) from None


class Aliases:
    """Which item a client's own name for it stands for: the data that the name was last sent with.

    Such a name is a `uuid`, or the hash in a rendered request, and its *alias* is its digest within the namespace.
    Items are cached by their content, so a name that is used again for other data cannot bring back the earlier item.
    The fleet tells every replica of each new meaning.
    """

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._untold: set[str] = set()  # aliases whose new meaning the fleet has not confirmed
        self._errands = Background()
        self._telling_later: asyncio.Task[None] | None = None
        self._table = AliasTable(_ALIASES_KEPT)
        self._lock = threading.RLock()  # the processor's thread recalls aliases too

    def meaning(self, alias: str) -> AliasMeaning | None:
        with self._lock:
            return self._table.use(alias)

    def recall(self, alias: str) -> str | None:
        """What the alias stands for, if this replica knows it."""
        return meaning.item if (meaning := self.meaning(alias)) else None

    async def assign(self, aliases: Mapping[str, str]) -> None:
        """Records the data that a request has sent with these aliases, and tells the other replicas.

        Even a repeat is told, since another replica may have been sent other data that we have yet to hear of. It waits
        for them only if an alias had another meaning, which they would go on using until they hear of this one.
        """
        news, replaces = {}, False
        for alias, item in aliases.items():
            known = self.meaning(alias) or AliasMeaning(0.0, item)
            # It is later than the one that it replaces, even if that came from a node whose clock is ahead.
            news[alias] = AliasMeaning(max(time.time(), nextafter(known.sent_at, inf)), item)
            replaces |= known.item != item
        self.learn(news)
        if news:
            telling = self._errands.start(self._tell(news))
            if replaces:
                await asyncio.wait([telling], timeout=ASK_TIMEOUT_S)

    def learn(self, meanings: Mapping[str, AliasMeaning]) -> None:
        """Stores these meanings, except where a later one is known."""
        with self._lock:
            self._table.merge(meanings)

    async def _tell(self, news: dict[str, AliasMeaning]) -> None:
        try:
            await self._membership.tell_fleet(m.MediaAliases(news))
        except CallError:
            self._untold.update(news)
            if self._telling_later is None or self._telling_later.done():
                self._telling_later = asyncio.create_task(self._tell_later())

    async def _tell_later(self) -> None:
        """Tries again until the fleet is back. It passes the news on also to replicas that find it later."""
        while self._untold:
            await asyncio.sleep(_RETRY_S)
            with self._lock:
                known, untold, self._untold = self._table.meanings, self._untold, set()
                news = {alias: known[alias] for alias in untold if alias in known}
            await self._tell(news)


class MediaCache:
    """This replica's processor cache, shared with the other replicas. Until `attach`, it has and finds nothing."""

    def __init__(self, membership: Membership, host: str) -> None:
        """Other replicas reach this one at `host`."""
        self._membership, self._host = membership, host
        self._cache: Any = None
        self.aliases = Aliases(membership)

    async def attach(self, renderer: Any, api: str) -> None:
        """Starts to serve the other replicas. Does nothing if vLLM's processor cache is turned off.

        `api` is from `digests.api`. During an update, a replica with another may process the same data differently.
        """
        self._api = api
        if renderer.mm_processor_cache is None:
            return
        self._address = await listen(self._host, self._lend)
        self._cache, self._thread = renderer.mm_processor_cache, renderer._mm_executor
        # vLLM gives /render and /tokenize a second cache, since its main one may have to mirror one in the engine.
        # Our engines have none, so all routes can share the main one.
        renderer._mm_processor_only_cache = self._cache

    def whereabouts(self, name: bytes) -> m.MediaAt | None:
        """Answers the fleet's FindMedia: where to read the item or alias if this replica has it, or else None."""
        api, _, own_name = name.decode().partition("/")
        return m.MediaAt(self._address) if self._has(own_name) and api == self._api else None

    async def borrow(self, names: Iterable[str]) -> bool:
        """Copies the items and aliases that this replica lacks from the others. Returns whether it has all now."""
        if self._cache is None:
            return False
        for name in names:
            if not self._has(name):
                if (pickled := await self._read(name)) is None:
                    return False
                reserve(_COPIES_OF_AN_ITEM * len(pickled))
                await self._on_its_thread(self._store, name, pickled)
        return True

    async def item(self, name: str) -> Any:
        """The processed item, from this replica or another. None if none has it."""
        return await self._on_its_thread(self._item, name) if await self.borrow([name]) else None

    async def kept_item(self, alias: str) -> Any:
        """The item that `keep` was last given with this alias, on any replica. None if none has it."""
        name = self.aliases.recall(alias) if await self.borrow([alias]) else None
        return await self.item(name) if name else None

    async def keep(self, alias: str, name: str, item: Any) -> None:
        """Caches an item that a client sent already processed. `name` must be a digest of its content."""
        if self._cache is not None:
            await self._on_its_thread(self._cache.get_and_update_item, (item, []), name)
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

    async def _lend(self, message: m.Message, _: Caller) -> m.Message | None:
        if isinstance(message, m.ReadMedia):
            return await self._on_its_thread(self._pickled, message.name.decode())
        raise UnknownMessageError(message)

    def _pickled(self, name: str) -> m.Blob | None:
        """An entry holds functions of the model's processor, so nothing but a pickle can carry it."""
        if self._cache.is_cached_item(name):
            return m.Blob(cloudpickle.dumps(self._cache.get_and_update_item(None, name)))
        return m.Blob(pickle.dumps(meaning)) if (meaning := self.aliases.meaning(name)) else None

    def _store(self, name: str, pickled: bytes) -> None:
        if isinstance(lent := pickle.loads(pickled), AliasMeaning):
            self.aliases.learn({name: lent})
        else:
            self._cache.get_and_update_item(lent, name)

    async def _on_its_thread(self, work: Callable[..., T], *args: Any) -> T:
        """Runs `work` on the thread of vLLM's processor, the only one that may change the cache."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *args)
