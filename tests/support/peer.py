"""A transport in another process, over an arena that it fills on request."""

import asyncio
import multiprocessing
from contextlib import contextmanager

import torch

from ray_epd.connectors.device.memory import Memory
from ray_epd.connectors.transports.mooncake import Mooncake
from ray_epd.connectors.transports.p2p import P2P
from tests.support import layouts


async def open_transport(backend, arena, buffer_bytes):
    if backend == "mooncake":
        transport = Mooncake("127.0.0.1", "tcp")
        transport.register(Memory([arena]).regions)
    else:
        transport = P2P("127.0.0.1", Memory([arena]), torch.empty(buffer_bytes, dtype=torch.uint8))
        await transport.listen()
    return transport


def _serve(pipe, backend, buffer_bytes, arena_bytes):
    async def main():
        arena = (torch.empty(arena_bytes, dtype=torch.uint8) if arena_bytes else layouts.new_arena()).fill_(7)
        transport = await open_transport(backend, arena, buffer_bytes)
        pipe.send((transport.endpoint, arena.data_ptr()))
        while True:
            case = layouts.Case(await asyncio.to_thread(pipe.recv))
            pipe.send(case.build(case.source, case.ranks(case.source), arena, 0)[0])

    torch.set_num_threads(1)
    asyncio.run(main())


class Peer:
    def __init__(self, process, pipe):
        self.process, self._pipe = process, pipe
        self.endpoint, self.address = pipe.recv()

    def build(self, seed):
        self._pipe.send(seed)
        return self._pipe.recv()


@contextmanager
def peer(backend, buffer_bytes, arena_bytes=None):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, backend, buffer_bytes, arena_bytes))
    process.start()
    theirs.close()
    try:
        yield Peer(process, ours)
    finally:
        process.kill()
        process.join()
