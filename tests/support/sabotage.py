"""Loaded into an engine as `worker_extension_cls`. Spoils its KV transfers while a flag file says so."""

import asyncio
import ctypes
import os
from contextlib import contextmanager
from pathlib import Path

from ray_epd.connectors.copies import UnsettledError
from ray_epd.connectors.kv_reader import KVReader

ENGINE = {"worker_extension_cls": "tests.support.sabotage.Extension"}


@contextmanager
def sabotage(cluster, how):
    flag = cluster.home / how
    flag.touch()
    try:
        yield
    finally:
        flag.unlink()


class _Spoiling:
    def __init__(self, transport):
        self._transport = transport
        self._flags = Path(os.environ["RAY_EPD_CLUSTER"])

    def __getattr__(self, name):
        return getattr(self._transport, name)

    async def settled(self):
        while (self._flags / "fail").exists():
            await asyncio.sleep(0.1)

    async def read(self, endpoint, copies):
        await self._transport.read(endpoint, copies)
        if (self._flags / "corrupt").exists() or (self._flags / "fail").exists():
            ctypes.memset(int(copies.target[0]), 0x40, min(int(copies.size[0]), 8192))  # within one page of one layer
        if (self._flags / "fail").exists():
            raise UnsettledError("sabotaged")


class Extension:
    pass


if "RAY_EPD_CLUSTER" in os.environ:
    _init = KVReader.__init__
    KVReader.__init__ = lambda self, layout, transport: _init(self, layout, _Spoiling(transport))
