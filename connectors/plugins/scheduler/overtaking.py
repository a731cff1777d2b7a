"""Lets a short prompt, such as an agent's turn, pass a long one that the engine has already begun.

vLLM computes its running prompts in the order of their arrival, and the first takes all of a step's tokens. Which jobs
may pass is decided by the worker's queue, which otherwise keeps them out of the engine until the long one nearly ends.
"""

from itertools import count
from typing import Any

from vllm.v1.request import Request, RequestStatus

from ray_epd.connectors.step_time import is_worth_passing, puts_shortest_first
from ray_epd.connectors.upstream import vllm_version


class Overtaking:
    def __init__(self, stream_tokens: int) -> None:
        """`stream_tokens` is the most tokens that a stream takes in a step."""
        self._stream_tokens, self._steps = stream_tokens, count()

    def order_prompts(self, scheduler: Any) -> None:
        if len(prompts := [request for request in scheduler.running if request.is_prefill_chunk]) > 1:
            prompts.sort(key=_tokens_left if puts_shortest_first(next(self._steps)) else _arrival)
            scheduler.running[:] = [request for request in scheduler.running if not request.is_prefill_chunk] + prompts

    def keep_room(self, scheduler: Any) -> None:
        """Keeps a few of the step's tokens from a long prompt for one that waits.

        With those it becomes a running prompt, and so gets its place in the next step. The caller restores the limit.
        """
        prompts = [request for request in scheduler.running if request.is_prefill_chunk]
        if not prompts or len(scheduler.requests) == len(scheduler.running):
            return
        budget = scheduler.max_num_scheduled_tokens - (len(scheduler.running) - len(prompts)) * self._stream_tokens
        # A hybrid model's chunks are whole blocks.
        kept = max(
            self._stream_tokens, scheduler.cache_config.block_size, vllm_version.smallest_prefill_chunk(scheduler)
        )
        waiting = (request for request in scheduler.requests.values() if _is_ready_to_start(scheduler, request))
        if is_worth_passing(_tokens_left(prompts[0]), budget) and budget >= 2 * kept and any(waiting):
            config = scheduler.scheduler_config
            config.long_prefill_token_threshold = min(budget - kept, config.long_prefill_token_threshold or budget)


def _tokens_left(request: Request) -> int:
    return int(request.num_tokens - request.num_computed_tokens)


def _arrival(request: Request) -> int:
    """The worker gives each request its time of arrival as its priority."""
    return int(request.priority)


def _is_ready_to_start(scheduler: Any, request: Request) -> bool:
    return request.status == RequestStatus.WAITING or request.request_id in scheduler.finished_recving_kv_req_ids
