"""Patches vLLM's API layer so that one request can neither block the event loop nor take unbounded memory."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from http import HTTPStatus
from typing import Any

import regex  # type: ignore[import-untyped]
from vllm.entrypoints.serve.exception_handling.utils import sanitize_message
from vllm.sampling_params import SamplingParams

from ray_epd.app.proxy.admission import long_work
from ray_epd.app.proxy.admission.json_size import measure
from ray_epd.app.proxy.admission.request_budget import Exchange, RefusedError, current_exchange, too_large
from ray_epd.app.proxy.vllm_api.patches.refusals import refusing

_ERROR_END_CHARS = 8192  # characters kept from each end of a long error message
# Matches a file path of more than 16 parts. It uses the `regex` module, as vLLM does, because `\w` in `re` does not
# match combining marks.
_DEEP_PATH = regex.compile(r"((?:/[\w-]++){16})(?:/[\w-]++)+")
# The limit on `n` times the prompt's tokens. vLLM copies the prompt for each of `n` detokenizers without yielding to
# the event loop, and this many tokens take half a second.
_MOST_COPIED_TOKENS = 25_000_000
_BYTES_PER_COPIED_TOKEN = 20
_BYTES_PER_CHARACTER = 384  # a tokenizer's worst-case memory for each character of text
_GRAMMAR_CHARACTERS_PER_VALUE = 8
_GRAMMARS_AT_ONCE = 4
_BODY_BYTES_PER_VALUE = 64  # a rough size of a JSON value, used only to choose the thread that does the work
_MEDIA_PARTS = ("image", "audio", "input_audio", "video")  # prefixes of the `type` of content parts that are media

# The `structured_outputs` that this task has already checked in a thread, which vLLM need not check again.
_checked_grammar: ContextVar[Any] = ContextVar("checked_grammar", default=None)


def prevent(llm: Any, state: Any) -> None:
    """Applies these patches permanently. Call once, after vLLM's `init_app_state` has filled `state`."""
    _pace_prompts(llm)
    _check_grammars_aside(llm)
    _bound_text(llm.renderer)
    if scoring := getattr(state, "serving_generative_scoring", None):
        _tokenize_aside(scoring)
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.entrypoints.") and vars(module).get("sanitize_message") is sanitize_message:
            vars(module)["sanitize_message"] = _sanitize_briefly


def _pace_prompts(llm: Any) -> None:
    """Spreads the prompts of a batch over several turns of the event loop, and limits the memory that `n` takes.

    vLLM would prepare all the prompts in one turn, and stall every stream meanwhile.
    """
    add_request = llm.add_request

    async def in_turn(request_id: str, prompt: Any, params: Any, *args: Any, **options: Any) -> Any:
        exchange = current_exchange.get()
        tokens = params.n * len((prompt.get("prompt_token_ids") if isinstance(prompt, dict) else None) or ())
        with refusing():
            if tokens > _MOST_COPIED_TOKENS:
                problem = f"`n` times the prompt's tokens is over {_MOST_COPIED_TOKENS}. Spread `n` over more requests."
                raise RefusedError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, problem)
            # A step of a beam search is not detokenized and is soon over, so nothing is reserved for it.
            if params.detokenize or params.n > 1:
                exchange.reserve(_BYTES_PER_COPIED_TOKEN * tokens)
        await exchange.sequence_turn(tokens)
        return await add_request(request_id, prompt, params, *args, **options)

    llm.add_request = in_turn


