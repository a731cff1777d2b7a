"""Sizes the chunks of chunked prefill, so that the streams in the same step, or gang, keep their ITL target."""

from functools import partial
from typing import Any

from vllm.v1.request import Request, RequestStatus

from ray_epd.connectors import messages as m
from ray_epd.connectors.device.neighbours import Neighbours
from ray_epd.connectors.messages.engine_limits import EngineLimits, Item
from ray_epd.connectors.messages.plugin_params import GANG_GAP, ECParams
from ray_epd.connectors.step_time import TOKENS_AFTER_A_DELAY, chunk_in_order, gap_beside_a_neighbour
from ray_epd.connectors.upstream import vllm_version


class ChunkSizer:
    def __init__(self, neighbours: Neighbours | None, stages: int, stream_tokens: int) -> None:
        """`stages` is the pipeline parallel size, and `stream_tokens` the most tokens that a stream takes in a step."""
        self._neighbours, self._stages, self._stream_tokens = neighbours, stages, stream_tokens

    def lower_limits(self, scheduler: Any, pace: m.Pace, *, was_delayed: bool) -> None:
        """Lowers the token and encoder budgets of vLLM's scheduler. The caller restores them after the step.

        Streams are scheduled first. The budget also has room for a token of each waiting request, so that such a
        request can begin once its KV has loaded.
        """
        streams = [request for request in scheduler.running if not request.is_prefill_chunk]
        has_streams = any(request.num_output_tokens for request in streams)  # a finished prefill job has no ITL to keep
        gang_gap = min(filter(None, map(_gang_gap, scheduler.requests.values())), default=0.0)
        if not (itl_s := (has_streams and pace.gap) or gang_gap):
            return
        prompts = [request for request in scheduler.running if request.is_prefill_chunk]
        scheduler.running[:] = streams + prompts
        waiting = [request for request in scheduler.requests.values() if request.status.name.startswith("WAITING")]
        depth = max((request.num_computed_tokens for request in prompts), default=0)
        if not prompts:  # assume the costliest case: a waiting prompt that is cached nearly to its end
            depth = max((request.num_tokens for request in waiting), default=0)
        context = sum(request.num_computed_tokens for request in streams)
        if self._neighbours and self._neighbours.have("prompts"):
            itl_s = gap_beside_a_neighbour(itl_s)
        pixels = [size for request in prompts + waiting for size in _unencoded(request)]
        chunk_at = partial(pace.speeds.chunk, itl_s, len(streams), context, pixels=pixels)
        chunk = TOKENS_AFTER_A_DELAY if was_delayed else chunk_at(depth)
        if gang_gap:
            begun = [(one.num_computed_tokens, one.num_tokens - one.num_computed_tokens) for one in prompts]
            chunk = chunk_in_order(begun + [(one.num_tokens, 0) for one in waiting], chunk_at)
        if pixels and pace.speeds.embedding:
            room = pace.speeds.embeddings_beside(chunk, itl_s, len(streams), context, depth)
            _limit_encoding(scheduler, room // self._stages, prompts)
        chunk //= self._stages  # with pipeline parallelism, a stream waits for a chunk in each batch in flight
        chunk = max(chunk, self._stream_tokens)  # vLLM pads a new request's first step with draft tokens
        chunk = max(chunk, vllm_version.smallest_prefill_chunk(scheduler))
        config, others = scheduler.scheduler_config, (len(streams) + len(waiting)) * self._stream_tokens
        config.long_prefill_token_threshold = min(chunk, config.long_prefill_token_threshold or chunk)
        scheduler.max_num_scheduled_tokens = min(scheduler.max_num_scheduled_tokens, chunk + others)


def _gang_gap(request: Request) -> float:
    params = request.sampling_params
    return float(params.extra_args.get(GANG_GAP, 0.0)) if params and params.extra_args else 0.0


def _unencoded(request: Request) -> list[int]:
    """The number of embeddings of each media item that came as pixels, and that no step has reached yet."""
    exports = ECParams.load(request.ec_transfer_params).exports if request.mm_features else ()
    return [
        int(request.get_num_encoder_embeds(index))
        for index, item in enumerate(request.mm_features)
        if item.identifier in exports and item.mm_position.offset >= request.num_computed_tokens
    ]


def _limit_encoding(scheduler: Any, embeddings: int, prompts: list[Request]) -> None:
    """Lowers the encoder budget to `embeddings`.

    Otherwise a second prompt could get the step's last few tokens, and have a whole image encoded for them.

    The budget still covers the most embeddings that any request needs at one time, even if they are only loaded from
    the pool. Otherwise that request, perhaps one that was preempted, would block the queue.
    """
    uncut = vllm_version.smallest_prefill_chunk(scheduler) - 1  # a chunk may be unable to end between items this close
    limits = EngineLimits(gap=2 * int(scheduler.vllm_config.num_prefill_lookahead_tokens) + uncut)
    queued = [request for request in scheduler.requests.values() if request.status != RequestStatus.RUNNING]
    needed = max(limits.most_at_hand([*map(Item.of, request.mm_features)]) for request in prompts + queued)
    scheduler.max_num_encoder_input_tokens = min(scheduler.max_num_encoder_input_tokens, max(embeddings, needed))
