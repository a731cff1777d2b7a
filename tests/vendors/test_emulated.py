"""The whole stack at an H100's speeds, from a cold start: what it routes where, and what it learns of the device.

The devices are emulated. The speeds that workers fit are compared with the emulator's, which they cannot read.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from benchmarks.emulated import model_folder, models, stacks, true_times
from ray_epd.connectors.step_time import Speeds, Work
from tests.support.media import ask, image, tokens
from tests.support.parity import assert_split
from tests.support.servers import eventually

pytestmark = pytest.mark.ci
SLOWDOWN = 16  # so that the host's own delays hardly count, also on a busy machine
STREAMS, PROMPT, IMAGE = 6, 6000, 2040  # the last is the embeddings of a 1080p image


@pytest.fixture(scope="module")
def emulation():
    with stacks.emulating("H100", SLOWDOWN) as emulation:
        yield emulation


@pytest.fixture(scope="module")
def split(emulation):
    args = {
        "model": model_folder.write_config(models.QWEN3_VL_4B, emulation.folder),
        "targets": {"first_token": "2s", "token_gap": "100ms"},
        "engine": {
            "limit_mm_per_prompt": {"video": 0},
            "mm_processor_kwargs": {"max_pixels": 1 << 21},
        },  # starts sooner
        "encoder": {"device_fraction": 0.5},
        "decode": {"engine": {"pipeline_parallel_size": 2}},
    }
    with stacks.ray_epd(emulation, args) as split:
        yield split
        split.wait_until_idle()


def describe(split, number):
    images = [image([number, n], (1920, 1080)) for n in range(4)]
    return split.openai.chat.completions.create(model=split.model, messages=ask(*images), max_tokens=2).id


def batches(emulation, worker):
    """The number of images in each step in which this worker has encoded any."""
    files = (Path(emulation.folder, f"{name.removeprefix('cuda:')}.batches") for name in worker["devices"])
    return [int(line) for file in files if file.exists() for line in file.read_text().split()]


@pytest.fixture(scope="module")
def traces(split):
    """The server's first requests: a few streams, and beside them long prompts and then images."""

    def complete(prompt, **options):
        return split.openai.completions.create(model=split.model, prompt=prompt, **{"max_tokens": 2} | options)

    with ExitStack() as streams, ThreadPoolExecutor(2) as threads:
        for number in range(STREAMS):
            next(streams.enter_context(complete(tokens(number, 20), max_tokens=9000, stream=True)))
        texts = [complete(tokens(100 + number, PROMPT)).id for number in range(3)]
        images = list(threads.map(partial(describe, split), range(4)))
    return [split.trace(name) for name in texts], [split.trace(name) for name in images]


@pytest.fixture(scope="module")
def truth(emulation, split):
    return true_times.TrueTimes(emulation, split.tokenizer, {})


def speeds(split, role):
    (worker,) = split.workers(role)
    return Speeds(**worker["speeds"])


def link(emulation):
    """Each of decode's two stages reads its half through a card of its own."""
    return true_times.link(emulation, 1) / 2


def test_the_link_is_measured_before_the_first_request(split, emulation):
    decode = speeds(split, "decode")
    assert "link" not in decode.guessed and decode.link == pytest.approx(link(emulation), rel=0.5)


def test_an_encoder_with_part_of_a_device_has_encoded_the_largest_image_as_it_started(split, emulation):
    (encoder,) = split.workers("encoder")
    assert (encoder["sharing"], batches(emulation, encoder)) == ("turns", [1, 1])


def test_long_prompts_beside_streams_are_split_from_the_first_on(traces):
    for trace in traces[0]:
        assert_split(trace)


def test_images_go_through_the_encoder(traces):
    for trace in traces[1]:
        assert_split(trace, encoded=4)


@pytest.mark.usefixtures("traces")
def test_the_workers_have_learnt_the_devices_speeds(split, truth, emulation):
    encoder, prefill, decode = (speeds(split, role) for role in ("encoder", "prefill", "decode"))
    prompt, batch = Work(tokens=PROMPT, pairs=PROMPT**2 // 2), Work(STREAMS // 2, 500 * STREAMS // 2)
    shares = {
        "image": encoder.embedding * IMAGE / truth.tower([IMAGE]),
        "prompt": prefill.seconds(prompt) / truth.language(prompt),
        "ITL through two stages": decode.seconds(batch.times(2)) / truth.language(batch),
        "link": decode.link / link(emulation),
        "copy": prefill.copy / truth.copy(1),
    }
    print(shares)
    assert shares == pytest.approx(dict.fromkeys(shares, 1), rel=0.2)


@pytest.mark.usefixtures("traces")
def test_chunks_beside_streams_keep_the_itl_target_through_two_stages(split, truth):
    """With no prefill worker, decode computes a long prompt itself."""
    split.http.post("/epd/scale", json={"prefill": 0}).raise_for_status()
    eventually(lambda: not split.workers("prefill"))
    options = {"model": split.model, "prompt": tokens(7, 20), "max_tokens": 9000, "stream": True}
    with split.openai.completions.create(**options) as stream, ThreadPoolExecutor(1) as thread:
        next(stream)
        long = thread.submit(split.openai.completions.create, model=split.model, prompt=tokens(8, 30_000), max_tokens=1)
        arrivals = sum(1 for _ in iter(lambda: long.done() or next(stream), True))
    # Counted in tokens and not timed: the prompt needs so many rounds at least, if none is longer than the target.
    rounds = truth.language(Work(tokens=30_000, pairs=30_000**2 // 2)) / 2 / (0.1 * SLOWDOWN)
    assert arrivals > rounds and split.trace(long.result().id)["route"]["prefill"] is None


@pytest.mark.usefixtures("traces")
def test_a_step_beside_streams_encodes_no_second_image_for_a_prompt_that_waits(split, emulation):
    """Two such images and a chunk would break the ITL target."""
    split.http.post("/epd/scale", json={"encoder": 0, "prefill": 0}).raise_for_status()
    eventually(lambda: not split.workers("encoder") and not split.workers("prefill"))
    (decode,) = split.workers("decode")
    before = len(batches(emulation, decode))
    options = {"model": split.model, "prompt": tokens(9, 20), "max_tokens": 9000, "stream": True}
    with split.openai.completions.create(**options) as stream, ThreadPoolExecutor(4) as threads:
        next(stream)
        list(threads.map(partial(describe, split), range(10, 14)))
    assert batches(emulation, decode)[before:] == [1] * 16
