"""A rank's plugins on the pretend device: what they copy, take and wait for. The test's thread is the model's."""

import asyncio
import mmap
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from unittest.mock import patch

import numpy as np
import pytest
import torch

pytest.importorskip("ray_epd.actors.worker.jobs", reason="needs an installed ray-epd")

import msgspec

from ray_epd.connectors import messages as m
from ray_epd.connectors.device.memory import Memory
from ray_epd.connectors.layout.copies import Copies, TransferError
from ray_epd.connectors.messages.plugin_params import Settings
from ray_epd.connectors.pool.server import PoolServer
from ray_epd.connectors.ranks import embedding_rank
from ray_epd.connectors.ranks.embedding_rank import EmbeddingRank
from ray_epd.connectors.ranks.kv_rank import KVRank
from ray_epd.connectors.ranks.kv_reader import Load
from ray_epd.connectors.ranks.prefix_rank import Blocks, PrefixRank
from ray_epd.connectors.rpc.wire import listen, until_closed
from ray_epd.connectors.transports import collectives, p2p, p2p_channel
from tests.device.rig import End, KVCache, PoolFile, connect, hand_over, noise
from tests.device.worker import HOST, LOOP, Worker, run, until
from tests.support.fake_mooncake import Network
from tests.support.pretend_device import CUDA, raw

MIB = 1 << 20


def assert_the_model_never_waited(model):
    assert model.pretend.waits[threading.current_thread()] == 0
    assert model.pretend.contexts <= {model.device.index, model.other.index}


def assert_crossed_once_and_pinned(model, nbytes):
    crossings = model.pretend.crossings
    assert len(crossings) <= nbytes // (8 * MIB) and all(crossing.pinned for crossing in crossings)
    assert nbytes <= sum(crossing.nbytes for crossing in crossings) < 1.05 * nbytes  # the rest is indexes
    assert_the_model_never_waited(model)


@pytest.mark.parametrize("token_major", [False, True])
def test_8192_tokens_of_64_layers_are_saved_and_loaded_in_few_pinned_copies(pretending, token_major):
    model, worker, count = pretending, Worker(), 8192 // KVCache.BLOCK
    cache = KVCache(model.device, layers=64, blocks=count + 40, token_major=token_major)
    content = noise(cache.storages[0].numel()).view(cache.storages[0].shape)
    for n, storage in enumerate(cache.storages):
        torch.add(content, n, out=raw(storage))
    saved, loaded = (np.random.default_rng(seed).permutation(count + 40)[:count] for seed in (0, 1))
    pool, offsets = PoolFile(nbytes := count * cache.page_bytes), list(range(0, nbytes, cache.page_bytes))
    rank = PrefixRank(worker.address, 1, cache.layout, cache.layers)
    until(lambda: worker.jobs.prefixes.ranks.with_kv)

    async def write_pages():
        async with AsyncExitStack() as held:
            return await worker.jobs.prefixes.ranks.ask(held, m.WritePages("save", pool.path, offsets), m.Copied)

    with patch.object(mmap, "mmap", wraps=mmap.mmap) as mapping:
        rank.save("save", Blocks(np.zeros_like(saved), saved))
        assert run(write_pages()).nbytes == nbytes == 256 * MIB
        assert_crossed_once_and_pinned(model, nbytes)
        assert model.pretend.kernels.total() <= 3 * 64 and not model.pretend.kernels[threading.current_thread()]

        model.pretend.forget_counts()
        rank.load("job", 8192, Blocks(np.zeros_like(loaded), loaded), pool.path, offsets)
        assert until(rank.take_loaded) == {"job": True}
        assert_crossed_once_and_pinned(model, nbytes)
        assert model.pretend.kernels.total() <= 3 * 64 and not model.pretend.kernels[threading.current_thread()]
    assert mapping.call_count == 1
    for n, storage in enumerate(cache.storages):
        assert torch.equal(raw(storage)[loaded], content[saved] + n)


