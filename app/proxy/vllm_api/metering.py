"""Counts a tenant's tokens where vLLM's API layer takes them, so that the counts equal the answers' `usage`.

The workers' counts would not: they go on for a few tokens after a stop string, and repeat a prompt for each of `n`.
"""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from ray_epd.app.proxy.admission.request_budget import Exchange
from ray_epd.app.proxy.vllm_api.patches.refusals import refusing

_BEAM = re.compile(r"-[0-9a-f]{16}-beam-\d+$")


async def metered(
    outputs: AsyncGenerator[Any], prompt: Any, params: Any, request_id: str, exchange: Exchange
) -> AsyncGenerator[Any]:
    """Passes on the outputs of one prompt, which must not have started yet."""
    account = exchange.account
    assert account
    async with aclosing(outputs):
        with refusing():
            await exchange.require_quota()
        if (search := _BEAM.sub("", request_id)) != request_id:
            # A beam search sends each beam anew for each token. Its first step has one beam, which stands for all.
            is_first = search not in exchange.beam_searches
            exchange.beam_searches.add(search)
            use = account.hold(_length(prompt) * is_first, 1, 1)
            async for output in outputs:
                use.outputs[0] = params.logprobs // 2 if is_first else 1
                yield output
            return
        use, are_deltas = account.hold(_length(prompt), params.n, params.max_tokens), params.output_kind.name == "DELTA"
        async for output in outputs:
            if not use.outputs:
                use.prompt = len(output.prompt_token_ids or ()) + len(output.encoder_prompt_token_ids or ())
                use.cached = output.num_cached_tokens or 0
            for answer in output.outputs:
                use.outputs[answer.index] = len(answer.token_ids) + are_deltas * use.outputs.get(answer.index, 0)
            yield output


def _length(prompt: Any) -> int:
    if not isinstance(prompt, dict):
        return 0
    embeds = prompt.get("prompt_embeds")
    return len(prompt.get("prompt_token_ids") or (() if embeds is None else embeds))
