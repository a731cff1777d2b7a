"""The actor that owns one node's pool, and its disk cache."""

import asyncio
import logging
import os
from functools import partial
from pathlib import Path

import ray

from ray_epd.actors import garbage
from ray_epd.actors.transport_choice import Choice
from ray_epd.configs.schema import Config, Device
from ray_epd.connectors import messages as m
from ray_epd.connectors.layout.copies import TransferError
from ray_epd.connectors.pool.disk.folder import Folder
from ray_epd.connectors.pool.server import PoolServer
from ray_epd.connectors.rpc.wire import listen
from ray_epd.connectors.transports.mooncake import Mooncake

logger = logging.getLogger(__name__)


class Connector:
    def __init__(self, connector_id: str, application: str, config: Config, device: Device, choice: Choice) -> None:
        self._application = application
        self._id, self._config, self._device, self._choice = connector_id, config, device, choice
        # Hide the GPUs, or Mooncake would call CUDA on the first one to learn whether the pool is device memory.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        self._started: m.ConnectorInfo | None = None

    def __repr__(self) -> str:
        return self._id

    async def start(self) -> m.ConnectorInfo:
        """Creates the pool and starts to listen. A second call returns the first one's result."""
        if self._started is None:
            host = ray.util.get_node_ip_address()
            server = self._pool(host)
            if disk := self._config.disk_cache:
                server.add_disk(partial(Folder, Path(disk.path).expanduser(), self._application), disk.size)
            sizes = self._config.transfer.pool_size, disk.size if disk else 0
            node, address = ray.get_runtime_context().get_node_id(), await listen(host, server.handle)
            self._started = m.ConnectorInfo(self._id, node, os.getpid(), address, *sizes)
            self._collecting = asyncio.create_task(garbage.collect())
        return self._started

    def _pool(self, host: str) -> PoolServer:
        """Creates the pool. It copies between nodes through Mooncake where that works, and else over our TCP link."""
        size, protocol = self._config.transfer.pool_size, self._choice.protocol
        # Mooncake's build for Ascend needs a device, and a connector has none.
        if self._choice.pools_use_mooncake and self._device != "npu":
            try:
                return PoolServer(size, Mooncake(host, protocol))
            except TransferError as error:
                level = logging.WARNING if protocol == "rdma" else logging.DEBUG
                logger.log(level, "This pool will cross nodes over plain TCP. %s", error)
        return PoolServer(size, None)
