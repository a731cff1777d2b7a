"""The pretend device is only of use if it punishes what a real one may punish."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ray_epd.connectors.device import crossing, page_copier
from ray_epd.connectors.device.streams import SideStream, mark
from tests.device import test_copies


@pytest.mark.parametrize("module", [crossing, page_copier])
def test_a_missing_wait_gives_a_wrong_byte(pretending, module, monkeypatch):
    monkeypatch.setattr(module, "wait", lambda event: None)
    with pytest.raises(AssertionError, match=r"assert False"):
        test_copies.test_a_save_follows_the_step_that_computed_it_and_a_load_the_step_that_cleared_its_blocks(
            pretending, False
        )


def test_a_wait_in_a_thread_with_no_device_opens_a_context_on_device_0(pretending):
    ThreadPoolExecutor(1).submit(mark(pretending.device).synchronize).result()
    assert pretending.pretend.contexts == {0, 3}


def test_a_copy_from_pageable_memory_blocks(pretending):
    torch.ones(8).to(pretending.device, non_blocking=True)
    assert pretending.pretend.waits.total() == 1 and not pretending.pretend.crossings[0].pinned


def test_streams_repeat_but_a_side_stream_is_never_the_models(pretending):
    pretend = pretending.pretend
    assert pretend.current_stream() in [pretend.Stream() for _ in range(32)]
    ours = {SideStream(pretending.device).thread().submit(pretend.current_stream).result() for _ in range(40)}
    assert len(ours) == 31 and pretend.current_stream() not in ours
