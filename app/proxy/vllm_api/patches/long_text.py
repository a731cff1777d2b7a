"""Refuses a text that has too many tokens, without tokenizing all of it.

vLLM counts a prompt's tokens only after it has tokenized the whole text, and its one tokenizer thread serves nobody
else meanwhile. We estimate the count by tokenizing a few short pieces from all over the text. If the text seems far too
long, we tokenize just its start, and refuse the text if its start alone is over the limit. The estimate only decides
how long a start to try, so a text that fits is never refused.
"""

import random
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from vllm.renderers import TokenizeParams
from vllm.utils.mistral import is_mistral_tokenizer

from ray_epd.app.proxy.admission import long_work
from ray_epd.app.proxy.admission.json_size import NUMBERS_PER_VALUE
from ray_epd.app.proxy.admission.request_budget import current_exchange, too_large
from ray_epd.app.proxy.vllm_api.patches.refusals import refusing

_SHORT_CHARS = 1 << 15  # a shorter text gets no estimate, since it tokenizes in a few milliseconds
_SAMPLES, _SAMPLE_CHARACTERS = 32, 128
_MARGIN = 1.15  # a safety factor for the error of the estimated token count
# Cutting a text can add tokens, but only near the cut. We allow for this many of the longest tokens to fall apart into
# one token for each character.
_SPLIT_TOKENS = 8

_chat_params: ContextVar[Any] = ContextVar("chat_params", default=None)  # the TokenizeParams of this task's chat
_answering_tokenize: ContextVar[bool] = ContextVar("answering_tokenize", default=False)


