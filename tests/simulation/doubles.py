"""Stand-ins for vLLM and for a transport. Every token depends on every byte of KV, and KV on every embedding."""

import asyncio
import json
import os
from contextlib import asynccontextmanager
from zlib import crc32

import numpy as np

from ray_epd.app.routing.route import Demand
from ray_epd.connectors import messages as m
from ray_epd.connectors.layout.copies import TransferError, UnsettledError
from ray_epd.connectors.layout.layout import Layout, Paging, Plane
from ray_epd.connectors.messages.engine_limits import Item
from ray_epd.connectors.ranks.kv_reader import KVReader, Load
from ray_epd.connectors.rpc.wire import Inbox, dial

BLOCK, PAGES, HEADS, EMBEDDING_BYTES = 4, 64, 2, 200


def embedding(key):
    return (key * EMBEDDING_BYTES).encode()[:EMBEDDING_BYTES]


def kv_of(tokens, embeddings):
    """One byte for each token and head."""
    seed = crc32(b"".join(embeddings))
    return np.array(
        [[crc32(bytes([token, i, head]), seed) % 256 for i, token in enumerate(tokens)] for head in range(HEADS)],
        np.uint8,
    )


def next_token(kv):
    return crc32(np.ascontiguousarray(kv)) % 256


def answer(prompt, media, length):
    tokens = list(prompt)
    for _ in range(length):
        tokens.append(next_token(kv_of(tokens, map(embedding, media))))
    return tokens[len(prompt) :]


class Request:
    engine, preamble, replayed = None, 0, 0

    def __init__(self, prompt, media, length, poison=False):
        self.prompt, self.length, self.poison, self.tokens = prompt, length, poison, []
        self.media = {key: Item(key, 0, 1, 1) for key in media}

    demand = property(lambda self: Demand(len(self.prompt) + self.sent, dict.fromkeys(self.media, EMBEDDING_BYTES)))
    sent = property(lambda self: len(self.tokens))

    def _frames(self, tokens, items, length):
        return [bytearray(json.dumps([tokens, items, length, self.poison]).encode())]

    def _items(self, pixels):
        return [[key, key if key in pixels else None] for key in self.media]

    def for_encoder(self, key, name):
        return self._frames([], [[name, key]], 0)

    def for_prefill(self, pixels):
        return self._frames((self.prompt + self.tokens)[:-1], self._items(pixels), 0)

    def for_decode(self, pixels):
        return self._frames(self.prompt + self.tokens, self._items(pixels), self.length - self.sent)

    def deliver(self, output, kv, worker):
        self.tokens += output.frames[0]


class Transport:
    """Copies piece by piece. A read that fails goes on writing for a while, as Mooncake's does."""

    name = "simulated"

    def __init__(self, world, memory, endpoint):
        self.world, self.memory, self.endpoint, self.late = world, memory, endpoint, []
        world.memories[endpoint] = self

    def register(self, regions):
        pass

    async def read(self, endpoint, copies):
        world, source = self.world, self.world.memories[endpoint]
        if source.process.dead:
            raise TransferError("refused")
        pieces = list(zip(copies.source, copies.target, copies.size, strict=True))
        failing = world.rng.random() < world.failure_rate
        self.late.append(copy := asyncio.create_task(self._copy(source, pieces, 2 if failing else 0)))
        if failing:
            raise UnsettledError("timed out")
        await asyncio.shield(copy)

    async def _copy(self, source, pieces, delay):
        for origin, target, size in pieces:
            await asyncio.sleep(delay * self.world.rng.random() + self.world.latency())
            self.write(target, source.peek(origin, size))

    async def settled(self):
        if self.late:
            await asyncio.wait(self.late)

    def peek(self, address, size):
        return bytes(self.memory[address - self.base : address - self.base + size])

    def write(self, address, data):
        self.memory[address - self.base : address - self.base + len(data)] = data


