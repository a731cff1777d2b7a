"""A real pool with a real disk cache, as a connector has them, driven without a network."""

import asyncio
import random
from contextlib import ExitStack, asynccontextmanager
from itertools import count

from ray_epd.connectors import messages as m
from ray_epd.connectors.pool.disk.folder import Folder
from ray_epd.connectors.pool.server import PoolServer

KIB, MIB = 1 << 10, 1 << 20
PAGE = 8 * KIB
_users = map(str, count())


def content(key, nbytes=PAGE):
    return random.Random(key).randbytes(nbytes)


def pages(name, length, start=0):
    return [f"model/0/{name}-{n}" for n in range(start, length)]


class Node:
    def __init__(self, path, size, pool_bytes, application, storage):
        def make(memory):
            self.folder = storage(path, application, memory)
            return self.folder

        self.server = PoolServer(pool_bytes, None)
        self.server.add_disk(make, size)
        self.disk, self.pool = self.server._disk, self.server._pool

    def save(self, keys, nbytes=PAGE):
        """As a worker saves a prefix. Returns the keys that it had to copy."""
        parents = dict(zip(keys, [None, *keys], strict=False))
        shapes = {key: m.Shape("uint8", (), nbytes, parent=parents[key]) for key in keys}
        with ExitStack() as held:
            room = self.pool.reserve(held, shapes, next(_users), optional=True)
            for key, entry in room.items():
                self.server._memory[entry.offset : entry.offset + nbytes] = content(key, nbytes)
                self.pool.publish(key, entry)
        return list(room)

    async def lease(self, keys):
        """Returns the keys that were found, all with the right bytes, and what was fetched for them."""
        with ExitStack() as held:
            leased = await self.server._lease(held, m.Lease(tuple(keys), next(_users), reads_disk=True))
            for key, extent in leased.found.items():
                nbytes = extent.shape.nbytes
                assert self.server._memory[extent.offset : extent.offset + nbytes] == content(key, nbytes), (
                    "wrong bytes"
                )
        return [key for key in keys if key in leased.found], leased.fetched

    async def until(self, condition):
        async with asyncio.timeout(10):
            while not condition(self.disk.status()):
                await asyncio.sleep(0.002)
        return self.disk.status()

    async def written(self):
        return await self.until(lambda _: not (self.disk._queue.nbytes or self.disk._queue._writing))


@asynccontextmanager
async def node(path, size=16 * MIB, pool_bytes=MIB, application="epd", storage=Folder):
    started = Node(path, size, pool_bytes, application, storage)
    try:
        await started.until(lambda status: status.state != "starting")
        yield started
    finally:
        started.server._writing_behind.cancel()
        started.folder.close()


async def write_for_ever(path, first):
    """For a process that is killed in the middle of a write."""
    async with node(path, size=4 * MIB) as writer:
        for serial in count(first):
            for _ in range(2):  # a full disk takes only what is used twice
                writer.save(pages(serial, 16))
            await writer.written()
