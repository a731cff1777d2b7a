"""An embedding's way from the device to the pool and back, on every kind of device that is at hand."""

import asyncio
import threading

import pytest
import torch

pytest.importorskip("ray_epd.connectors.ranks.embedding_rank", reason="needs msgspec and pydantic")

from ray_epd.connectors import messages as m
from ray_epd.connectors.ranks.embedding_rank import EmbeddingRank
from ray_epd.connectors.rpc.wire import listen
from tests.device.rig import PoolFile, noise


def test_an_export_follows_the_encoder_and_a_load_comes_before_the_models_next_kernel(model):
    loop, links = asyncio.new_event_loop(), []  # never stopped, since a rank ends its process when its worker goes
    threading.Thread(target=loop.run_forever, daemon=True).start()

    def run(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result(60)

    async def worker(_, caller):
        links.append(caller.link)

    async def export_and_import():
        extent = m.Extent(path=pool.path, offset=64, shape=await links[0].call(m.Inspect("name")))
        await links[0].call(m.Export("name", extent))
        await links[0].open(m.Import("fetch", "job", {"name": extent}, opens_pool=True)).next()

    rank = EmbeddingRank(run(listen("127.0.0.1", worker)), model.device, exports=True)
    content, pool = noise(40 << 20).view(torch.int16).view(-1, 4096), PoolFile((40 << 20) + 64)
    result, embedding = model.prepare(content), model.prepare(torch.zeros_like(content))
    model.write_late([embedding], [result])
    rank.offer("name", embedding)
    run(export_and_import())
    assert torch.equal(pool.bytes[64:], content.view(-1).view(torch.uint8))
    loaded = rank.load("fetch", "name")
    rank.drop("fetch")
    assert torch.equal(model.read(loaded), content)