@pytest.mark.parametrize("node", ["the worker's", "another"])
def test_an_embedding_goes_to_the_pool_and_back_beside_the_steps(pretending, node, monkeypatch):
    if node == "another":
        monkeypatch.setattr(embedding_rank, "machine", lambda: "far away")
        monkeypatch.setattr(embedding_rank, "_read", None)
    model, worker, pool = pretending, Worker(), run(listen(HOST, PoolServer(64 * MIB, None).handle))
    rank = EmbeddingRank(worker.address, model.device, exports=True)
    content = noise(40 * MIB).view(torch.int16).view(-1, 4096)
    result, embedding = model.prepare(content), torch.empty(content.shape, dtype=torch.int16, device=model.device)
    model.pretend.forget_counts()

    encode = worker.start(m.Job(id="e", stage="encoder", request=[], pool=pool, publish={"name": "key"}))
    model.write_late([embedding], [result])
    rank.offer("name", embedding)
    worker.output("e", m.Output([], 0, True))
    assert run(encode.next()) == m.Published({"key": 40 * MIB})
    assert_crossed_once_and_pinned(model, 40 * MIB)

    model.pretend.forget_counts()
    prefill = worker.start(m.Job(id="p", stage="prefill", request=[], pool=pool, borrow={"key": pool}))
    assert run(worker.peers.call(worker.address, m.FetchEmbeddings("fetch", "p", ("key",))))
    loaded = rank.load("fetch", "key")
    assert_crossed_once_and_pinned(model, 40 * MIB)
    assert torch.equal(model.read(loaded), content)

    LOOP.call_soon_threadsafe(prefill.close)
    until(lambda: not rank._fetched and not rank._computed)


def test_an_encoder_is_timed_until_its_device_is_done(pretending):
    model, worker, done = pretending, Worker(), threading.Event()
    rank = EmbeddingRank(worker.address, model.device, exports=True)
    encode = worker.start(m.Job(id="e", stage="encoder", request=[], publish={"name": "key"}, embeddings=100))
    model.pretend.current_stream().put(done.is_set)
    rank.offer("name", torch.empty(8, device=model.device))
    worker.output("e", m.Output([], 0, True))
    threading.Timer(0.3, done.set).start()
    run(encode.next())
    assert 100 * worker.jobs.meter.speeds.embedding >= 0.3


@pytest.mark.parametrize(("mode", "buffer_size"), [("get", MIB), ("put_async", MIB), ("put_async", 64 << 10)])
def test_kv_is_handed_over_after_the_steps_on_both_sides(pretending, mode, buffer_size):
    """With the small buffer, KV that comes early waits in the pool."""
    model, pretend, pool = pretending, pretending.pretend, run(listen(HOST, PoolServer(MIB, None).handle))

    def rank_on(device):
        worker, cache = Worker(), KVCache(device, layers=3, blocks=8)
        settings = Settings(worker.address, "p2p", "tcp", mode, buffer_size)
        return worker, cache, KVRank(settings, HOST, cache.layout, cache.layers)

    (prefill, source, _), (decode, target, rank) = rank_on(model.other), rank_on(model.device)
    for n, storage in enumerate(source.storages):
        raw(storage).copy_(noise(storage.numel(), n).view(storage.shape))
    zeros = model.prepare(torch.zeros_like(raw(target.storages[0])))
    pretend.forget_counts()
    kv = m.HeldKV(worker=prefill.address, job="p", tokens=48, cached_tokens=0, cacheable_tokens=0, tables=((5, 1, 2),))
    held = prefill.start(m.Job(id="p", stage="prefill", request=[]))
    prefill.output("p", kv)
    run(held.next())

    async def hand_off(job):
        async with AsyncExitStack() as early:
            if mode != "get":
                assert (await decode.jobs.ranks.prefetch(early, m.Prefetch(job, kv, pool))).error is None
            prefetched.set()
            await until_closed()

    streams = []
    for job in ("first", "second", "third"):
        prefetched = threading.Event()
        holding = asyncio.run_coroutine_threadsafe(hand_off(job), LOOP)
        assert prefetched.wait(30)
        model.write_late(target.storages, [zeros] * 3)  # as vLLM clears fresh blocks
        rank.start(Load(job, kv, ((0, 7, 3),), 0))
        assert until(rank.take_ended) == {job: True}
        holding.cancel()
        streams.append(pretend.streams_taken)
    assert_the_model_never_waited(model)
    assert len(set(streams)) == 1 and all(crossing.pinned for crossing in pretend.crossings)
    assert any(not crossing.to_device for crossing in pretend.crossings) == (buffer_size < MIB)
    for ours, theirs in zip(target.storages, source.storages, strict=True):
        assert torch.equal(model.read(ours)[[0, 7, 3]], raw(theirs)[[5, 1, 2]])


