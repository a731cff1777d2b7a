"""Lets a request name an item by its `uuid` alone, whichever proxy replica was sent the data.

vLLM keeps processed items in a cache of each process. On a miss with no data, this replica asks the fleet which other
has the item, copies it from there into its own cache, and processes the request again.
"""

import asyncio
import pickle
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any, TypeVar

from ray import cloudpickle

from ray_epd.app.admission.request_budget import RefusedError, current_exchange
from ray_epd.app.routing.membership import Membership
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import Caller, CallError, UnknownMessageError, dial, expect, listen

_READ_TIMEOUT_S = 60.0  # the other replica may first have to process other media
_COPIES_OF_AN_ITEM = 3  # as received, as a message, and unpickled
T = TypeVar("T")


def reserve(nbytes: int) -> None:
    """Reserves memory for the current request. A refusal is raised as vLLM's error, as ours would become a 500."""
    from vllm.exceptions import GracefulHTTPError  # the proxy imports this module before vLLM

    try:
        if exchange := current_exchange.get(None):
            exchange.reserve(nbytes)
    except RefusedError as refusal:
        raise GracefulHTTPError(str(refusal), refusal.status) from None


class _MissError(ValueError):
    """vLLM's own error, and the hashes of the items that it lacks."""

    def __init__(self, error: ValueError, hashes: list[str]) -> None:
        super().__init__(*error.args)
        self.hashes = hashes


class MediaCache:
    """This replica's processor cache, shared with the other replicas. Until `attach`, it has and finds nothing."""

    def __init__(self, membership: Membership, host: str) -> None:
        """Other replicas reach this one at `host`."""
        self._membership, self._host = membership, host
        self._cache: Any = None

    async def attach(self, renderer: Any) -> None:
        """Starts to serve the other replicas, and patches vLLM's renderer to borrow from them when its cache misses.

        Does nothing if vLLM's processor cache is turned off.
        """
        if renderer.mm_processor_cache is None:
            return
        self._address = await listen(self._host, self._lend)
        self._cache, self._thread = renderer.mm_processor_cache, renderer._mm_executor
        # vLLM gives /render and /tokenize a second cache, since its main one may have to mirror one in the engine.
        # Our engines have none, so all routes can share the main one.
        renderer._mm_processor_only_cache = self._cache
        processor = renderer.mm_processor
        find_missing, process = processor._get_cache_missing_items, renderer._process_multimodal_async

        def find_missing_by_hash(cache: Any, mm_data_items: Any, mm_hashes: dict[str, list[str]]) -> Any:
            try:
                return find_missing(cache=cache, mm_data_items=mm_data_items, mm_hashes=mm_hashes)
            except ValueError as error:
                without_data = [
                    name
                    for modality, names in mm_hashes.items()
                    for index, name in enumerate(names)
                    if mm_data_items[modality][index] is None
                ]
                raise _MissError(error, without_data) from None

        async def process_or_borrow(*args: Any, **options: Any) -> Any:
            try:
                return await process(*args, **options)
            except _MissError as miss:
                if not await self.borrow(miss.hashes):
                    raise ValueError(*miss.args) from None
            return await process(*args, **options)

        processor._get_cache_missing_items = find_missing_by_hash
        renderer._process_multimodal_async = process_or_borrow

    def whereabouts(self, name: bytes) -> m.MediaAt | None:
        """Answers the fleet's FindMedia: where to read the item if this replica has it, or else None."""
        return m.MediaAt(self._address) if self._has(name.decode(errors="surrogatepass")) else None

    async def borrow(self, hashes: Iterable[str]) -> bool:
        """Copies the items that this replica lacks from the others. Returns whether it has all of them now."""
        if self._cache is None:
            return False
        for name in hashes:
            if not self._has(name):
                if (pickled := await self._read(name)) is None:
                    return False
                reserve(_COPIES_OF_AN_ITEM * len(pickled))
                await self._on_its_thread(self._store, name, pickled)
        return True

    async def item(self, name: str) -> Any:
        """The processed item, from this replica or another. None if none has it."""
        return await self._on_its_thread(self._item, name) if await self.borrow([name]) else None

    async def keep(self, name: str, item: Any) -> None:
        """Caches an item that a client sent already processed, in place of any other of that name."""
        if self._cache is not None:
            await self._on_its_thread(self._replace, name, item)

    def _item(self, name: str) -> Any:
        return self._cache.get_and_update_item(None, name)[0] if self._has(name) else None

    def _replace(self, name: str, item: Any) -> None:
        self._cache._cache.pop(name, None)
        self._cache.get_and_update_item((item, []), name)

    def _has(self, name: str) -> bool:
        return self._cache is not None and self._cache.is_cached_item(name)

    async def _read(self, name: str) -> bytes | None:
        """Returns the pickled item from whichever replica has it, or None."""
        sent = name.encode(errors="surrogatepass")  # a client's `uuid` may be any text
        if not isinstance(found := await self._membership.ask_fleet(m.FindMedia(sent)), m.MediaAt):
            return None
        try:
            with closing(await dial(found.proxy)) as link:
                return expect(m.Blob, await link.call(m.ReadMedia(sent), _READ_TIMEOUT_S)).data
        except CallError:  # the replica has died, or its cache has dropped the item
            return None

    async def _lend(self, message: m.Message, _: Caller) -> m.Message | None:
        if isinstance(message, m.ReadMedia):
            return await self._on_its_thread(self._pickled, message.name.decode(errors="surrogatepass"))
        raise UnknownMessageError(message)

    def _pickled(self, name: str) -> m.Blob | None:
        """An entry holds functions of the model's processor, so nothing but a pickle can carry it."""
        return m.Blob(cloudpickle.dumps(self._cache.get_and_update_item(None, name))) if self._has(name) else None

    def _store(self, name: str, pickled: bytes) -> None:
        self._cache.get_and_update_item(pickle.loads(pickled), name)

    async def _on_its_thread(self, work: Callable[..., T], *args: Any) -> T:
        """Runs `work` on the thread of vLLM's processor, the only one that may change the cache."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, work, *args)
