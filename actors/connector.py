"""The actor that owns one node's pool."""

import logging
import os

import ray

from ray_epd.configs.schema import Config, Device
from ray_epd.connectors import messages as m
from ray_epd.connectors.copies import TransferError
from ray_epd.connectors.mooncake import Mooncake, pick_protocol
from ray_epd.connectors.pool_server import PoolServer
from ray_epd.connectors.wire import listen

logger = logging.getLogger(__name__)


class Connector:
    def __init__(self, connector_id: str, config: Config, device: Device) -> None:
        self._id, self._config, self._device = connector_id, config, device
        self._started: m.Connector | None = None

    def __repr__(self) -> str:
        return self._id

    async def start(self) -> m.Connector:
        if self._started is None:
            host = ray.util.get_node_ip_address()
            server = PoolServer(self._config.transfer.pool_size, self._mooncake(host))
            node = ray.get_runtime_context().get_node_id()
            self._started = m.Connector(self._id, node, os.getpid(), await listen(host, server.handle))
        return self._started

    def _mooncake(self, host: str) -> Mooncake | None:
        transfer = self._config.transfer
        if transfer.backend == "p2p" or self._device == "npu":  # the Ascend build needs a device, and we have none
            return None
        try:
            return Mooncake(host, pick_protocol(transfer.protocol, self._device))
        except TransferError as error:
            logger.debug("Embeddings will cross nodes over plain TCP. %s", error)
            return None