def test_mooncake_reads_what_the_device_has_finished_from_memory_that_ascend_registers(pretending):
    model, pretend = pretending, pretending.pretend
    network = Network("cuda" if pretend.kind == CUDA else "ascend")

    def new_rank():
        worker, cache = Worker(), KVCache(model.device, layers=3, blocks=8, alignment=2 * MIB)
        settings = Settings(worker.address, "mooncake", "rdma" if pretend.kind == CUDA else "ascend", "get", 0)
        with network.process(pretend.entered_device):
            return worker, cache, KVRank(settings, HOST, cache.layout, cache.layers)

    (prefill, source, prefill_rank), (_, target, decode_rank) = new_rank(), new_rank()
    content = noise(source.storages[0].numel()).view(source.storages[0].shape)
    result, zeros = model.prepare(content), model.prepare(torch.zeros_like(content))
    pretend.forget_counts()
    job = prefill.start(m.Job(id="p", stage="prefill", request=[]))
    model.write_late(source.storages, [result] * 3)
    prefill_rank.offer([m.Computed(job="p", tokens=32, total=48, tables=((5, 1),), preemptions=0)])
    assert isinstance(run(job.next()), m.Computed)
    assert all(torch.equal(raw(storage), content) for storage in source.storages)

    prefill.output(
        "p",
        kv := m.HeldKV(
            worker=prefill.address,
            job="p",
            tokens=48,
            cached_tokens=0,
            cacheable_tokens=0,
            tables=((5, 1, 2),),
        ),
    )
    run(job.next())
    model.write_late(target.storages, [zeros] * 3)
    decode_rank.start(Load("d", kv, ((0, 7, 3),), 0))
    assert until(decode_rank.take_ended) == {"d": True}
    assert network.refusals == []
    assert_the_model_never_waited(model)
    assert all(torch.equal(model.read(storage)[[0, 7, 3]], content[[5, 1, 2]]) for storage in target.storages)


def test_a_stalled_peer_costs_one_transfer_and_its_late_bytes_harm_no_other(pretending, monkeypatch):
    model, network = pretending, pretending.network
    source, target = model.prepare(noise(4096), model.other), model.prepare(torch.zeros(4096, dtype=torch.uint8))
    copies = Copies(*np.array([[source.data_ptr()], [target.data_ptr()], [4096]]))
    sender, receiver = End(model.other, 16384), End(model.device, 16384)
    connect(sender, receiver, "stalls")
    network.stalled = True
    with monkeypatch.context() as impatient, pytest.raises(TransferError, match="no progress"):
        impatient.setattr(p2p_channel, "TIMEOUT_S", 0.1)
        hand_over(sender, Memory([source]), receiver, Memory([target]), copies)
    until(lambda: all(group.aborted or getattr(group, "destroyed", False) for group in network.groups))
    assert not any(group.watchdog_ends_the_process for group in network.groups)

    def free_slots():
        with patch.object(p2p_channel, "TIMEOUT_S", 0), pytest.raises(TransferError, match="no room"):
            slots = []
            while True:
                slots.append(receiver.staging.take())
        for slot in slots:
            receiver.staging.give_back(slot, None)
        return len(slots)

    assert free_slots() == (2 if model.pretend.kind == CUDA else 1)  # HCCL's receive is still queued
    network.stalled = False
    assert free_slots() == 2
    connect(sender, receiver, "goes on")
    hand_over(sender, Memory([source]), receiver, Memory([target]), copies)
    assert torch.equal(model.read(target), noise(4096))


def test_a_peer_that_dies_while_it_connects_holds_nothing_up(pretending, monkeypatch):
    model, meeting = pretending, p2p_channel.host_store(HOST)

    async def silent_peer(message, caller):
        caller.reply(m.Meet(meeting.port))
        await until_closed()

    monkeypatch.setattr(p2p, "_CONNECT_LIMIT_S", 0.5)
    cache = torch.empty(4096, dtype=torch.uint8, device=model.device)
    transport = p2p.P2P(HOST, Memory([cache]), torch.empty(16384, dtype=torch.uint8, device=model.device))
    endpoint = msgspec.json.encode(run(listen(HOST, silent_peer))).decode()
    try:
        with pytest.raises(TransferError, match="could not connect"):
            run(transport.read(endpoint, Copies(*np.array([[0], [cache.data_ptr()], [64]]))))
    finally:
        for link in model.network.links.values():
            link.both.abort()


def test_no_communicator_gets_a_stream_of_the_models_pool(pretending):
    model = pretending
    sender, receiver = End(model.other, 16384), End(model.device, 16384)
    for pairing in range(33):
        connect(sender, receiver, str(pairing))
    assert model.pretend.current_stream() not in [group.stream for group in model.network.groups]


@pytest.mark.parametrize("name", ["RANK_TABLE_FILE", "ROOTINFO_SUBCOMM_ENABLE"])
def test_hccl_is_refused_where_it_would_pair_ranks_of_one_engine(pretending, name, monkeypatch):
    monkeypatch.setenv(name, "1")
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(collectives.prepare, pretending.device).exception()
    assert (name in str(error)) == (pretending.pretend.kind != CUDA)
