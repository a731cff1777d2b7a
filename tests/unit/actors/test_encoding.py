"""Encoding, which each request needs several times."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest

pytestmark = pytest.mark.ci  # they import vLLM


def test_it_leaves_nothing_to_the_garbage_collector():
    from ray_epd.actors.engine.encoding import encode

    encode("the first call makes the encoder")
    gc.collect()
    encode([1, 2])
    assert gc.collect() == 0


def test_threads_keep_their_tensors_apart():
    import torch
    from vllm.v1.serial_utils import MsgpackDecoder

    from ray_epd.actors.engine.encoding import encode

    sent = [[torch.full((300,), number)] * 200 for number in range(40)]
    with ThreadPoolExecutor(4) as threads:
        encoded = list(threads.map(encode, sent))
    decode = MsgpackDecoder(list[torch.Tensor]).decode
    assert [torch.cat(decode(frames)).unique().tolist() for frames in encoded] == [[number] for number in range(40)]
