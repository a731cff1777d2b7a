"""The tests that a worker must pass before it is ready: finite logprobs, a KV hand-off, and a media item.

In the media test, one worker encodes a dummy item. The result is the *sample*, whose embedding the other workers must
then load.
"""

import asyncio
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from uuid import uuid4

import numpy as np
import torch
from vllm.config import ModelConfig
from vllm.config.multimodal import AudioDummyOptions, ImageDummyOptions, MultiModalDummyOptions, VideoDummyOptions
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.multimodal.processing import TimingContext
from vllm.multimodal.utils import strip_covered_mm_data
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreOutputs, FinishReason
from vllm.v1.serial_utils import MsgpackDecoder

from ray_epd.actors.engine.client import VllmEngine, encode_request, lora_request, text_request
from ray_epd.actors.engine.step_outputs import logprobs_of
from ray_epd.actors.transport_choice import HAND_OFF_FAILED
from ray_epd.actors.worker.embeddings import Embeddings
from ray_epd.actors.worker.ranks import Ranks
from ray_epd.actors.worker.spec import MediaSample
from ray_epd.configs.errors import DeploymentError
from ray_epd.connectors import messages as m
from ray_epd.connectors.layout.planner import Planner, UnmappableError
from ray_epd.connectors.messages.engine_limits import Item
from ray_epd.connectors.rpc.wire import CallError, Inbox, Peers, expect
from ray_epd.connectors.step_time import measuring_prompts

logger = logging.getLogger(__name__)

_TIMEOUT_S = 300.0  # an engine's first step may compile kernels
_SLOT_WAIT_S = 30.0  # how long a LoRA's test may wait, as when streams with other adapters fill all of `max_loras`
_PROMPT = list(range(1, 9))
_SHORT_TOKENS = 4
_MEASURED_STEPS = 16
_STEP_REPORT_S = 0.25  # by then the engine has reported its last steps
_NOT_FINITE = "mend the checkpoint, or if its numbers overflow, set `engine.dtype` to a wider type"
_NAME = "ray-epd-probe"  # the test item's key; no client's item can have it, since their keys are hashes
# The sizes to try for the test item; the one with the fewest tokens is used. A narrow image is among them because some
# processors enlarge an image and cut it into tiles, and make fewer tiles of a strip than of a square.
_SMALL = {
    "image": [ImageDummyOptions(width=224, height=224), ImageDummyOptions(width=224, height=56)],
    "audio": [AudioDummyOptions(length=16_000)],
    "video": [VideoDummyOptions(num_frames=4, width=224, height=224)],
}


class NotFiniteError(DeploymentError):
    """The weights, or what they compute, have an inf or a NaN."""


async def check_weights(engine: VllmEngine, *, generates: bool) -> None:
    """Raises NotFiniteError unless the loaded weights are finite, and so are a short prompt's logprobs."""
    if name := await engine.nonfinite_weight():
        raise NotFiniteError(f"its weight {name} has values that are not finite; {_NOT_FINITE}")
    if generates:
        await _generate(engine, None)


async def check_adapter(engine: VllmEngine, adapter: m.Adapter, *, generates: bool) -> None:
    """Raises DeploymentError unless a short prompt's logprobs are finite with this LoRA.

    The ranks have already checked that the LoRA's weights are finite. On a worker that is too busy to run the prompt
    soon, that check has to be enough.
    """
    try:
        async with asyncio.timeout(_SLOT_WAIT_S):
            if generates:
                await _generate(engine, adapter)
    except TimeoutError:
        logger.warning("LoRA '%s' was not tested here, since other requests kept the engine busy", adapter.name)
    except CallError as error:
        raise DeploymentError(str(error)) from None


async def _generate(engine: VllmEngine, adapter: m.Adapter | None) -> None:
    request = _request(_PROMPT, None, logprobs=0, adapter=adapter)
    async with engine.run(m.Job(id=uuid4().hex, stage="decode", request=request), {}, {}) as steps:
        await _succeed(steps)


