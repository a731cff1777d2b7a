"""Keeps one proxy's list of LoRAs in step with the fleet's, behind vLLM's own routes for loading and unloading.

Engines and caches know an adapter by its id. vLLM takes ids from a counter in each API process, so two proxies would
give the same id to different adapters. Our ids come from the workers, and are a hash of the adapter's name and files;
see `actors/weights/adapters.py`.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from msgspec.structs import replace
from ray import serve

from ray_epd.actors.fleet.ray_calls import NAMESPACE, name_of
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.configs.errors import DeploymentError
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.background import Background
from ray_epd.connectors.rpc.wire import CallError
from ray_epd.connectors.upstream.patches import api as patches

_RETRY_S = 0.2


class Adapters:
    def __init__(self, membership: Membership, api: str, as_request: Callable[[m.Adapter], Any]) -> None:
        """`api` is this proxy's `digests.api`. `as_request` converts an adapter to vLLM's LoRARequest."""
        self._membership, self._api, self._as_request = membership, api, as_request
        self._configured: dict[str, m.Adapter] = {}  # those of `api.lora_modules`, as this proxy has loaded them
        self._has_started = False
        self._background = Background()

    async def add(self, lora: Any) -> None:
        """Loads the adapter on every worker, and writes our id into `lora`, which is vLLM's LoRARequest.

        Unless this raises, vLLM then adds the adapter to this proxy's list of models.
        """
        adapter = m.Adapter(
            name=lora.lora_name,
            path=lora.lora_path,
            base=self._membership.base,
            base_model_name=lora.base_model_name,
            is_3d=lora.is_3d_lora_weight,
            is_configured=not self._has_started,
        )
        if self._has_started:
            try:
                adapter = await load_on_workers(self._membership, adapter, None)
                await self._tell_fleet(adapter)
            except BaseException:
                self._background.start(self._roll_back(adapter.name))
                raise
        else:
            adapter = self._configured[adapter.name] = await self._load_configured(adapter)
        # Changed files get a new id, so an engine never has to replace an adapter in place.
        lora.lora_int_id, lora.load_inplace = adapter.id, False

    async def _roll_back(self, name: str) -> None:
        """Undoes a failed load: every worker goes back to the version of the adapter that is still listed, if any."""
        listed = next((a for a in self._membership.members.adapters if a.name == name and a.path), None)
        await _on_all_workers(self._membership, *(("add_lora", listed) if listed else ("remove_lora", name)))

    async def _load_configured(self, adapter: m.Adapter) -> m.Adapter:
        """Loads an adapter from `api.lora_modules` at start-up, and returns it with its id.

        A replacement proxy must be able to start even if the adapter's files have since changed or been deleted.
        """
        known = next((other for other in self._membership.members.adapters if other.name == adapter.name), None)
        if known and replace(known, id=0) == adapter:  # the workers have their copies
            return known
        try:
            return await load_on_workers(self._membership, adapter, self._api)
        except DeploymentError:
            if known is None or known.is_configured:
                raise
            return replace(adapter, path="")  # it has been unloaded or replaced at run time

    def attach(self, models: Any) -> None:
        """Keeps `models`, vLLM's OpenAIServingModels, in step with the control plane's adapters from now on."""
        self._has_started, unload_here = True, models.unload_lora_adapter

        def follow(members: m.Members) -> None:
            listed = self._configured | {adapter.name: adapter for adapter in members.adapters if self._has(adapter)}
            models.lora_requests.clear()
            models.lora_requests.update({name: self._as_request(a) for name, a in listed.items() if a.path})

        async def unload(request: Any) -> Any:
            answer = await unload_here(request)
            if isinstance(answer, str):  # vLLM returns a string on success
                try:
                    await self._tell_fleet(m.Adapter(name=request.lora_name, path="", base=self._membership.base))
                finally:
                    follow(self._membership.members)
                self._background.start(_on_all_workers(self._membership, "remove_lora", request.lora_name))
            return answer

        patches.UNLOAD_LORA.replace(models, unload)
        self._membership.subscribe(follow)
        self._background.start(self._report_configured())

    def _has(self, adapter: m.Adapter) -> bool:
        """Whether the fleet's entry is for this proxy. During an update, other proxies may have other adapters."""
        ours = self._configured.get(adapter.name)
        is_in_our_config = ours is not None and ours.path == adapter.path
        return adapter.base == self._membership.base and (is_in_our_config or not adapter.is_configured)

    async def _report_configured(self) -> None:
        """Reports the configured adapters to the control plane, so that new workers load them before they serve."""
        for adapter in self._configured.values():
            while adapter.path:
                with suppress(CallError):
                    await self._membership.tell_fleet(m.SetAdapter(adapter))
                    break
                await asyncio.sleep(_RETRY_S)

    async def _tell_fleet(self, adapter: m.Adapter) -> None:
        change = m.SetAdapter(adapter, configured=adapter.name in self._configured)
        if isinstance(answer := await self._membership.tell_fleet(change), m.Refused):
            raise DeploymentError(answer.reason)


async def load_on_workers(membership: Membership, adapter: m.Adapter, api: str | None) -> m.Adapter:
    """Returns the adapter with its id, once at least one worker has it.

    Raises DeploymentError if a live worker cannot load it, or finds different files than the first worker did. If
    `api`, a proxy's config digest, is given, only the workers of that config are used. Those of an earlier config may
    have too low a `max_lora_rank`.
    """
    while True:
        workers = [w for w in membership.usable if w.state in ("probing", "ready")]
        workers = [w for w in workers if api is None or w.settings in membership.members.apis.get(api, ())]
        for first in (worker for worker in workers if worker.role != "encoder"):
            if loaded := await _call(first, "add_lora", adapter):
                await asyncio.gather(*(_call(worker, "add_lora", loaded) for worker in workers if worker is not first))
                return loaded
        await asyncio.sleep(_RETRY_S)


async def _on_all_workers(membership: Membership, method: str, argument: object) -> None:
    workers = [worker for worker in membership.usable if worker.address]
    await asyncio.gather(*(_call(worker, method, argument) for worker in workers), return_exceptions=True)


async def _call(worker: m.Member, method: str, argument: object) -> m.Adapter | None:
    """Calls a worker's actor. Returns None if it has just died."""
    with suppress(ValueError, ray.exceptions.RayActorError):
        name = name_of(serve.get_replica_context().app_name, worker.id)
        actor = await asyncio.to_thread(ray.get_actor, name, NAMESPACE)
        try:
            answer: m.Adapter | None = await getattr(actor, method).remote(argument)
        except ray.exceptions.RayTaskError as error:
            raise DeploymentError(f"{worker.id}: {error.cause}") from None
        return answer
    return None
