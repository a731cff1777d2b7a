"""Limits the size of a prompt's grammar, and checks the grammar in a thread instead of on the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

from vllm.sampling_params import SamplingParams

from ray_epd.app.proxy.admission.json_size import measure
from ray_epd.app.proxy.admission.request_budget import Exchange, too_large
from ray_epd.connectors.upstream.patches import api as patches

_CHARACTERS_PER_VALUE = 8
_THREADS = ThreadPoolExecutor(4, "grammar")

# The `structured_outputs` that this task has already checked in a thread, which vLLM need not check again.
_checked: ContextVar[Any] = ContextVar("checked_grammar", default=None)


def install() -> None:
    """Makes vLLM skip a grammar that `check_aside` has checked in the same task."""

    def unless_checked(check: Callable[..., None]) -> Callable[..., None]:
        def check_unless_done(params: Any, model_config: Any, structured_outputs_config: Any, tokenizer: Any) -> None:
            if params.structured_outputs is not _checked.get():
                check(params, model_config, structured_outputs_config, tokenizer)

        return check_unless_done

    patches.GRAMMAR_CHECK.wrap(SamplingParams, unless_checked)


async def check_aside(params: Any, inputs: Any, exchange: Exchange) -> None:
    """Raises vLLM's error for a bad grammar, or RefusedError for a large one. `inputs` is vLLM's InputProcessor."""
    if (grammar := params.structured_outputs) is not None:
        async with exchange.grammar_check:
            await asyncio.get_running_loop().run_in_executor(_THREADS, _check, params, inputs, exchange)
    _checked.set(grammar)


def _check(params: Any, inputs: Any, exchange: Exchange) -> None:
    limit = exchange.limits.json_values
    if measure(vars(params.structured_outputs)).characters > _CHARACTERS_PER_VALUE * limit:
        raise too_large(f"1/{_CHARACTERS_PER_VALUE} of the length of the schema or grammar", "json_values", limit)
    # This thread does not share the task's context, so `_checked` is unset here and vLLM's check does run.
    params._validate_structured_outputs(inputs.model_config, inputs.structured_outputs_config, inputs.tokenizer)