async def measure_alone(engine: VllmEngine) -> None:
    """Runs a few prompts and short answers on rank 0 of a gang, while its steps wait for no other rank."""
    limits = engine.limits
    for length in measuring_prompts(min(limits.sequence // 2, limits.prompt)):
        request = text_request([1] * length, SamplingParams(max_tokens=_MEASURED_STEPS, temperature=0, ignore_eos=True))
        request.cache_salt = uuid4().hex
        async with engine.run(m.Job(id=uuid4().hex, stage="decode", request=encode_request(request)), {}, {}) as steps:
            while not expect(m.Output, await steps.next(_TIMEOUT_S)).finished:
                pass
    await asyncio.sleep(_STEP_REPORT_S)


async def move_kv(engine: VllmEngine, ranks: Ranks, prefill: m.Address, decode: m.Address, most_tokens: int) -> None:
    """Runs on the decode worker. Raises unless prefill's layout fits decode's, and a short prompt's KV arrives.

    Prompts of up to `most_tokens` follow, so that routing knows the speeds of prefill and the link from the start.
    """
    peers = Peers()
    try:
        sources = [rank.layout for rank in expect(m.RankList, await peers.call(prefill, m.GetRanks())).ranks]
        for rank in ranks.with_kv:
            await asyncio.to_thread(Planner, sources, rank.layout)  # raises if the layouts do not fit
        for length in (_SHORT_TOKENS, *measuring_prompts(most_tokens)):
            await _hand_off(peers, prefill, decode, *engine.probe_requests(length))
    except (UnmappableError, CallError) as error:
        raise DeploymentError(f"{HAND_OFF_FAILED}: {error}") from None
    finally:
        peers.drop(prefill)
        peers.drop(decode)


async def _hand_off(peers: Peers, prefill: m.Address, decode: m.Address, head: m.Frames, whole: m.Frames) -> None:
    with await peers.open(prefill, m.Job(id=uuid4().hex, stage="prefill", request=head)) as held:
        while isinstance(reply := await held.next(_TIMEOUT_S), m.Computed):
            pass
        job = m.Job(id=uuid4().hex, stage="decode", request=whole, kv=expect(m.Prefilled, reply))
        with await peers.open(decode, job) as decoding:
            while not isinstance(reply := await decoding.next(_TIMEOUT_S), m.Output):
                if failure := expect(m.Loaded, reply).error:
                    raise CallError(failure)


async def encode(engine: VllmEngine, ranks: Ranks, model: ModelConfig) -> MediaSample | None:
    """Has the engine encode a small test item, and returns the result as a sample for other workers to load.

    Returns None if the engine can take no such item.
    """
    if (found := await _test_item(engine, model, largest=False)) is None:
        return None
    prompt, feature, item_alone = found
    async with engine.run(_job(item_alone, _NAME), {}, {}) as steps:
        await _succeed(steps)
        shape, embedding = await _export(ranks)
    (without_pixels,) = strip_covered_mm_data([feature], len(prompt), model.uses_mrope)
    return MediaSample(_request(prompt, without_pixels, logprobs=0), len(prompt), Item.of(feature), shape, embedding)


async def encode_largest(engine: VllmEngine, ranks: Ranks, model: ModelConfig) -> None:
    """Checks that the engine has the memory to encode the largest media item. The embedding is dropped."""
    if (found := await _test_item(engine, model, largest=True)) is None:
        return
    _, feature, item_alone = found
    async with engine.run(_job(item_alone, feature.identifier), {}, {}) as steps:
        await _succeed(steps)
        await asyncio.gather(*(rank.call(m.Forget((feature.identifier,))) for rank in ranks.exporters))


async def _test_item(
    engine: VllmEngine, model: ModelConfig, *, largest: bool
) -> tuple[list[int], MultiModalFeatureSpec, m.Frames] | None:
    """Returns a prompt, its media item, and a request for that item alone. None if the engine takes no such item."""
    if (dummy := await asyncio.to_thread(_dummy_item, model, largest)) is None:
        return None
    prompt, feature = dummy
    place = feature.mm_position
    if obstacle := engine.limits.obstacle(place.length, 0, [Item.of(feature)]):
        logger.warning("No %s is probed: %s", feature.modality, obstacle)
        return None
    placeholders = prompt[place.offset : place.offset + place.length]
    return prompt, feature, _request(placeholders, replace(feature, mm_position=replace(place, offset=0)))


async def load(engine: VllmEngine, embeddings: Embeddings, sample: MediaSample) -> None:
    """Has a language model compute the sample's prompt. The prompt has no pixels, so the embedding must load."""
    with _scratch(sample.shape, sample.embedding) as (extent, _):
        job, extents = _job(sample.request, _NAME), {_NAME: extent}
        with embeddings.offered(job, extents):
            async with engine.run(job, extents, {}) as steps:
                await _succeed(steps)


def _dummy_item(model: ModelConfig, largest: bool) -> tuple[list[int], MultiModalFeatureSpec] | None:
    """A prompt with one image, or else with whatever the model takes, made from vLLM's own dummy inputs.

    None if the model takes no media, or if the prompt would not fit `max_model_len`.
    """
    processor = MULTIMODAL_REGISTRY.create_processor(model)
    allowed = [modality for modality, limit in processor.info.allowed_mm_limits.items() if limit]
    if not allowed:  # the model takes only ready-made embeddings
        return None
    modality = next((known for known in _SMALL if known in allowed), allowed[0])

    def process(options: dict[str, Any]) -> Any:
        inputs = processor.get_dummy_inputs(model.max_model_len, {modality: 1}, MultiModalDummyOptions(options))
        return processor.apply(inputs, timing_ctx=TimingContext(enabled=False))

    try:
        tried = [process({})] if largest else [process({modality: size}) for size in _SMALL[modality]]
    # A model's processor may refuse a small item with any error. All of them take the size that vLLM profiles with.
    except Exception as error:
        logger.info("The probe's %s has its full size, because a small one gave %r", modality, error)
        tried = [process({})]
    shortest = min(tried, key=lambda inputs: len(inputs["prompt_token_ids"]))
    prompt = [*shortest["prompt_token_ids"], 1]  # one more token, so that the prompt does not end with the item
    if len(prompt) >= model.max_model_len:
        logger.warning("No %s is probed: its %d tokens do not fit `max_model_len`", modality, len(prompt))
        return None
    data, place = shortest["mm_kwargs"][modality][0], shortest["mm_placeholders"][modality][0]
    # Distinct keys, or the engine would reuse the other test item's embedding.
    name = f"{_NAME}-largest" if largest else _NAME
    return prompt, MultiModalFeatureSpec(data=data, modality=modality, identifier=name, mm_position=place)


async def _succeed(steps: Inbox) -> None:
    """Waits for a request's first output, and raises if the engine failed it, or if its logprobs are not finite."""
    part = MsgpackDecoder(EngineCoreOutputs).decode(expect(m.Output, await steps.next(_TIMEOUT_S)).frames)
    (output,), rows = part.outputs, logprobs_of(part)
    if output.finish_reason in (FinishReason.ERROR, FinishReason.ABORT):
        raise CallError(f"the engine ended the request with '{output.finish_reason}'")
    # Only the first column is the sampled token's. Beside other requests, the rest may be padded with -inf.
    if rows is not None and not np.isfinite(rows.logprobs[:, 0]).all():
        raise NotFiniteError(f"its logprobs are not finite; {_NOT_FINITE}")


async def _export(ranks: Ranks) -> tuple[m.Shape, bytes]:
    """Takes the test item's embedding from the rank that has it. Raises unless all its values are finite."""
    for rank in ranks.exporters:
        if isinstance(shape := await rank.call(m.Inspect(_NAME), _TIMEOUT_S), m.Shape):
            break
    else:
        raise CallError("the engine ran, but no rank has the embedding")
    with _scratch(shape, b"\xff" * shape.nbytes) as (extent, fd):  # what is left unwritten reads as NaN
        expect(m.Exported, await rank.call(m.Export(_NAME, extent), _TIMEOUT_S))
        embedding = os.pread(fd, shape.nbytes, 0)
    await rank.call(m.Forget((_NAME,)))
    if not torch.frombuffer(bytearray(embedding), dtype=getattr(torch, shape.dtype)).isfinite().all():
        raise CallError(f"its embedding has values that are not finite; if {shape.dtype} overflows, set `engine.dtype`")
    return shape, embedding


@contextmanager
def _scratch(shape: m.Shape, content: bytes) -> Iterator[tuple[m.Extent, int]]:
    """Yields shared memory with this content, as an extent for the ranks and as a file descriptor for us.

    The node's pool is not used, since it may be full or restarting, and that must not fail this worker's probe.
    """
    with os.fdopen(os.memfd_create(_NAME), "r+b") as memory:
        memory.write(content)
        memory.flush()
        yield m.Extent(path=f"/proc/{os.getpid()}/fd/{memory.fileno()}", offset=0, shape=shape), memory.fileno()


def _job(request: m.Frames, name: str) -> m.Job:
    """A job that has the engine keep the test item's embedding under `name`, so that a rank can export it.

    Its stage is `decode` on any worker, so that the reply is the engine's own output, which `_succeed` checks.
    """
    return m.Job(id=uuid4().hex, stage="decode", request=request, publish={name: name})


def _request(
    prompt: list[int],
    feature: MultiModalFeatureSpec | None,
    logprobs: int | None = None,
    adapter: m.Adapter | None = None,
) -> m.Frames:
    """A request for one greedy token.

    With `logprobs=0`, the output has that token's logprob, which is NaN if any logit is NaN.
    """
    request = text_request(prompt, SamplingParams(max_tokens=1, temperature=0, logprobs=logprobs))
    request.mm_features, request.lora_request = feature and [feature], adapter and lora_request(adapter)
    return encode_request(request)
