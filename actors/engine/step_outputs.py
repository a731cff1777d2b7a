"""Takes apart the outputs of an engine step, for each request's proxy, and puts them together again there.

A *part* is vLLM's own record of a step, an EngineCoreOutputs, with the output of just one request. A worker sends it
whole, since some of a request's results lie in the step's record and not in its own output.
"""

from itertools import accumulate
from operator import is_
from typing import Any

import numpy as np
from msgspec.structs import astuple, replace
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.outputs import LogprobsLists

from ray_epd.connectors.upstream import vllm_version

# The defaults of an output's fields, after the request id and the tokens.
_UNSET = astuple(EngineCoreOutput("", []))[2:]


def has_only_tokens(step: EngineCoreOutputs, index: int) -> bool:
    """Whether the step has nothing but new tokens for its output at `index`, as is nearly always so."""
    return all(map(is_, astuple(step.outputs[index])[2:], _UNSET)) and logprobs_of(step, index) is None


def logprobs_of(step: EngineCoreOutputs, index: int = 0) -> Any:
    """The LogprobsLists of the new tokens of the step's output at `index`, or None if it has none."""
    if not vllm_version.PACKS_LOGPROBS:
        return step.outputs[index].new_logprobs
    if step.packed_logprobs is None:
        return None
    rows = step.packed_logprobs.slice_request(index)
    return rows if len(rows.logprobs) else None


def part_of(step: EngineCoreOutputs, index: int) -> EngineCoreOutputs:
    """The part for the step's output at `index`. What describes the engine stays with the worker."""
    of_the_engine = dict.fromkeys(("scheduler_stats", "finished_requests", "wave_complete", "start_wave"))
    part = replace(step, outputs=[step.outputs[index]], engine_index=0, **of_the_engine)
    set_logprobs(part, logprobs_of(step, index))
    return part


def set_logprobs(part: EngineCoreOutputs, rows: Any) -> None:
    if vllm_version.PACKS_LOGPROBS:
        part.packed_logprobs = None if rows is None else rows._replace(cu_num_generated_tokens=[0])
    else:
        part.outputs[0].new_logprobs = rows


def drop_first_tokens(part: EngineCoreOutputs, count: int) -> None:
    """Removes the first `count` new tokens from a part, with everything that it has for each of them."""
    (output,), rows = part.outputs, logprobs_of(part)
    output.new_token_ids = output.new_token_ids[count:]
    kept, mask = len(output.new_token_ids), output.new_sampling_mask
    set_logprobs(part, rows.slice_request(count, kept) if kept and rows is not None else None)
    output.new_sampling_mask = mask.slice_request(count, kept) if kept and mask is not None else None
    # A first output has rows for the prompt too, so these are counted from the end.
    output.routed_experts = output.routed_experts[-kept:] if kept and output.routed_experts is not None else None


class JoinedStep:
    """The parts of one engine step that have reached a proxy. vLLM's API layer takes a step at a time."""

    def __init__(self, first: EngineCoreOutputs) -> None:
        self._parts = [first]
        self._packed = {} if (rows := _packed(first)) is None else {0: rows}  # by the part's index

    def add(self, part: EngineCoreOutputs) -> bool:
        """Takes the part and returns True, unless it is of another step."""
        if part.timestamp != self._parts[0].timestamp:
            return False
        if (rows := _packed(part)) is not None:
            # The rows of one step have one width. This tells apart two engines' steps that have the same timestamp.
            if rows.logprobs.shape[1] != next(iter(self._packed.values()), rows).logprobs.shape[1]:
                return False
            self._packed[len(self._parts)] = rows
        self._parts.append(part)
        return True

    def whole(self) -> EngineCoreOutputs:
        step = replace(self._parts[0], outputs=[part.outputs[0] for part in self._parts])
        if packed := self._packed:
            counts = [len(packed[index].logprobs) if index in packed else 0 for index in range(len(self._parts))]
            step.packed_logprobs = LogprobsLists(
                np.concatenate([rows.logprob_token_ids for rows in packed.values()]),
                np.concatenate([rows.logprobs for rows in packed.values()]),
                np.concatenate([rows.sampled_token_ranks for rows in packed.values()]),
                list(accumulate(counts[:-1], initial=0)),
            )
        return step


def _packed(part: EngineCoreOutputs) -> Any:
    return part.packed_logprobs if vllm_version.PACKS_LOGPROBS else None