def _check_grammars_aside(llm: Any) -> None:
    """Checks each prompt's grammar in a thread.

    vLLM's own check is then skipped, since it would compile the grammar on the event loop.
    """
    add_request, check = llm.add_request, SamplingParams._validate_structured_outputs
    inputs, threads = llm.input_processor, ThreadPoolExecutor(_GRAMMARS_AT_ONCE, "grammar")

    async def check_first(request_id: str, prompt: Any, params: Any, *args: Any, **options: Any) -> Any:
        if (grammar := params.structured_outputs) is not None:
            exchange = current_exchange.get()
            async with exchange.grammar_check:
                with refusing():
                    await asyncio.get_running_loop().run_in_executor(threads, check_within, params, exchange)
        _checked_grammar.set(grammar)
        return await add_request(request_id, prompt, params, *args, **options)

    def check_within(params: Any, exchange: Exchange) -> None:
        limit = exchange.limits.json_values
        if measure(vars(params.structured_outputs)).characters > _GRAMMAR_CHARACTERS_PER_VALUE * limit:
            what = f"1/{_GRAMMAR_CHARACTERS_PER_VALUE} of the length of the schema or grammar"
            raise too_large(what, "json_values", limit)
        check(params, inputs.model_config, inputs.structured_outputs_config, inputs.tokenizer)

    def check_unless_done(params: Any, *args: Any, **options: Any) -> None:
        if params.structured_outputs is not _checked_grammar.get():
            check(params, *args, **options)

    llm.add_request, SamplingParams._validate_structured_outputs = check_first, check_unless_done


def _bound_text(renderer: Any) -> None:
    """Limits the number of characters that one request may tokenize.

    They are counted at the tokenizer and not in the body, since a chat template may take text from any field.
    """
    tokenize = renderer._tokenize_singleton_prompt_async
    apply_template = getattr(renderer, "_apply_chat_template_async", None)

    async def count_and_tokenize(prompt: Any, *args: Any, **options: Any) -> Any:
        if "prompt_token_ids" not in prompt and isinstance(text := prompt.get("prompt"), str):
            _count_text(len(text))
        return await tokenize(prompt, *args, **options)

    renderer._tokenize_singleton_prompt_async = count_and_tokenize
    if apply_template is None:
        return

    async def count_and_apply(*args: Any, **options: Any) -> Any:
        if options.get("tokenize"):  # with Mistral's tokenizers, or `enable_prompt_embeds`
            messages = [message for arg in args if isinstance(arg, list) for message in arg]
            values = len(current_exchange.get().body) // _BODY_BYTES_PER_VALUE
            size = await long_work.run(values, lambda: measure([*map(_without_media, messages), options]))
            _count_text(size.characters)
        return await apply_template(*args, **options)

    renderer._apply_chat_template_async = count_and_apply


def _without_media(message: Any) -> Any:
    if not (isinstance(message, dict) and isinstance(parts := message.get("content"), list)):
        return message
    kept = [part for part in parts if not (isinstance(part, dict) and str(part.get("type")).startswith(_MEDIA_PARTS))]
    return message | {"content": kept}


def _count_text(characters: int) -> None:
    """Refuses the request once tokenizing all its text could take more than `limits.memory`.

    Nothing is reserved, since tokenizing is soon over and few requests do it at once.
    """
    exchange = current_exchange.get()
    exchange.characters += characters
    with refusing():
        if exchange.characters * _BYTES_PER_CHARACTER > exchange.limits.memory:
            raise too_large("The memory for tokenizing this much text", "memory", exchange.limits.memory)


def _tokenize_aside(scoring: Any) -> None:
    """Patches /generative_scoring to limit its text, and to tokenize it in a thread instead of on the event loop."""
    build = scoring._build_prompts

    async def build_aside(request: Any, *args: Any) -> Any:
        _count_text(sum(len(text) for text in (request.query, *request.items) if isinstance(text, str)))
        return await long_work.run(long_work.LARGE, lambda: asyncio.run(build(request, *args)))

    scoring._build_prompts = build_aside


def _sanitize_briefly(message: str) -> str:
    """Shortens an error message and the paths in it before vLLM's `sanitize_message` sees it.

    Errors quote the request, and vLLM's search for file paths is quadratic in a path's depth.
    """
    if len(message) > 2 * _ERROR_END_CHARS:
        message = f"{message[:_ERROR_END_CHARS]} ... {message[-_ERROR_END_CHARS:]}"
    return str(sanitize_message(_DEEP_PATH.sub(r"\1/...", message)))
