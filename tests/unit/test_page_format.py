import ctypes

import numpy as np
import torch

from ray_epd.connectors.page_format import PageFormat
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


def test_pages_that_one_layout_saved_load_into_any_other_of_the_same_namespace():
    source_arena, target_arena, scratch = (layouts.new_arena() for _ in range(3))
    pool, seen = torch.empty(3, 1 << 20, dtype=torch.uint8), set()
    for seed in range(400):
        case = layouts.Case(seed)
        case.start, case.end = 0, -(-case.end // (8 * case.block)) * 8 * case.block  # only whole blocks are saved
        for side in (case.source, case.target):
            case.allocate(side)
        sources, _ = case.build(case.source, case.ranks(case.source), source_arena, 0)
        saved, loaded = (
            PageFormat(sources),
            PageFormat(case.build(case.target, case.ranks(case.target), scratch, None)[0]),
        )
        if case.source.dcp == case.target.dcp == 1:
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
