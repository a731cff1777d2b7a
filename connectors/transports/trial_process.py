"""The process at one end of a `trial.Trial`.

It prints its own `TrialSource`. For each source that it is given on stdin, it prints a `TimedRead` for Mooncake and
then one for p2p.
"""

import asyncio
import os
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial

import msgspec
import numpy as np
import torch

from ray_epd.connectors.device.memory import Memory
from ray_epd.connectors.device.streams import SideStream, current_device, mark, wait
from ray_epd.connectors.layout.copies import Copies, TransferError
from ray_epd.connectors.transports.mooncake import Mooncake
from ray_epd.connectors.transports.p2p import P2P
from ray_epd.connectors.transports.trial import TimedRead, TrialSource

_PIECES, _PIECE_BYTES = 1024, 64 << 10  # a piece is one layer of one block, in a model with eight KV heads
_BUFFER_BYTES = 128 << 20
_READS = 3  # the fastest of these reads counts, since the first also has to connect


async def main(host: str, kind: str, protocol: str) -> None:
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # send what libraries print to stderr, so that it does not mix with the answers
    device = current_device(kind)
    content = torch.arange(_PIECES * _PIECE_BYTES // 4, dtype=torch.int32, device=device).view(_PIECES, -1)
    target = torch.empty_like(content)
    memory = Memory([content, target])
    mooncake = Mooncake(host, protocol, SideStream(device).enter)
    mooncake.register(memory.regions)
    p2p = P2P(host, memory, torch.empty(_BUFFER_BYTES, dtype=torch.uint8, device=device))
    await p2p.listen()
    wait(mark(device))
    answers.write(msgspec.json.encode(TrialSource(mooncake.endpoint, p2p.endpoint, content.data_ptr())) + b"\n")

    while line := await asyncio.to_thread(sys.stdin.buffer.readline):
        source, offsets = msgspec.json.decode(line, type=TrialSource), np.arange(_PIECES) * _PIECE_BYTES
        copies = Copies(source.address + offsets[::-1], target.data_ptr() + offsets, np.full(_PIECES, _PIECE_BYTES))
        for read in (partial(mooncake.read, source.mooncake, copies), partial(p2p.read, source.p2p, copies)):
            answers.write(msgspec.json.encode(await _timed(read, target, content.flip(0))) + b"\n")
    os._exit(0)  # some builds of Mooncake crash in their destructors


async def _timed(read: Callable[[], Awaitable[None]], target: torch.Tensor, expected: torch.Tensor) -> TimedRead:
    target.zero_()
    wait(mark(target.device))
    seconds = []
    try:
        for _ in range(_READS):
            began = time.perf_counter()
            await read()
            seconds.append(time.perf_counter() - began)
    except TransferError as error:
        return TimedRead(error=str(error))
    if not torch.equal(target, expected):
        return TimedRead(error="the bytes that arrived differ from their source")
    return TimedRead(min(seconds) / target.nbytes)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
