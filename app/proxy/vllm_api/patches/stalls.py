"""Keeps `/generative_scoring` and long error messages from blocking the event loop."""

import asyncio
import sys
from collections.abc import Callable
from typing import Any

import regex  # type: ignore[import-untyped]
from vllm.entrypoints.serve.exception_handling.utils import sanitize_message

from ray_epd.app.proxy.admission import long_work
from ray_epd.app.proxy.vllm_api.patches.text_memory import count_text
from ray_epd.connectors.upstream.patches import api as patches

_ERROR_END_CHARS = 8192  # characters kept from each end of a long error message
# Matches a file path of more than 16 parts. It uses the `regex` module, as vLLM does, because `\w` in `re` does not
# match combining marks.
_DEEP_PATH = regex.compile(r"((?:/[\w-]++){16})(?:/[\w-]++)+")


def tokenize_aside(scoring: Any) -> None:
    """Makes the handler of /generative_scoring count its text, and tokenize it in a thread."""

    def aside(build: Callable[..., Any]) -> Callable[..., Any]:
        async def build_aside(request: Any, tokenizer: Any, max_model_len: int) -> Any:
            count_text(sum(len(text) for text in (request.query, *request.items) if isinstance(text, str)))
            return await long_work.run(long_work.LARGE, lambda: asyncio.run(build(request, tokenizer, max_model_len)))

        return build_aside

    patches.SCORING_PROMPTS.wrap(scoring, aside)


def shorten_errors() -> None:
    """Call this once vLLM's application is built, since it reaches only the modules that have been imported."""
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.entrypoints.") and vars(module).get("sanitize_message") is sanitize_message:
            patches.SANITIZE_MESSAGE.replace(module, _sanitize_briefly)


def _sanitize_briefly(message: str) -> str:
    """Shortens an error message and the paths in it before vLLM's `sanitize_message` sees it."""
    if len(message) > 2 * _ERROR_END_CHARS:
        message = f"{message[:_ERROR_END_CHARS]} ... {message[-_ERROR_END_CHARS:]}"
    return str(sanitize_message(_DEEP_PATH.sub(r"\1/...", message)))
