"""The LoRAs that one engine may use. The worker copies an adapter's files before any request uses that adapter.

An adapter's id is a hash of its name and its files. So an id means the same weights to every worker, proxy and cache.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ray_epd.configs.errors import DeploymentError
from ray_epd.connectors import messages as m
from ray_epd.connectors.ranks.adapter_copy import AdapterCopy
from ray_epd.connectors.rpc.background import Background
from ray_epd.connectors.rpc.wire import CallError

GRACE_S = 600.0  # how long an unloaded or replaced adapter is kept after its last job, for requests under way


@dataclass
class _Held:
    copy: AdapterCopy
    is_listed: bool = True
    is_tested: bool = False
    jobs: int = 0
    expiry: asyncio.TimerHandle | None = None


class HeldAdapters:
    def __init__(self, call_ranks: Callable[..., Awaitable[list[Any]]], find_folder: Callable[[str], str]) -> None:
        """`call_ranks` runs a method of `rank_plugin.py` on every rank. `find_folder` may download from a hub."""
        self._call_ranks, self._find_folder = call_ranks, find_folder
        self._held: dict[int, _Held] = {}
        self._changing, self._drops = asyncio.Lock(), Background()

    async def add(self, adapter: m.Adapter, test: Callable[[m.Adapter], Awaitable[None]]) -> m.Adapter:
        """Loads the adapter in place of any other of its name, and returns it with its id. Raises DeploymentError.

        If the adapter already has an id, its files must match that id. `test` must raise if the engine answers wrongly
        with the adapter.
        """
        adapter = await self._hold(adapter)
        self._list(adapter.id, is_listed=True)
        if not (held := self._held[adapter.id]).is_tested:
            try:
                await test(adapter)
            except DeploymentError as error:
                self._list(adapter.id, is_listed=False, at_once=True)
                raise DeploymentError(f"LoRA '{adapter.name}' cannot be used: {error}") from None
            held.is_tested = True
        self.unlist(adapter.name)
        self._list(adapter.id, is_listed=True)
        return adapter

    def unlist(self, name: str) -> None:
        for adapter_id, held in self._held.items():
            if held.copy.files.name == name:
                self._list(adapter_id, is_listed=False)

    @asynccontextmanager
    async def using(self, adapter: m.Adapter) -> AsyncIterator[None]:
        """Keeps the adapter loaded for one job. If it cannot be loaded, only that job fails, with a CallError."""
        try:
            while adapter.id not in self._held:
                await self._hold(adapter)
        except DeploymentError as error:
            raise CallError(str(error)) from None
        held = self._held[adapter.id]
        held.jobs += 1
        try:
            yield
        finally:
            held.jobs -= 1
            self._list(adapter.id, is_listed=held.is_listed)

    async def _hold(self, adapter: m.Adapter) -> m.Adapter:
        """Copies and loads the adapter. Cancelling does not stop this, as the ranks may already know of the copy."""
        return await asyncio.shield(self._copy_and_try(adapter))

    async def _copy_and_try(self, adapter: m.Adapter) -> m.Adapter:
        async with self._changing:
            if adapter.id in self._held:
                return adapter
            copy = await asyncio.to_thread(self._copy, adapter)
            files = copy.files
            if files.id in self._held and adapter.id in (0, files.id):
                copy.close()
            elif problem := await self._problem(adapter, copy):
                copy.close()
                raise DeploymentError(f"LoRA '{adapter.name}' cannot be used: {problem}")
            else:
                is_first = all(held.copy.files.name != adapter.name for held in self._held.values())
                self._held[files.id] = _Held(copy)
                self._list(files.id, is_listed=is_first)
            return replace(adapter, id=files.id)

    def _copy(self, adapter: m.Adapter) -> AdapterCopy:
        try:
            return AdapterCopy(adapter.name, Path(self._find_folder(adapter.path)), is_3d=adapter.is_3d)
        except (OSError, ValueError) as error:
            raise DeploymentError(f"LoRA '{adapter.name}' cannot be read: {error}") from None

    async def _problem(self, adapter: m.Adapter, copy: AdapterCopy) -> str | None:
        if adapter.id not in (0, copy.files.id):
            return f"the files in {adapter.path} are not those that the other workers have loaded"
        problems = await self._call_ranks("epd_add_lora", copy.files.dump(), adapter.path)
        if problem := next(filter(None, problems), None):
            await self._call_ranks("epd_remove_lora", copy.files.id)
        return problem

    def _list(self, adapter_id: int, *, is_listed: bool, at_once: bool = False) -> None:
        """Marks an adapter as in service (listed) or not.

        An unlisted adapter is dropped once no job has used it for `GRACE_S`, or without that delay if `at_once`.
        """
        if held := self._held.get(adapter_id):
            held.is_listed = is_listed
            if held.expiry:
                held.expiry.cancel()
            if not is_listed:
                loop, wait_s = asyncio.get_running_loop(), 0 if at_once else GRACE_S
                held.expiry = loop.call_later(wait_s, lambda: self._drops.start(self._drop(adapter_id)))

    async def _drop(self, adapter_id: int) -> None:
        async with self._changing:
            held = self._held.get(adapter_id)
            if held and not (held.is_listed or held.jobs):
                del self._held[adapter_id]
                await self._call_ranks("epd_remove_lora", adapter_id)
                held.copy.close()
