"""One rank's part in KV transfers: it offers its cache to readers, and loads pages beside the engine's steps."""

import asyncio
import os
from collections.abc import Iterable
from concurrent.futures import Future

import torch

from ray_epd.connectors import messages as m
from ray_epd.connectors.device import DeviceMemory, mark
from ray_epd.connectors.kv_reader import KVReader, Load
from ray_epd.connectors.layout import Layout
from ray_epd.connectors.mooncake import Mooncake
from ray_epd.connectors.planes import Cache
from ray_epd.connectors.plugin_params import Settings
from ray_epd.connectors.rank_link import RankLink
from ray_epd.connectors.wire import Caller


class KVRank:
    def __init__(self, settings: Settings, engine: int, layout: Layout, caches: Iterable[Cache]) -> None:
        self._memory = DeviceMemory(t for cache in caches for t in ([cache] if torch.is_tensor(cache) else cache))
        transport = Mooncake(os.environ["VLLM_HOST_IP"], settings.protocol, self._memory.enter)
        transport.register(self._memory.regions)
        self._reader = KVReader(layout, transport)
        self._loads: dict[str, Future[bool]] = {}
        self._worker = RankLink(settings.worker, self._handle)
        self._worker.introduce(m.Rank(engine, layout, transport.endpoint))

    def start(self, load: Load) -> None:
        self._loads[load.job] = self._worker.start(self._load(load, mark(self._memory.device)))

    def take_ended(self) -> dict[str, bool]:
        """Whether the pages arrived, for each load that has ended. A load is reported once."""
        return {job: self._loads.pop(job).result() for job, load in list(self._loads.items()) if load.done()}

    async def _load(self, load: Load, earlier_kernels: torch.Event | None) -> bool:
        if earlier_kernels is not None:
            await asyncio.to_thread(earlier_kernels.synchronize)
        loaded = await self._reader.read(load)
        await self._worker.link.call(loaded, timeout=None)
        return loaded.error is None

    async def _handle(self, message: m.Message, caller: Caller) -> None:
        """Any answer shows the worker that this process is alive."""
