import asyncio
import ctypes
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import AsyncMock, patch

import numpy as np
import pytest
import torch

from ray_epd.connectors import messages as m
from ray_epd.connectors.layout.copies import Copies
from ray_epd.connectors.layout.layout import NO_PAGE, Layout, Paging, Plane
from ray_epd.connectors.layout.planes import Attention, attention_planes
from ray_epd.connectors.layout.planner import Planner, UnmappableError
from ray_epd.connectors.ranks.kv_reader import KVReader, Load
from ray_epd.connectors.rpc.wire import Peers
from tests.support import layouts

CASES = 2000


@pytest.fixture(scope="module")
def arenas():
    return [layouts.new_arena() for _ in range(3)]


@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.ci) for n in range(250, CASES, 250))])
def test_plans_write_what_the_oracle_expects_and_nothing_else(arenas, first):
    source_arena, target_arena, scratch = arenas
    for seed in range(first, first + 250):
        case = layouts.Case(seed)
        sources, _ = case.build(case.source, case.ranks(case.source), source_arena, 0)
        for rank in layouts.targets(case):
            (target,), _ = case.build(case.target, [rank], target_arena, None)
            planner = Planner(sources, target)
            outline = planner.outline(case.source.tables, case.end, case.turn)
            for origin, copies in planner.plan(
                case.source.tables, case.target.tables, case.start, case.end, case.turn
            ).items():
                for source, to, size in zip(
                    copies.source.tolist(), copies.target.tolist(), copies.size.tolist(), strict=True
                ):
                    ctypes.memmove(to, source, size)
                sent = outline[origin][np.searchsorted(outline[origin].source, copies.source, "right") - 1]
                assert ((sent.source <= copies.source) & (copies.source + copies.size <= sent.source + sent.size)).all()
            layouts.assert_transferred(case, rank, target_arena, scratch)


@pytest.mark.parametrize("count", [252, CASES])
def test_the_cases_cover_every_feature(count):
    assert set().union(*(layouts.features(layouts.Case(seed)) for seed in range(count))) >= layouts.ALL_FEATURES


def layout(rank=0, block=4, dtype=torch.half, heads=2, share=0, name="a", order="", **paging):
    cache = torch.empty(16, heads, block, 8, dtype=dtype)
    planes = attention_planes(name, cache, Attention(Paging(0, block, **paging), 16, heads, share, order))
    return Layout(rank, tuple(replace(plane, address=0) for plane in planes))


@pytest.mark.parametrize(
    ("sources", "target", "setting"),
    [
        ([layout(block=4)], layout(block=8), "engine.block_size: 8"),
        ([layout()], layout(dtype=torch.bfloat16), "kv_cache_dtype"),
        ([layout()], layout(order="in NZ order"), "enable_kv_nz"),
        ([layout()], layout(span=2, shard=1), "cp_kv_cache_interleave_size: 4"),
        ([layout()], layout(name="draft"), "speculative_config"),
        ([layout()], layout(share=1), "tensor_parallel_size"),
    ],
)
def test_a_pair_that_cannot_be_mapped_names_the_setting(sources, target, setting):
    with pytest.raises(UnmappableError, match=setting):
        Planner(sources, target)


@pytest.mark.parametrize("head_major", [False, True])
@pytest.mark.parametrize("heads", [2, 4], ids=["told by the shape", "as many heads as tokens"])
def test_ascends_parts_are_read_in_either_order(heads, head_major):
    part = torch.empty((16, heads, 4, 8) if head_major else (16, 4, heads, 8), dtype=torch.uint8)
    (plane,) = attention_planes("a", [part], Attention(Paging(0, 4), 16, heads, 0, head_major=head_major))
    assert (plane.heads, plane.head_stride, plane.row_bytes) == ((heads, 32, 32) if head_major else (heads, 8, 8))


@pytest.mark.parametrize(("transport", "refused"), [("mooncake", True), ("p2p", False)])
def test_only_mooncake_refuses_to_read_token_by_token(transport, refused):
    def token_major(heads):
        cache = torch.empty(16, 4, heads, 8).transpose(1, 2)
        return Layout(0, tuple(attention_planes("a", cache, Attention(Paging(0, 4), 16, heads, 0))))

    async def load():
        reader = KVReader(token_major(2), SimpleNamespace(name=transport, read=AsyncMock(return_value=None)))
        answers = [m.RankList((m.Rank(token_major(4), ""),)), m.Confirmed()]
        with patch.object(Peers, "call", side_effect=answers):
            kv = m.HeldKV(
                worker=m.Address("127.0.0.1", 1, ""),
                job="theirs",
                tokens=4,
                cached_tokens=0,
                cacheable_tokens=0,
                tables=((1,),),
            )
            return await reader.load(Load("ours", kv, ((2,),), 0))

    loaded = asyncio.run(load())
    assert "transfer.backend: p2p" in loaded.error if refused else (loaded.error, loaded.nbytes) == (None, 256)


@pytest.mark.parametrize(
    ("first_head", "heads", "expected"), [(1, 1, [(1088, 5024, 8), (1104, 5032, 8)]), (0, 2, [(1080, 5048, 32)])]
)
def test_the_example_in_the_planners_docstring_holds(first_head, heads, expected):
    def rank(address, first_head, heads):
        plane = Plane("a", "", Paging(0, 4), address, 8 * heads, first_head, heads, head_stride=8, row_bytes=8)
        return Layout(0, (plane,))

    planner = Planner([rank(1000, 0, 2)], rank(5000, first_head, heads))
    (copies,) = planner.plan(((2, 5, 6),), ((0, 3, 4),), 4, 12).values()
    assert list(zip(copies.source, copies.target, copies.size, strict=True)) == expected


@pytest.mark.parametrize(("shard", "entry"), [(0, 1), (1, 0)])
def test_a_shard_reads_only_the_entries_in_which_it_has_a_token_of_the_range(shard, entry):
    """The example in the docstring of `_wanted_blocks`: block 2 is shard 0's part of entry 1."""
    ranks = [layout(rank, span=2, shard=rank, interleave=2) for rank in range(2)]
    plan = Planner(ranks, ranks[shard]).plan(((0, 1),), ((0, 1),), 6, 10)
    assert list(plan) == [shard] and (plan[shard].target.tolist(), plan[shard].nbytes) == ([entry * 128], 128)


def test_adjacent_pages_are_one_piece():
    (copies,) = Planner([layout()], layout()).plan(((3, 4, 5, 9),), ((7, 8, 9, 10),), 0, 16).values()
    assert (copies.source // 128).tolist() == [3, 9] and (copies.size // 128).tolist() == [3, 1]


def test_one_replica_serves_a_request_and_requests_spread_over_all():
    planner = Planner([layout(rank) for rank in range(4)], layout())
    assert [list(planner.plan(((0, 1),), ((0, 1),), 0, 8, turn)) for turn in range(4)] == [[0], [1], [2], [3]]


def test_a_page_that_the_source_has_dropped_is_an_error():
    with pytest.raises(UnmappableError, match="no longer holds"):
        Planner([layout()], layout()).plan(((NO_PAGE, 1),), ((0, 1),), 0, 8)


def test_chunks_cut_pieces_at_the_limit():
    copies = Copies(np.array([0, 100, 200]), np.array([1000, 2000, 3000]), np.array([3, 10, 2]))
    assert [list(zip(c.source, c.target, c.size, strict=True)) for c in copies.chunks(6)] == [
        [(0, 1000, 3), (100, 2000, 3)],
        [(103, 2003, 6)],
        [(109, 2009, 1), (200, 3000, 2)],
    ]
