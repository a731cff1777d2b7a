import ctypes

import numpy as np
import pytest
import torch

from ray_epd.connectors.layout import page_format
from ray_epd.connectors.layout.layout import Layout, Paging
from ray_epd.connectors.layout.page_format import PageFormat
from ray_epd.connectors.layout.planes import Attention, attention_planes
from tests.support import layouts


def move(case, side, form, rank, pool, *, save):
    """Page n of a group is its n-th block, if the case is about that one."""
    for group, table in enumerate(side.tables):
        tokens = case.block * (side.dcp if group == 0 else 1)
        entries = np.array([n for n, page in enumerate(table) if page >= 0 and (n + 1) * tokens > case.start], np.int64)
        pages = pool[group].data_ptr() + entries * form.page_bytes[group]
        for copies in form.share(rank).batches(np.full_like(entries, group), np.array(table)[entries], pages, 1 << 16):
            for block, page, size in np.stack([copies.source, copies.target, copies.size], 1).tolist():
                ctypes.memmove(*((page, block) if save else (block, page)), size)


def token_major(ranks):
    caches = [torch.empty(2, 128, 8 // ranks, 256, dtype=torch.uint8).transpose(1, 2) for _ in range(ranks)]
    layers = [Attention(Paging(0, 128), 2, 8 // ranks, rank) for rank in range(ranks)]
    return [Layout(n, tuple(attention_planes("layer", caches[n], layers[n]))) for n in range(ranks)]


@pytest.mark.parametrize(("ranks", "piece"), [(1, 128 * 2048), (2, 1024), (4, 512)])
def test_token_major_pages_are_not_sorted_by_head_and_are_shared_whatever_the_ranks(ranks, piece):
    form, zero = PageFormat(engine := token_major(ranks)), np.zeros(1, np.int64)
    (copies,) = form.share(engine[-1]).batches(zero, zero, zero, 1 << 20)
    assert set(copies.size) == {piece}
    assert form.namespace == PageFormat(token_major(1)).namespace


@pytest.mark.parametrize("all_by_head", [False, pytest.param(True, marks=pytest.mark.ci)])
def test_pages_that_one_layout_saved_load_into_any_other_of_the_same_namespace(all_by_head, monkeypatch):
    if all_by_head:  # the rows of these tiny caches are all small
        monkeypatch.setattr(page_format, "_SMALL_ROW", 0)
    source_arena, target_arena, scratch = (layouts.new_arena() for _ in range(3))
    pool, seen = torch.empty(3, 1 << 20, dtype=torch.uint8), set()
    for seed in range(300):
        case = layouts.Case(seed)
        case.start, case.end = 0, -(-case.end // (8 * case.block)) * 8 * case.block  # only whole blocks are saved
        for side in (case.source, case.target):
            case.allocate(side)
        sources, _ = case.build(case.source, case.ranks(case.source), source_arena, 0)
        saved, loaded = (
            PageFormat(sources),
            PageFormat(case.build(case.target, case.ranks(case.target), scratch, None)[0]),
        )
        if all_by_head and case.source.dcp == case.target.dcp == 1:
            assert saved.namespace == loaded.namespace or case.platform == "cpu", seed
        if saved.namespace != loaded.namespace:
            continue
        seen |= layouts.features(case)
        for rank in sources:
            move(case, case.source, saved, rank, pool, save=True)
        for rank in layouts.targets(case, 1):
            move(case, case.target, loaded, case.build(case.target, [rank], target_arena, None)[0][0], pool, save=False)
            layouts.assert_transferred(case, rank, target_arena, scratch)
    assert seen >= {*layouts.GROUPS, "tp up", "tp down", "unequal pp", "unequal kernel blocks", "dcp 2>2"}
