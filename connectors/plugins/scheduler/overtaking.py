"""Lets a short prompt, such as an agent's turn, pass a long one that the engine has already begun.

vLLM computes its running prompts in the order of their arrival, and the first takes all of a step's tokens. Which jobs
may pass is decided by the worker's queue, which otherwise keeps them out of the engine until the long one nearly ends.
"""

from typing import Any

from vllm.v1.request import Request, RequestStatus

from ray_epd.connectors.upstream import vllm_version

_LONG_STEPS = 3  # a prompt with fewer steps to go is not worth passing


def put_short_prompts_first(scheduler: Any, stream_tokens: int) -> None:
    """Orders the running prompts by what is left of them, and keeps a few of the step's tokens for a waiting one.

    With those it becomes a running prompt, and so gets its place in the next step. The caller restores the limit.
    """
    if not (prompts := [request for request in scheduler.running if request.is_prefill_chunk]):
        return
    streams = [request for request in scheduler.running if not request.is_prefill_chunk]
    if len(prompts) > 1:
        prompts.sort(key=lambda request: (request.priority, _tokens_left(request)))
        scheduler.running[:] = streams + prompts
    budget = scheduler.max_num_scheduled_tokens - len(streams) * stream_tokens
    if _tokens_left(prompts[0]) < _LONG_STEPS * budget or len(scheduler.requests) == len(scheduler.running):
        return
    # A hybrid model's chunks are whole blocks.
    kept = max(stream_tokens, scheduler.cache_config.block_size, vllm_version.smallest_prefill_chunk(scheduler))
    waiting = (request for request in scheduler.requests.values() if _is_ready_to_start(scheduler, request))
    if budget >= 2 * kept and any(waiting):
        config = scheduler.scheduler_config
        config.long_prefill_token_threshold = min(budget - kept, config.long_prefill_token_threshold or budget)


def _tokens_left(request: Request) -> int:
    return int(request.num_tokens - request.num_computed_tokens)


def _is_ready_to_start(scheduler: Any, request: Request) -> bool:
    return request.status == RequestStatus.WAITING or request.request_id in scheduler.finished_recving_kv_req_ids
