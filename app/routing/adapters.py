"""Keeps one proxy's list of LoRAs in step with the fleet's, behind vLLM's own routes for loading and unloading.

An engine knows an adapter by its id, and loads it from its path when a request first names it. vLLM counts ids up in
each API process, so two proxies would give one id to different adapters. Ours are the same everywhere: a hash for an
adapter in `api.lora_modules`, and a fresh one for each load at run time, since the files may have changed.
"""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray

from ray_epd.app.routing.membership import Membership
from ray_epd.configs import digests
from ray_epd.configs.errors import DeploymentError
from ray_epd.connectors import messages as m

_IDS = (1 << 31) - 1  # vLLM keeps them in 32 bits, and 0 means none


class Adapters:
    def __init__(self, membership: Membership, api: str, as_request: Callable[[m.Adapter], Any]) -> None:
        """`api` is this proxy's `digests.api`. `as_request` makes vLLM's LoRARequest of an adapter."""
        self._membership, self._api, self._as_request = membership, api, as_request
        self._configured: dict[str, Any] | None = None  # known once vLLM has loaded `api.lora_modules`

    async def add(self, lora: Any) -> None:
        """Gives vLLM's LoRARequest our id, and loads it on every worker. vLLM lists it here if this does not raise."""
        at_run_time = self._configured is not None
        number = secrets.randbits(64) if at_run_time else int(digests.digest(lora.lora_name, lora.lora_path), 16)
        lora.lora_int_id, lora.load_inplace = 1 + number % _IDS, False  # with a new id there is nothing to replace
        adapter = m.Adapter(
            name=lora.lora_name,
            path=lora.lora_path,
            base=self._membership.base,
            id=lora.lora_int_id,
            base_model_name=lora.base_model_name,
            is_3d=lora.is_3d_lora_weight,
        )
        await load_on_workers(self._membership, adapter, None if at_run_time else self._api)
        if at_run_time:
            await self._tell_fleet(adapter)

    def attach(self, models: Any) -> None:
        """Follows the fleet from now on. `models` is vLLM's OpenAIServingModels, with the configured adapters."""
        configured = self._configured = dict(models.lora_requests)
        unload_here = models.unload_lora_adapter

        def follow(members: m.Members) -> None:
            ours = [adapter for adapter in members.adapters if adapter.base == self._membership.base]
            listed = configured | {adapter.name: adapter.path and self._as_request(adapter) for adapter in ours}
            models.lora_requests.clear()
            models.lora_requests.update({name: request for name, request in listed.items() if request})

        async def unload(request: Any) -> Any:
            answer = await unload_here(request)
            if isinstance(answer, str):  # vLLM's word of success
                try:
                    await self._tell_fleet(m.Adapter(name=request.lora_name, path="", base=self._membership.base))
                finally:
                    follow(self._membership.members)
            return answer

        models.unload_lora_adapter = unload
        self._membership.subscribe(follow)

    async def _tell_fleet(self, adapter: m.Adapter) -> None:
        change = m.SetAdapter(adapter, configured=adapter.name in (self._configured or ()))
        if isinstance(answer := await self._membership.tell_fleet(change), m.Refused):
            raise DeploymentError(answer.reason)


async def load_on_workers(membership: Membership, adapter: m.Adapter, api: str | None) -> None:
    """Waits for at least one worker, and raises DeploymentError if any that lives cannot load the adapter.

    With `api`, it leaves out the workers of an earlier config, whose `max_lora_rank` may be too low.
    """

    async def load(worker: m.Member) -> bool:
        with suppress(ValueError, ray.exceptions.RayActorError):  # it has just died
            actor = await asyncio.to_thread(ray.get_actor, worker.actor)
            try:
                await actor.add_lora.remote(adapter)
            except ray.exceptions.RayTaskError as error:
                raise DeploymentError(f"{worker.id}: {error.cause}") from None
            return True
        return False

    while True:
        workers = [w for w in membership.usable if w.role != "encoder" and w.state in ("probing", "ready")]
        workers = [w for w in workers if api is None or w.settings in membership.members.apis.get(api, ())]
        if any(await asyncio.gather(*map(load, workers))):
            return
        await asyncio.sleep(0.2)
