import random

import pytest

from ray_epd.connectors.rpc.frames import PIECE_BYTES, Backlog, Reader

SIZES = (0, 1, 7, 8, 9, 1000, PIECE_BYTES - 1, PIECE_BYTES, 2 * PIECE_BYTES + 3)


@pytest.mark.parametrize("seed", range(20))
def test_frames_and_attachments_arrive_whole_however_the_stream_is_cut(seed):
    rng, backlog, arrived = random.Random(seed), Backlog(), []

    def some_bytes():
        return rng.randbytes(rng.choice(SIZES))

    sent = [(some_bytes(), [some_bytes() for _ in range(rng.choice([0, 0, 1, 3]))]) for _ in range(8)]
    for frame, attachments in sent:
        backlog.add(frame, [*map(memoryview, attachments)])
    reader = Reader(lambda frame, attachments: arrived.append((frame, [*map(bytes, attachments)])))
    while backlog.size:
        data = backlog.take()
        while data:
            cut = rng.choice([1, 3, 8, 500, 100_000, 100_000])
            reader.feed(data[:cut])
            data = data[cut:]
    assert arrived == sent
