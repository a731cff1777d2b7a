"""A stand-in for vLLM, which follows its contract with our plugins."""

import asyncio
import itertools
import json
import os
from collections import Counter
from contextlib import asynccontextmanager, suppress

import numpy as np
import torch

from ray_epd.connectors import messages as m
from ray_epd.connectors.device.memory import Memory
from ray_epd.connectors.layout.layout import Layout, Paging, Plane
from ray_epd.connectors.layout.prefix_keys import CacheSpec, Group, Hashing, brief
from ray_epd.connectors.ranks.kv_reader import Load
from ray_epd.connectors.ranks.prefix_rank import Blocks
from ray_epd.connectors.rpc.wire import CallError, Inbox, dial
from tests.simulation.model import BLOCK, EMBEDDING_BYTES, HEADS, block_hashes, embedding, kv_of, next_token
from tests.simulation.ranks import P2P, LoopKVRank, LoopPrefixRank, Mooncake, PageCopier

PAGES = 96
GROUP = Group(0, BLOCK, None)
SPEC = CacheSpec(Hashing(BLOCK, ""), (GROUP,), pooled=True)


class BlockPool:
    """Requests share cached pages. A page that is given up is overwritten at once, and is the next to be used."""

    def __init__(self, cache, kept, on_drop):
        """Keeps at most `kept` cached pages that nobody uses. `on_drop` gets each other page, and its key or None."""
        self.cache, self.kept, self.on_drop = cache, kept, on_drop
        self.free, self.users, self.idle = list(range(PAGES)), Counter(), []
        self.cached, self.keys = {}, {}  # pages by key, and the reverse

    def allocate(self, tokens, keys=()):
        """Returns pages for so many tokens, and how many of them are cached ones, of a prefix with these keys."""
        hits = [self.cached[key] for key in itertools.takewhile(self.cached.__contains__, keys)]
        self.idle = [page for page in self.idle if page not in hits]
        new = -(-tokens // BLOCK) - len(hits)
        assert new <= len(self.free), "out of pages"
        pages, self.free = hits + self.free[:new], self.free[new:]
        self.users.update(pages)
        return pages, len(hits)

    def remember(self, keys, pages):
        """Caches whole pages, and returns the keys that are new."""
        new = {key: page for key, page in zip(keys, pages, strict=False) if key not in self.cached}
        self.cached |= new
        self.keys |= {page: key for key, page in new.items()}
        return list(new)

    def release(self, pages):
        for page in reversed(pages):
            assert self.users[page], "freed twice"
            self.users[page] -= 1
            if not self.users[page]:
                (self.idle.append if page in self.keys else self._drop)(page)
        while len(self.idle) > self.kept:
            self._drop(self.idle.pop(0))

    def _drop(self, page):
        self.cached.pop(key := self.keys.pop(page, None), None)
        self.cache[:, page] = 0xEE
        self.free.insert(0, page)
        self.on_drop(page, key)


class Engine:
    """Its scheduler and ranks talk to the worker over real links. `weights` changes its KV, embeddings and tokens."""

    cache_used = float
    is_held_up = bool  # by another rank of its gang

    def __init__(self, cluster, process, role, ranks, weights=0):
        self.cluster, self.world, self.process, self.role, self.weights = cluster, cluster.world, process, role, weights
        self.memory = torch.zeros(PAGES * HEADS * BLOCK, dtype=torch.uint8)
        self.cache = self.memory.numpy().reshape(ranks, PAGES, HEADS // ranks, BLOCK)
        self.blocks = BlockPool(self.cache, self.world.rng.choice(cluster.kept_pages), self._dropped)
        self.caches_prefixes = cluster.share_prefixes and role != "encoder"
        self.held, self.computed, self.running, self.sending = {}, {}, set(), []
        self.kv_ranks, self.prefix_ranks = [], []
        self.intact, self.save_ids = {}, map(str, itertools.count())  # the pages of each save that may be confirmed
        self.told = None

    async def start(self, address):
        self.address, memory, flat = address, Memory([self.memory]), self.memory.numpy()
        for rank, cache in enumerate(self.cache if self.role != "encoder" else ()):
            heads = cache.shape[1]
            plane = Plane(
                "kv", "u8", Paging(0, BLOCK), cache.ctypes.data, heads * BLOCK, rank * heads, heads, BLOCK, BLOCK
            )
            layout, kind = Layout(rank, (plane,)), Mooncake if self.cluster.transfer == "mooncake" else P2P
            transport = kind(self.cluster, self.process, f"{self.process.name}/{rank}", flat)
            self.kv_ranks.append(LoopKVRank(layout, memory, transport, self.world.rng.choice([1, 64, 1024])))
            if self.caches_prefixes:
                self.prefix_ranks.append(LoopPrefixRank(layout, memory, PageCopier(self.process, flat)))
        await asyncio.gather(
            self._join(address),
            *(rank.join(address) for rank in self.kv_ranks),
            *(rank.join(address, len(self.cache)) for rank in self.prefix_ranks),
        )

    async def _join(self, address):
        self.link = await dial(address, self._handle, watched=False)
        await self.link.call(m.Exporter(), timeout=None)
        if self.caches_prefixes:
            await self.link.call(m.CacheShape(SPEC), timeout=None)

    async def _handle(self, message, _):
        match message:
            case m.ConfirmSave(save=save):
                return m.Confirmed() if self.intact.pop(save, None) else None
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

    # What `Jobs` calls

    @asynccontextmanager
    async def run(self, job, embeddings, pages):
        steps = Inbox()
        self.running.add(job.id)
        work = self.process.start(self._compute(job, embeddings, pages, steps))
        try:
            yield steps
        finally:
            self.running.remove(job.id)
            await asyncio.wait([work])
            if job.stage == "prefill":
                await self.release(job.id)

    async def release(self, job):
        self.blocks.release(self.held.pop(job, []))

    def status(self):
        return m.WorkerStatus(
            running=len(self.running), waiting=len(self.computed), kv_blocks_held=self.blocks.users.total()
        )

    def holdings(self):
        ranks = sum(rank.holdings() for rank in (*self.kv_ranks, *self.prefix_ranks))
        return len(self.running) + len(self.computed) + self.blocks.users.total() + len(self.intact) + ranks

    # A request's way

    async def _compute(self, job, extents, pooled, steps):
        tokens, items, length, poison = json.loads(job.request[0])
        await asyncio.sleep(self.world.latency() * 5)
        if poison:
            self.cluster.poisoned += 1
            return self.process.kill()
        await self._wait_until_sent()
        media = [name for name, _ in items]

        def compute(end):
            return kv_of(tokens[:end], [self._embedding(*item, extents) for item in items], self.weights)

        keys = self._keys(tokens[:-1], media)
        pages, cached, done = await self._start(job, len(tokens) + length, keys, pooled)
        if job.left_out and not done:  # all media lie at the first token
            self.cluster.seen["needed pixels"] += 1
            steps.put(m.NeedsPixels())
            return self.blocks.release(pages)
        items = [(name, name if name in job.left_out else pixels) for name, pixels in items]  # as their KV has them
        preemptions = self.world.rng.choice([0, 0, 1])
        if job.stage == "prefill" and not self.cluster.prefetch and self.world.rng.random() < 0.5:
            for count in range(preemptions + 1):
                await self._in_chunks(job, len(tokens), compute, pages, done, count)
        if job.id in self.running:
            self.computed |= {name: embedding(pixels, self.weights) for name, pixels in items if name in job.publish}
        while job.id in self.running:
            if self.is_held_up():
                self.cluster.seen["hung in a collective"] += 1
                await asyncio.sleep(0.25)
                continue
            self._store(pages, compute(len(tokens)), done)
            done = len(tokens)
            if self.caches_prefixes and done // BLOCK > cached:
                self._cache(job, self._keys(tokens, media), pages, cached)
                cached = done // BLOCK
            if job.stage == "prefill":
                return steps.put(self._hold(job, done, pages, preemptions))
            tokens.append(next_token(self._kv(pages, done), self.weights))
            steps.put(m.Output([bytearray(tokens[-1:])], 0, (length := length - 1) <= 0))
            if length <= 0:
                break
            await asyncio.sleep(self.world.latency() * 5)
        return self.blocks.release(pages)

    async def _start(self, job, size, keys, pooled):
        """Returns pages for `size` tokens, how many of them were cached here, and how many tokens have their KV."""
        pages, cached = self.blocks.allocate(size, keys)
        done, extents = cached * BLOCK, [pooled[key] for key in itertools.takewhile(pooled.__contains__, keys[cached:])]
        self.cluster.seen["own cache"] += cached > 0
        if job.kv and job.kv.tokens > done:
            self.held[job.id] = pages  # if the load fails, until the worker releases them
            load = Load(job.id, job.kv, (tuple(pages),), done)
            if self.cluster.prefetch:
                spooled = all(job.id in rank._spools for rank in self.kv_ranks)
                self.cluster.seen["prefetched" if spooled else "not prefetched"] += 1
            if not all(await asyncio.gather(*(rank.arrival(load) for rank in self.kv_ranks))):
                pages, cached = self.blocks.allocate(size, keys)
                return pages, cached, cached * BLOCK
            self.cluster.seen["partly transferred"] += cached > 0
            return self.held.pop(job.id), cached, job.kv.tokens
        if extents:
            blocks, tokens = _blocks(pages[cached : cached + len(extents)]), len(extents) * BLOCK
            load = (job.id, tokens, blocks, extents[0].path, [extent.offset for extent in extents])
            if all(await asyncio.gather(*(rank.arrival(*load) for rank in self.prefix_ranks))):
                self.cluster.seen["near pool" if job.pages_at == job.pool else "far pool"] += 1
                done += tokens
        return pages, cached, done

    async def _in_chunks(self, job, total, compute, pages, start, count):
        """After a preemption it gets the very same pages, which somebody else has used meanwhile."""
        self.cache[:, pages[start // BLOCK :]] = 0xEE
        if count:
            await asyncio.sleep(self.world.latency() * 5)
        for end in range(start + BLOCK + 1, total, BLOCK + 1):
            if job.id in self.running:
                self._store(pages, compute(end), start)
                chunk = m.Computed(job=job.id, tokens=end, total=total, tables=(tuple(pages),), preemptions=count)
                await asyncio.gather(*(rank.call(chunk) for rank in self.kv_ranks))

    def _hold(self, job, tokens, pages, preemptions):
        self.held[job.id] = pages
        if self.cluster.transfer == "put":
            self.sending.append(job.id)
        return m.HeldKV(worker=self.address, job=job.id, tokens=tokens, tables=(tuple(pages),), preemptions=preemptions)

    async def _wait_until_sent(self):
        """In `put` mode, no prompt is begun until the KV of earlier ones has left."""
        if sending := tuple(self.sending):
            self.cluster.seen["waited for a send"] += any(job in self.running for job in sending)
            with suppress(CallError):
                await self.kv_ranks[0].call(m.AwaitJobs(sending), 30)
            self.sending = [job for job in self.sending if job not in sending]

    def _store(self, pages, kv, start):
        for token in range(start, kv.shape[1]):
            self.cache[:, pages[token // BLOCK], :, token % BLOCK] = kv[:, token].reshape(len(self.cache), -1)

    def _kv(self, pages, tokens):
        return self.cache[:, pages].transpose(0, 2, 1, 3).reshape(HEADS, -1)[:, :tokens]

    def _embedding(self, name, pixels, extents):
        if pixels is not None:
            return embedding(pixels, self.weights)
        with open(extents[name].path, "rb") as pool:  # noqa: PTH123
            return os.pread(pool.fileno(), EMBEDDING_BYTES, extents[name].offset)

    # The prefix cache

    def _keys(self, tokens, media):
        return [f"{GROUP.index}/{digest}" for digest in block_hashes(tokens, media)] if self.caches_prefixes else []

    def _cache(self, job, keys, pages, first):
        """Caches the whole pages, and saves those from `first` on. Nothing keeps them from being reused meanwhile."""
        if added := self.blocks.remember(keys, pages):
            self._tell_in_order(m.CacheChanged(list(map(brief, added)), []))
        save, ends = next(self.save_ids), range((first + 1) * BLOCK, len(keys) * BLOCK + 1, BLOCK)
        self.intact[save] = pages[first : len(keys)]
        saved = [SPEC.page(GROUP, end, ends[-1], lambda n: keys[n // BLOCK - 1].partition("/")[2]) for end in ends]
        for rank in self.prefix_ranks:
            rank.save(save, _blocks(self.intact[save]))
        message = m.Save(id=save, attempt=job.attempt, pages=saved, supersedes=[])
        self.process.start(self.link.call(message, timeout=None))

    def _dropped(self, page, key):
        for save in [save for save, pages in self.intact.items() if page in pages]:
            self.cluster.seen["spoilt save"] += 1
            del self.intact[save]
        if key:
            self._tell_in_order(m.CacheChanged([], [brief(key)]))

    def _tell_in_order(self, message):
        """Calls overtake each other in this world, which a feed of changes need not survive."""

        async def tell(earlier):
            if earlier:
                await asyncio.wait([earlier])
            await self.link.call(message, timeout=None)

        self.told = self.process.start(tell(self.told))


def _blocks(pages):
    return Blocks(np.zeros(len(pages), np.int64), np.array(pages, np.int64))
