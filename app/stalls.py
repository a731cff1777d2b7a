"""Mends the places where vLLM's API layer would hold the event loop for as long as a client likes."""

import asyncio
import re
import sys
from typing import Any

from vllm.entrypoints.serve.exception_handling.utils import sanitize_message

from ray_epd.app import long_work
from ray_epd.app.exchange import current_exchange

_ERROR_END_CHARS = 8192  # kept of each end of an error message
_DEEP_PATH = re.compile(r"((?:/[\w-]++){16})(?:/[\w-]++)+")


def prevent(llm: Any, state: Any) -> None:
    """Call once the application's state is complete."""
    _pace_prompts(llm)
    if scoring := getattr(state, "serving_generative_scoring", None):
        _tokenize_aside(scoring)
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.entrypoints.") and vars(module).get("sanitize_message") is sanitize_message:
            vars(module)["sanitize_message"] = _sanitize_briefly


def _pace_prompts(llm: Any) -> None:
    """vLLM would prepare all the prompts of a batch in one turn of the loop."""
    add_request = llm.add_request

    async def in_turn(request_id: str, prompt: Any, *args: Any, **options: Any) -> Any:
        tokens = prompt.get("prompt_token_ids") if isinstance(prompt, dict) else None
        await current_exchange.get().sequence_turn(len(tokens or ()))
        return await add_request(request_id, prompt, *args, **options)

    llm.add_request = in_turn


def _tokenize_aside(scoring: Any) -> None:
    """/generative_scoring is the one route that tokenizes on the loop."""
    build = scoring._build_prompts
    scoring._build_prompts = lambda *args: long_work.run(long_work.LARGE, lambda: asyncio.run(build(*args)))


def _sanitize_briefly(message: str) -> str:
    """Errors quote the request, and vLLM's search for file paths in them takes time in the square of their depth."""
    if len(message) > 2 * _ERROR_END_CHARS:
        message = f"{message[:_ERROR_END_CHARS]} ... {message[-_ERROR_END_CHARS:]}"
    return str(sanitize_message(_DEEP_PATH.sub(r"\1/...", message)))
