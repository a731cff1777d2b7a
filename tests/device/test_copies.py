"""Bytes and their order in time, on every kind of device that is at hand."""

import time
import weakref

import numpy as np
import pytest
import torch

from ray_epd.connectors.device import crossing, pool_map
from ray_epd.connectors.device.memory import Memory
from ray_epd.connectors.device.page_copier import PageCopier
from ray_epd.connectors.device.streams import SideStream, limit_memory, mark
from ray_epd.connectors.layout.copies import Copies, TransferError
from tests.device.rig import CPU, End, KVCache, PoolFile, connect, hand_over, noise, real_devices

CONTENT = noise(24 << 20)


def scattered(source, target):
    """Pieces of many sizes, aligned and not, with what they must leave in zeroed memory."""
    rng = np.random.default_rng(1)
    size = np.append(rng.choice([1, 6, 64, 4096, 8192, 49_152, 200_000], 60), 5 << 20)
    origin, place = (np.append(rng.permutation(60), 60) * 204_800 + np.where(size < 64, 3, 0) for _ in range(2))
    expected = torch.zeros_like(CONTENT)
    for a, b, n in zip(origin, place, size, strict=True):
        expected[b : b + n] = CONTENT[a : a + n]
    return Copies(source.data_ptr() + origin, target.data_ptr() + place, size), expected


@pytest.mark.parametrize("chunk_bytes", [1 << 20, crossing.CHUNK_BYTES])
@pytest.mark.parametrize("way", ["within the device", "to the host", "from the host"])
def test_pieces_of_any_size_arrive(model, way, chunk_bytes, monkeypatch):
    monkeypatch.setattr(crossing, "CHUNK_BYTES", chunk_bytes)
    source = model.prepare(CONTENT, CPU if way == "from the host" else None)
    target = model.prepare(torch.zeros_like(CONTENT), CPU if way == "to the host" else None)
    copies, expected = scattered(source, target)
    copied = SideStream(model.device).thread().submit(crossing.copy, Memory([source]), Memory([target]), [copies])
    assert copied.result() == copies.nbytes
    assert torch.equal(model.read(target), expected)


@pytest.mark.parametrize("wrong_bit", [0, 1])
def test_a_comparison_finds_one_wrong_bit(model, wrong_bit, monkeypatch):
    monkeypatch.setattr(crossing, "CHUNK_BYTES", 1 << 20)
    source, target = model.prepare(CONTENT, None), torch.zeros_like(CONTENT)
    copies, expected = scattered(source, target)
    target.copy_(expected)[int(copies.target[3]) - target.data_ptr()] ^= wrong_bit
    compared = SideStream(model.device).thread().submit(crossing.compare, Memory([source]), Memory([target]), [copies])
    assert isinstance(compared.exception(), TransferError if wrong_bit else type(None))


def test_a_copy_outside_the_views_is_refused():
    memory, start = Memory([CONTENT[64:1024]]), CONTENT.data_ptr()
    for source in (start + 63, start + 1021):
        with pytest.raises(ValueError, match="outside the cache"):
            memory.copy_from(memory, Copies(np.array([source]), np.array([start + 64]), np.array([4])))


def test_a_region_reaches_from_the_lowest_view_of_a_storage_to_the_end_of_the_highest():
    pages = CONTENT[4096 : 4096 + 10 * 256].view(10, 2, 128)
    assert Memory([(pages[:, 0], pages[:, 1, :64])]).regions == {CONTENT.data_ptr() + 4096: 10 * 256 - 64}


@pytest.mark.parametrize("token_major", [False, True])
def test_a_save_follows_the_step_that_computed_it_and_a_load_the_step_that_cleared_its_blocks(model, token_major):
    cache = KVCache(model.device, layers=4, blocks=64, token_major=token_major)
    computed = [noise(storage.numel(), n).view(storage.shape) for n, storage in enumerate(cache.storages)]
    results, zeros = [model.prepare(layer) for layer in computed], model.prepare(torch.zeros_like(computed[0]))
    saved, loaded = np.split(np.random.default_rng(0).permutation(64)[:48], 2)
    copier, pool = PageCopier(Memory(cache.layers)), PoolFile(24 * cache.page_bytes)

    model.write_late(cache.storages, results)
    copier.save(cache.share, cache.pages(saved, pool), mark(model.device)).result()
    assert torch.equal(pool.bytes, torch.stack(computed, 1)[saved].flatten())

    model.write_late(cache.storages, [zeros] * 4)
    copier.load(cache.share, cache.pages(loaded, pool), mark(model.device)).result()
    for storage, layer in zip(cache.storages, computed, strict=True):
        expected = torch.zeros_like(layer)
        expected[loaded] = layer[saved]
        assert torch.equal(model.read(storage), expected)


@pytest.mark.parametrize("device", real_devices()[:1])
def test_an_encoder_cannot_take_more_than_its_share_of_a_device(device):
    total = torch.get_device_module(device).get_device_properties(device).total_memory
    limit_memory(device, 0.1)
    try:
        for share in (0.05, 0.06):  # the first block is given back to make room for the second
            torch.empty(int(share * total), dtype=torch.uint8, device=device)
        with pytest.raises(RuntimeError, match="out of memory"):
            torch.empty(int(0.11 * total), dtype=torch.uint8, device=device)
    finally:
        limit_memory(device, 1.0)


def test_a_pool_stays_mapped_only_while_it_is_used(monkeypatch):
    monkeypatch.setattr(pool_map, "_IDLE_S", 0.2)
    pools, pool = pool_map.PoolMap(), PoolFile(4096)
    mapped = weakref.ref(first := pools.open(pool.path))
    assert pools.open(pool.path) is first
    del first
    deadline = time.monotonic() + 30
    while mapped() is not None:
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("into", ["the cache", "the pool"])
def test_pieces_cross_a_channel(model, into):
    if model.other is None:
        pytest.skip("NCCL and HCCL need two devices")
    source = model.prepare(CONTENT, model.other)
    target = model.prepare(torch.zeros_like(CONTENT), CPU if into == "the pool" else None)
    copies, expected = scattered(source, target)
    sender, receiver = End(model.other, 2 << 20), End(model.device, 2 << 20)
    connect(sender, receiver, f"into {into}")
    hand_over(sender, Memory([source]), receiver, Memory([target]), copies)
    assert torch.equal(model.read(target), expected)
    for end in (sender, receiver):
        end.thread.submit(end.channel.close).result()
