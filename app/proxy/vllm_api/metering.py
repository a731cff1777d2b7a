"""Counts a tenant's tokens where vLLM's API layer takes them, so that the counts equal the answers' `usage`.

The workers' counts would not: they go on for a few tokens after a stop string, and repeat a prompt for each of `n`.
"""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import wraps
from typing import Any

from vllm.entrypoints.generate.beam_search.online import BeamSearchOnlineMixin

from ray_epd.app.proxy.admission.request_budget import current_exchange
from ray_epd.app.proxy.vllm_api.patches.refusals import refusing
from ray_epd.connectors.upstream.patches import api as patches


def of_generation(outputs: AsyncGenerator[Any], prompt: Any, params: Any) -> AsyncGenerator[Any]:
    """Takes and returns the outputs of `AsyncLLM.generate`, which must not have started yet."""
    exchange = current_exchange.get()
    if not exchange.account or exchange.searches_beams:
        return outputs
    return _metered(outputs, prompt, params.n, params.max_tokens, are_deltas=params.output_kind.name == "DELTA")


def cover_beam_searches() -> None:
    """A beam search generates each beam anew for each token. Only its prompt and its result are in `usage`."""

    def metering(search: Callable[..., AsyncGenerator[Any]]) -> Callable[..., AsyncGenerator[Any]]:
        @wraps(search)
        def metered_search(serving: Any, prompt: Any, request_id: str, params: Any, **options: Any) -> Any:
            outputs, exchange = search(serving, prompt, request_id, params, **options), current_exchange.get()
            exchange.searches_beams = True
            if not exchange.account:
                return outputs
            return _metered(outputs, prompt, params.beam_width, params.max_tokens, are_deltas=False)

        return metered_search

    patches.BEAM_SEARCH.wrap(BeamSearchOnlineMixin, metering)


async def _metered(
    outputs: AsyncGenerator[Any], prompt: Any, answers: int, max_tokens: int | None, *, are_deltas: bool
) -> AsyncGenerator[Any]:
    exchange = current_exchange.get()
    assert exchange.account
    async with aclosing(outputs):
        with refusing():
            await exchange.require_quota()
        use = exchange.account.hold(_tokens(prompt), answers, max_tokens)
        use.media_items = _media_items(prompt)
        async for output in outputs:
            if not use.outputs:
                use.prompt = len(output.prompt_token_ids or ()) + len(output.encoder_prompt_token_ids or ())
                use.cached = output.num_cached_tokens or 0
            for answer in output.outputs:
                use.outputs[answer.index] = len(answer.token_ids) + are_deltas * use.outputs.get(answer.index, 0)
            yield output


def _tokens(prompt: Any) -> int:
    if not isinstance(prompt, dict):
        return 0
    embeds = prompt.get("prompt_embeds")
    return len(prompt.get("prompt_token_ids") or (() if embeds is None else embeds))


def _media_items(prompt: Any) -> int:
    return sum(map(len, (prompt.get("mm_placeholders") or {}).values())) if isinstance(prompt, dict) else 0