class Engine:
    """Follows vLLM's contract with our plugins. Its ranks talk to the worker over real links."""

    engines = (0,)

    def __init__(self, world, process, role, ranks):
        self.world, self.process, self.role = world, process, role
        self.memory = bytearray(ranks * PAGES * (HEADS // ranks) * BLOCK)
        self.cache = np.frombuffer(self.memory, np.uint8).reshape(ranks, PAGES, HEADS // ranks, BLOCK)
        self.free, self.held, self.computed, self.running, self.ranks = list(range(PAGES)), {}, {}, {}, []

    async def start(self, address):
        self.address = address
        for rank, cache in enumerate(self.cache):
            transport = Transport(self.world, self.memory, f"{self.process.name}/{rank}")
            transport.base, transport.process = 0, self.process
            heads = cache.shape[1]
            plane = Plane(
                "kv", "u8", Paging(0, BLOCK), rank * cache.size, heads * BLOCK, rank * heads, heads, BLOCK, BLOCK
            )
            reader = KVReader(layout := Layout(rank, (plane,)), transport)
            link = await dial(address, lambda message, _, reader=reader: reader.settled(), watched=False)
            await link.call(m.Rank(0, layout, transport.endpoint), timeout=None)
            self.ranks.append((reader, link))
        await (await dial(address, self._export, watched=False)).call(m.Exporter(), timeout=None)

    async def _export(self, message, _):
        match message:
            case m.Inspect(name=name) if name in self.computed:
                return m.Shape("uint8", (EMBEDDING_BYTES,), EMBEDDING_BYTES)
            case m.Export(name=name, to=extent) if name in self.computed:
                data = self.computed[name]
                await asyncio.sleep(self.world.latency())
                with open(extent.path, "r+b") as pool:  # noqa: PTH123
                    os.pwrite(pool.fileno(), data, extent.offset)
                return m.Exported()
            case m.Forget(names=names):
                for name in names:
                    self.computed.pop(name, None)
        return None

    @asynccontextmanager
    async def run(self, job, engine, embeddings, pages):
        steps = Inbox()
        self.running[job.id] = True
        work = self.process.start(self._compute(job, embeddings, steps))
        try:
            yield steps
        finally:
            del self.running[job.id]
            await asyncio.wait([work])
            if job.stage == "prefill":
                await self.release(job.id, 0)

    async def release(self, job, engine):
        self._free(self.held.pop(job, []))

    def status(self):
        return m.WorkerStatus(
            running=len(self.running), waiting=len(self.computed), kv_blocks_held=PAGES - len(self.free)
        )

    def _free(self, pages):
        assert not set(pages) & set(self.free), "freed twice"
        self.cache[:, pages] = 0xEE
        self.free[:0] = pages  # so they are the next to be used

    def _allocate(self, tokens):
        pages, self.free = self.free[: -(-tokens // BLOCK)], self.free[-(-tokens // BLOCK) :]
        assert len(pages) * BLOCK >= tokens, "out of pages"
        return pages

    def _store(self, pages, kv, start):
        for token in range(start, kv.shape[1]):
            self.cache[:, pages[token // BLOCK], :, token % BLOCK] = kv[:, token].reshape(len(self.cache), -1)

    def _kv(self, pages, tokens):
        return self.cache[:, pages].transpose(0, 2, 1, 3).reshape(HEADS, -1)[:, :tokens]

    def _embedding(self, name, pixels, extents):
        if pixels is not None:
            return embedding(pixels)
        with open(extents[name].path, "rb") as pool:  # noqa: PTH123
            return os.pread(pool.fileno(), EMBEDDING_BYTES, extents[name].offset)

    async def _load(self, job, pages):
        async def load(reader, link):
            loaded = await reader.load(Load(job.id, job.kv, (tuple(pages),), 0))
            return loaded, link

        results = await asyncio.gather(*(load(*rank) for rank in self.ranks))
        arrived = not any(loaded.error for loaded, _ in results)
        if not arrived:
            self.held[job.id] = pages
        await asyncio.gather(*(link.call(loaded, timeout=None) for loaded, link in results))
        return arrived

    async def _in_chunks(self, job, tokens, items, pages, count):
        """After a preemption it gets the very same pages, which somebody else has used meanwhile."""
        self.cache[:, pages] = 0xEE
        await asyncio.sleep(self.world.latency() * 5)
        for end in range(BLOCK + 1, len(tokens), BLOCK + 1):
            if job.id in self.running:
                self._store(pages, kv_of(tokens[:end], [self._embedding(*item) for item in items]), 0)
                chunk = m.Computed(
                    job=job.id, engine=0, tokens=end, total=len(tokens), tables=(tuple(pages),), preemptions=count
                )
                await asyncio.gather(*(link.call(chunk, timeout=None) for _, link in self.ranks))

    async def _compute(self, job, extents, steps):
        tokens, items, length, poison = json.loads(job.request[0])
        await asyncio.sleep(self.world.latency() * 5)
        if poison:
            self.world.poisoned += 1
            return self.process.kill()
        pages, done = self._allocate(len(tokens) + length), 0
        if job.kv and await self._load(job, pages):
            done = job.kv.tokens
        elif job.kv:
            pages = self._allocate(len(tokens) + length)
        preemptions = self.world.rng.choice([0, 0, 1])
        if job.stage == "prefill" and self.world.rng.random() < 0.5:
            for count in range(preemptions + 1):
                await self._in_chunks(job, tokens, [(*item, extents) for item in items], pages, count)
        first = True
        while job.id in self.running:
            self._store(pages, kv_of(tokens, [self._embedding(*item, extents) for item in items]), done)
            if first:
                self.computed |= {name: embedding(pixels) for name, pixels in items if pixels}
            if job.stage == "prefill":
                self.held[job.id] = pages
                return steps.put(
                    m.HeldKV(
                        worker=self.address,
                        job=job.id,
                        engine=0,
                        tokens=len(tokens),
                        cached_tokens=0,
                        cacheable_tokens=0,
                        tables=(tuple(pages),),
                        preemptions=preemptions,
                    )
                )
            first, done, length = False, len(tokens), length - 1
            tokens.append(next_token(self._kv(pages, done)))
            steps.put(m.Output([bytearray(tokens[-1:])], 0, length <= 0))
            if length <= 0:
                break
            await asyncio.sleep(self.world.latency() * 5)
        return self._free(pages)
