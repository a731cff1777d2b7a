"""A step's outputs go from a worker to a proxy request by request. vLLM's API layer must read the same from them."""

import msgspec
import numpy as np
import pytest
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, EngineCoreRequest
from vllm.v1.engine.logprobs import LogprobsProcessor
from vllm.v1.outputs import LogprobsLists
from vllm.v1.serial_utils import MsgpackDecoder

from ray_epd.actors.engine import step_outputs
from ray_epd.actors.engine.encoding import encode
from ray_epd.app.proxy.vllm_api.resume import Progress
from tests.contracts.releases import FROM_0_36


def request(**options):
    return EngineCoreRequest("job", [1, 2], None, SamplingParams(logprobs=1, **options), None, 0.0, None, None, None)


def step_of(*answers, width=2):
    """A step as vLLM's scheduler makes it. Each answer is its new tokens, and whether it asked for logprobs."""
    tokens = np.array([token for new, _ in answers for token in new])
    ids, starts = tokens[:, None] + np.arange(width), np.cumsum([0, *(len(new) for new, _ in answers)]).tolist()
    sampled = LogprobsLists(ids, -ids.astype(np.float32), np.ones(len(tokens), np.int64), starts)
    outputs = [EngineCoreOutput(str(index), list(new)) for index, (new, _) in enumerate(answers)]
    step = EngineCoreOutputs(outputs=outputs, timestamp=5.0, weight_version="second")
    asked = [(index, index, len(new)) for index, (new, asks) in enumerate(answers) if asks]
    if FROM_0_36:
        step.packed_logprobs = sampled.gather_requests(asked, len(outputs)) if asked else None
    else:
        for index, _, count in asked:
            outputs[index].new_logprobs = sampled.slice_request(index, count)
    return step


def sent(step, index):
    return MsgpackDecoder(EngineCoreOutputs).decode(encode(step_outputs.part_of(step, index)))


def read_by_vllm(step):
    """The logprob of each new token of each output."""
    found = []
    for index, output in enumerate(step.outputs):
        reader = LogprobsProcessor.from_new_request(None, request())
        reader.update_from_output(output, *([step.packed_logprobs, index] if FROM_0_36 else []))
        found.append([{token: entry.logprob for token, entry in position.items()} for position in reader.logprobs])
    return found


@pytest.mark.parametrize("arrived", [[0, 1, 2, 3], [3, 0], [1, 2], [1]])
def test_vllm_reads_each_requests_own_logprobs_from_the_parts_that_reach_a_proxy(arrived):
    step = step_of(([10], True), ([20], False), ([30, 40, 50], True), ([60], True))
    joined = step_outputs.JoinedStep(sent(step, arrived[0]))
    assert all(joined.add(sent(step, index)) for index in arrived[1:])
    whole, expected = joined.whole(), read_by_vllm(step)
    assert [len(rows) for rows in expected] == [1, 0, 3, 1]
    assert read_by_vllm(whole) == [expected[index] for index in arrived]
    assert (whole.timestamp, whole.weight_version) == (5.0, "second")


def test_only_an_output_with_nothing_but_tokens_travels_as_its_tokens():
    step = step_of(([10], True), ([20], False), ([30], False))
    step.outputs[2].num_nans_in_logits = 1
    assert [step_outputs.has_only_tokens(step, index) for index in range(3)] == [False, True, False]


def test_parts_of_different_steps_are_not_joined():
    step = step_of(([10], True))
    joined = step_outputs.JoinedStep(sent(step, 0))
    assert not joined.add(msgspec.structs.replace(sent(step, 0), timestamp=6.0))
    joined.add(sent(step_of(([20], True), width=3), 0))  # another engine's step, at the same instant
    assert read_by_vllm(joined.whole())[0] == read_by_vllm(step)[0]


def test_a_replayed_stream_gets_the_logprobs_and_experts_of_only_its_new_tokens():
    progress = Progress(request(seed=1), must_replay=False)
    assert progress.advance(sent(step_of(([10, 20], True)), 0))
    progress.restart()
    assert not progress.advance(sent(step_of(([10], True)), 0))
    step = step_of(([99], True), ([20, 30, 40], True))
    step.outputs[1].routed_experts = np.array([2, 3, 4])
    assert progress.advance(part := sent(step, 1))
    assert (part.outputs[0].new_token_ids, part.outputs[0].routed_experts.tolist()) == ([30, 40], [3, 4])
    assert read_by_vllm(step_outputs.JoinedStep(part).whole()) == read_by_vllm(step_of(([30, 40], True)))
