"""Random pairs of engines with real tensors, and an oracle for what a transfer must leave in them.

The oracle works token by token from vLLM's rules, on tensors. The planner works on blocks and addresses. They share
no code.
"""

import random
from dataclasses import dataclass
from itertools import product
from math import prod

import numpy as np
import torch

from ray_epd.connectors.layout.layout import Layout, Paging
from ray_epd.connectors.layout.planes import Attention, RecurrentState, attention_planes, state_planes

ARENA_BYTES = 24 << 20
UNTOUCHED = 0x5A
GROUPS = {"full": 0, "mla": 0, "indexer": 0, "window": 1, "state": 2}
CHANNELS, CONV_ROWS = 4, 3
STATE_HEADS, STATE_ALIGNMENT = 8, 32


@dataclass
class Side:
    tp: int
    pp: int
    dcp: int
    pcp: int
    interleave: int
    kernel: int
    form: str
    tables: tuple = ()
    pages: int = 0


class Case:
    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.block = rng.choice([4, 8])
        self.kv_heads = rng.choice([1, 1, 2, 4, 8])
        self.dtype = rng.choice([torch.int32, torch.int16, torch.int8])  # the last stands for quantised KV
        self.conv_axis = rng.randrange(2)
        family = rng.choice([["full"], ["mla"], ["mla", "indexer"], ["full", "window"], ["full", "state"]])
        self.layers = [kind for _ in range(3) for kind in family][: max(3, 2 * len(family))]
        self.platform = "ascend" if "indexer" in family else rng.choice(["cpu", "cuda", "cuda", "ascend"])
        replicas = 8 if "mla" in family else 1 if "window" in family else 8 // self.kv_heads
        self.source, self.target = self._side(replicas), self._side(replicas)
        if self.source.dcp == self.target.dcp and rng.random() < 0.5:
            self.source.interleave = self.target.interleave = rng.choice([1, 2])
        if self.platform == "cpu":
            self.target.kernel = self.source.kernel
        self.end = max(1, rng.choice([1, 2, 3, 9, 17]) * self.block + rng.choice([-self.block + 1, -1, 0, 0, 1]))
        self.start = rng.choice([0, rng.randrange(-(-self.end // self.block)) * self.block])
        self.window = rng.choice([3, 2 * self.block])
        self.turn = rng.randrange(100)
        for side in (self.source, self.target):
            self.allocate(side)

    def _side(self, most_replicas):
        rng = self.rng
        dcp = rng.choice([d for d in (1, 1, 2, 4, 8) if d <= most_replicas])
        pcp = rng.choice([1, 1, 2])
        shards = 1 if "mla" in self.layers else self.kv_heads
        tp = rng.choice([t for t in (1, 2, 4, 8) if dcp == 1 or (t >= shards and t // shards * pcp >= dcp)])
        forms = {"cpu": ["heads"], "cuda": ["heads", "tokens", "heads_outside"], "ascend": ["pair", "one_page"]}
        kernel = self.block // rng.choice([1, 1, 2, 4])
        return Side(tp, rng.choice([1, 1, 2, 3]), dcp, pcp, self.block, kernel, rng.choice(forms[self.platform]))

    def allocate(self, side):
        blocks = -(-self.end // self.block)
        side.pages = blocks + 3
        tables = []
        for group, entries in enumerate([-(-blocks // side.dcp), blocks, blocks]):
            table = list(range(side.pages))
            if self.rng.random() < 0.7:
                self.rng.shuffle(table)
            dead = [0, max(0, self.end - self.window) // self.block, blocks - 1][group]
            tables.append(tuple([-1] * dead + table[dead:entries]))
        side.tables = tuple(tables)

    def ranks(self, side):
        return range(side.pp * side.pcp * side.tp)

    def build(self, side, ranks, arena, first_token):
        """Lays the ranks out in the arena. Fills the pages that have a token from `first_token` on, if given."""
        builder = _Builder(self, side, arena, first_token)
        layouts = [builder.rank(rank) for rank in ranks]
        return layouts, builder.used


def value(layer, token, head, channel):
    return ((layer * 1009 + token) * 131 + head * 17 + channel) * 2654435761 >> 7


class _Builder:
    def __init__(self, case, side, arena, first_token):
        self.case, self.side, self.arena, self.first_token, self.used = case, side, arena, first_token, 0

    def empty(self, *shape, dtype=None):
        dtype = dtype or self.case.dtype
        nbytes = prod(shape) * dtype.itemsize
        raw = self.arena[self.used : self.used + -(-nbytes // 8) * 8]
        self.used += len(raw)
        return raw.fill_(UNTOUCHED)[:nbytes].view(dtype).view(shape)

    def rank(self, rank):
        case, side = self.case, self.side
        stage, rest = divmod(rank, side.pcp * side.tp)
        pcp, tp = divmod(rest, side.tp)
        planes = []
        for index, kind in enumerate(case.layers):
            if index * side.pp // len(case.layers) == stage:
                planes += self.state(index, tp) if kind == "state" else self.attention(index, kind, tp, pcp)
        return Layout(rank, tuple(planes))

    def attention(self, index, kind, tp, pcp):
        case, side = self.case, self.side
        total = 1 if kind in ("mla", "indexer") else case.kv_heads
        heads, share = max(1, total // side.tp), tp * min(total, side.tp) // side.tp
        span = 1 if kind == "window" else side.dcp
        shard = (tp * side.pcp + pcp) % span if span > 1 and kind != "indexer" else None
        pages = side.pages * (span if kind == "indexer" else 1)
        blocks, n = pages * case.block // side.kernel, side.kernel
        if side.form == "heads":
            cache = self.empty(blocks, heads, n, CHANNELS)
        elif side.form == "tokens":
            cache = self.empty(blocks, n, heads, CHANNELS).transpose(1, 2)
        elif side.form == "heads_outside":
            cache = self.empty(heads, blocks, n, CHANNELS).transpose(0, 1)
        elif side.form == "pair":
            cache = (self.empty(blocks, n, heads, CHANNELS), self.empty(blocks, n, heads, CHANNELS))
        else:
            cache = self.empty(blocks, 3, n, heads, CHANNELS).unbind(1)[:2]  # with padding after K and V

        if self.first_token is not None:
            table = np.array(side.tables[GROUPS[kind]])
            token = np.arange(len(table) * case.block * span)
            if shard is None:
                block = token // case.block
                page, slot = table[block // span] * span + block % span, token % case.block
                mine = table[block // span] >= 0
            else:
                local = token // (side.interleave * span) * side.interleave + token % side.interleave
                page, slot = table[local // case.block], local % case.block
                mine = token // side.interleave % span == shard
            mine &= np.isin(page, page[mine & (token >= self.first_token) & (token < case.end)])
            token, place = token[mine], (page * case.block + slot)[mine]
            head = share * heads + np.arange(heads)
            for part, tensor in enumerate([cache.transpose(1, 2)] if torch.is_tensor(cache) else cache):
                values = value(index * 2 + part, token[:, None, None], head[:, None], np.arange(CHANNELS))
                tensor.numpy()[place // n, place % n] = values

        paging = Paging(GROUPS[kind], case.block, span, shard, side.interleave)
        order = "CPU" if case.platform == "cpu" else ""
        return attention_planes(f"layer{index}", cache, Attention(paging, pages, heads, share, order))

    def state(self, index, tp):
        case, side = self.case, self.side
        heads = STATE_HEADS // side.tp
        parts = (heads, heads, 2 * heads)
        conv_shape = (sum(parts), CONV_ROWS) if case.conv_axis == 0 else (CONV_ROWS, sum(parts))
        states = [
            RecurrentState(conv_shape, torch.int16, case.conv_axis, parts),
            RecurrentState((heads, 2, 2), torch.int32, 0, (heads,)),
        ]
        if case.platform == "ascend":
            cache = conv, ssm = [self.empty(side.pages, *state.shape, dtype=state.dtype) for state in states]
        else:
            split = -(-prod(conv_shape) * 2 // STATE_ALIGNMENT) * STATE_ALIGNMENT
            cache = self.empty(side.pages, 1, 1, split + heads * 16 + 8, dtype=torch.int8)
            conv = cache[:, 0, 0, : prod(conv_shape) * 2].view(torch.int16).unflatten(1, conv_shape)
            ssm = cache[:, 0, 0, split:-8].view(torch.int32).unflatten(1, (heads, 2, 2))
        if self.first_token is not None:
            page = side.tables[GROUPS["state"]][-1]
            columns = np.array([100 * p + tp * size + i for p, size in enumerate(parts) for i in range(size)])
            values = value(index, case.end, columns[:, None], np.arange(CONV_ROWS))
            conv.numpy()[page] = values.T if case.conv_axis else values
            head = tp * heads + np.arange(heads)
            ssm.numpy()[page] = value(index + 50, case.end, head[:, None], np.arange(4)).reshape(heads, 2, 2)
        return state_planes(f"layer{index}", cache, states, Paging(GROUPS["state"], case.block), tp, STATE_ALIGNMENT)


def new_arena():
    return torch.empty(ARENA_BYTES, dtype=torch.uint8)


def targets(case, count=2):
    ranks = case.ranks(case.target)
    return random.Random(case.turn).sample(ranks, min(count, len(ranks)))


def assert_transferred(case, rank, arena, scratch):
    """Every byte of the rank, the untouched ones too."""
    _, used = case.build(case.target, [rank], scratch, case.start)
    assert torch.equal(arena[:used], scratch[:used]), f"rank {rank} of {vars(case)}"


def features(case):
    source, target = case.source, case.target
    found = {*case.layers, case.platform, str(case.dtype), f"dcp {source.dcp}>{target.dcp}", f"pcp {source.pcp}"}
    flags = {
        "tp down": source.tp > target.tp,
        "tp up": source.tp < target.tp,
        "fewer heads than ranks": case.kv_heads < source.tp and "full" in case.layers,
        "unequal pp": source.pp != target.pp,
        "unequal kernel blocks": source.kernel != target.kernel,
        "token interleave": source.dcp > 1 and source.interleave < case.block,
        "cached prefix": case.start > 0,
        "short": case.end < case.block,
        "tail": case.end % case.block > 0,
    }
    return found | {name for name, present in flags.items() if present}


ALL_FEATURES = {
    *GROUPS,
    *("cpu", "cuda", "ascend", "torch.int8", "pcp 1", "pcp 2", "tp down", "tp up", "fewer heads than ranks"),
    *("unequal pp", "unequal kernel blocks", "token interleave", "cached prefix", "short", "tail"),
    *(f"dcp {a}>{b}" for a, b in product((1, 2, 4, 8), repeat=2) if 1 in (a, b)),
    "dcp 2>4",
    "dcp 4>2",
}