@dataclass(frozen=True)
class TokenCounter:
    count: Callable[[str], Awaitable[int]]
    longest_token: int  # in characters

    async def surely_over(self, text: str, limit: int) -> bool:
        """Returns True only if the text certainly has more than `limit` tokens.

        Returns False if it fits, and also if finding out would cost nearly as much as tokenizing all of it.
        """
        if len(text) < max(_SHORT_CHARS, limit // 2):
            return False
        stride, enough = len(text) // _SAMPLES, limit + _SPLIT_TOKENS * self.longest_token
        starts = (index * stride + random.randrange(stride) for index in range(_SAMPLES))
        sample = "".join(text[start : start + _SAMPLE_CHARACTERS] for start in starts)
        end = int(_MARGIN * enough * len(sample) / max(1, await self.count(sample)))
        while end <= len(text) // 2:
            # Some special tokens swallow all white space before them. So add the first characters after any white space
            # at the cut, or we could count spaces that the whole text has no tokens for.
            if await self.count(text[:end] + text[end:].lstrip()[: self.longest_token]) > enough:
                return True
            end *= 2
        return False


def install(renderer: Any, serving_tokenization: Any) -> None:
    """Patches the renderer and /tokenize to refuse an overlong text early.

    Call this before `stalls.prevent`. The patch that is applied last runs first, and the limit on characters in
    `stalls` is cheaper to check.
    """
    _bound_tokenize_answers(serving_tokenization)
    if renderer.tokenizer is None:
        return
    tokenize = renderer._tokenize_singleton_prompt_async

    async def count(text: str) -> int:
        params = TokenizeParams(max_total_tokens=None, add_special_tokens=False)
        return len((await tokenize({"prompt": text}, params))["prompt_token_ids"])

    counter = TokenCounter(count, renderer.tokenizer.max_chars_per_token)

    async def check(text: str, params: Any) -> None:
        """If the text is certainly too long, raises the error that tokenizing all of it would have raised.

        A request that asks for truncation is never refused.
        """
        if params.truncate_prompt_tokens is not None:
            return
        context = params.max_input_tokens
        if _answering_tokenize.get() and (context is None or _most_answer_tokens() < context):
            if await counter.surely_over(text, _most_answer_tokens()):
                _refuse_answer()
        elif context is not None and await counter.surely_over(text, context):
            params.apply_post_tokenization(renderer.tokenizer, {"prompt_token_ids": [0] * (context + 1)})

    async def check_and_tokenize(prompt: Any, params: Any) -> Any:
        if prompt.keys().isdisjoint(("prompt_token_ids", "prompt_embeds")) and isinstance(prompt.get("prompt"), str):
            await check(params.apply_pre_tokenization(renderer.tokenizer, dict(prompt))["prompt"], params)
        return await tokenize(prompt, params)

    renderer._tokenize_singleton_prompt_async = check_and_tokenize
    if hasattr(renderer, "_apply_chat_template_async"):
        _check_chats(renderer, check)


def _check_chats(renderer: Any, check: Callable[[str, Any], Awaitable[None]]) -> None:
    """Checks a chat whose template also tokenizes it, as with Mistral's tokenizers or `enable_prompt_embeds`."""
    render_chat, apply_template = renderer.render_chat_async, renderer._apply_chat_template_async

    async def note_params(conversations: Any, chat_params: Any, tok_params: Any = None, **options: Any) -> Any:
        _chat_params.set(tok_params or renderer.default_chat_tok_params)
        return await render_chat(conversations, chat_params, tok_params, **options)

    async def check_and_apply(*args: Any, **options: Any) -> Any:
        params, tokenizes_all = _chat_params.get(), options.get("tokenize") and not options.get("truncation")
        if params and tokenizes_all and len(current_exchange.get().body) >= _SHORT_CHARS:
            if is_mistral_tokenizer(renderer.tokenizer):  # it renders straight to tokens, so there is no text to check
                await check(what_users_said(next(arg for arg in args if isinstance(arg, list))), params)
            else:
                await check(await apply_template(*args, **options | {"tokenize": False}), params)
        return await apply_template(*args, **options)

    renderer.render_chat_async, renderer._apply_chat_template_async = note_params, check_and_apply


def what_users_said(messages: list[Any]) -> str:
    """Returns the text of the user and system messages.

    Only that text is certain to end up in a Mistral prompt, since the format may drop earlier reasoning and tool calls.
    """
    contents = [message.get("content") for message in messages if message.get("role") in ("user", "system")]
    parts = [part for content in contents for part in (content if isinstance(content, list) else [content])]
    texts = [part.get("text") if isinstance(part, dict) and part.get("type") == "text" else part for part in parts]
    return "".join(text for text in texts if isinstance(text, str))


def _most_answer_tokens() -> int:
    return NUMBERS_PER_VALUE * current_exchange.get().limits.json_values


def _refuse_answer() -> None:
    limit = current_exchange.get().limits.json_values
    with refusing():
        raise too_large(f"1/{NUMBERS_PER_VALUE} of the number of tokens", "json_values", limit)


def _bound_tokenize_answers(serving: Any) -> None:
    """Patches /tokenize to limit how many tokens it returns, and to look up their strings in a thread.

    This route needs a limit of its own, since the model's context length does not apply to it.
    """
    create, extract = serving.create_tokenize, serving._extract_prompt_components

    def within_limit(*args: Any, **options: Any) -> Any:
        if len((prompt := extract(*args, **options)).token_ids or ()) > _most_answer_tokens():
            _refuse_answer()
        return prompt

    async def name_tokens_aside(request: Any, *args: Any, **options: Any) -> Any:
        answering = _answering_tokenize.set(True)
        try:
            answer = await create(request.model_copy(update={"return_token_strs": False}), *args, **options)
        finally:
            _answering_tokenize.reset(answering)
        if request.return_token_strs and hasattr(answer, "tokens"):  # an answer without `tokens` is an error response
            answer.token_strs = await long_work.run(len(answer.tokens), lambda: names_of(answer.tokens))
        return answer

    def names_of(tokens: list[int]) -> list[str]:
        names = serving.renderer.get_tokenizer().convert_ids_to_tokens(tokens)
        return [name.decode(errors="replace") if isinstance(name, bytes) else name for name in names]

    serving.create_tokenize, serving._extract_prompt_components = name_tokens_aside, within_limit
