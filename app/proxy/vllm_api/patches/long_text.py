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
from functools import partial
from typing import Any

from vllm.entrypoints.serve.tokenize.protocol import TokenizeResponse
from vllm.renderers import ChatParams, TokenizeParams
from vllm.utils.mistral import is_mistral_tokenizer

from ray_epd.app.proxy.admission import long_work
from ray_epd.app.proxy.admission.json_size import NUMBERS_PER_VALUE
from ray_epd.app.proxy.admission.request_budget import current_exchange, too_large
from ray_epd.app.proxy.vllm_api.patches.refusals import refusing
from ray_epd.app.proxy.vllm_api.patches.text_memory import count_chat, count_text
from ray_epd.connectors.upstream.patches import api as patches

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
    """Patches the renderer and /tokenize. Each text is first counted by `text_memory.py`, which is cheaper.

    Call this after vLLM's `init_app_state`, which renders some chats outside of any request.
    """
    patches.TOKENIZE_ROUTE.wrap(serving_tokenization, partial(_bounded_tokenize_route, renderer))
    if renderer.tokenizer is None:
        return
    check = _LengthCheck(renderer)
    patches.TOKENIZE_PROMPT.replace(renderer, check.and_tokenize)
    if hasattr(renderer, patches.APPLY_CHAT_TEMPLATE.attribute):  # some models' renderers use no chat template
        patches.RENDER_CHAT.wrap(renderer, partial(_noting_params, renderer))
        patches.APPLY_CHAT_TEMPLATE.wrap(renderer, partial(_checking_chats, check))


class _LengthCheck:
    def __init__(self, renderer: Any) -> None:
        """Make it before the renderer is patched, since it tokenizes its samples with vLLM's own method."""
        self.tokenizer, self._tokenize = renderer.tokenizer, renderer._tokenize_singleton_prompt_async
        self._counter = TokenCounter(self._count, self.tokenizer.max_chars_per_token)

    async def of_text(self, text: str, params: Any) -> None:
        """If the text is certainly too long, raises the error that tokenizing all of it would have raised.

        A request that asks for truncation is never refused.
        """
        if params.truncate_prompt_tokens is not None:
            return
        context = params.max_input_tokens
        if _answering_tokenize.get() and (context is None or _most_answer_tokens() < context):
            if await self._counter.surely_over(text, _most_answer_tokens()):
                _refuse_answer()
        elif context is not None and await self._counter.surely_over(text, context):
            params.apply_post_tokenization(self.tokenizer, {"prompt_token_ids": [0] * (context + 1)})

    async def and_tokenize(self, prompt: Any, params: Any) -> Any:
        if "prompt_token_ids" not in prompt and isinstance(text := prompt.get("prompt"), str):
            count_text(len(text))
            if "prompt_embeds" not in prompt:
                await self.of_text(params.apply_pre_tokenization(self.tokenizer, dict(prompt))["prompt"], params)
        return await self._tokenize(prompt, params)

    async def _count(self, text: str) -> int:
        params = TokenizeParams(max_total_tokens=None, add_special_tokens=False)
        return len((await self._tokenize({"prompt": text}, params))["prompt_token_ids"])


def _noting_params(renderer: Any, render_chat: Callable[..., Any]) -> Callable[..., Any]:
    async def note_params(conversations: Any, chat_params: Any, tok_params: Any = None, **options: Any) -> Any:
        _chat_params.set(tok_params or renderer.default_chat_tok_params)
        return await render_chat(conversations, chat_params, tok_params, **options)

    return note_params


def _checking_chats(check: _LengthCheck, apply_template: Callable[..., Any]) -> Callable[..., Any]:
    """Checks a chat whose template also tokenizes it. Each renderer calls its template with other arguments."""

    async def check_and_apply(*args: Any, **options: Any) -> Any:
        messages = [message for arg in args if isinstance(arg, list) for message in arg]
        if options.get("tokenize"):  # with Mistral's tokenizers, or `enable_prompt_embeds`
            await count_chat(messages, options)
            params = _chat_params.get()
            if params and not options.get("truncation") and len(current_exchange.get().body) >= _SHORT_CHARS:
                if is_mistral_tokenizer(check.tokenizer):  # it renders straight to tokens, so there is no text to check
                    await check.of_text(what_users_said(messages), params)
                else:
                    await check.of_text(await apply_template(*args, **options | {"tokenize": False}), params)
        elif args and isinstance(args[-1], ChatParams):  # as for Kimi K3 and Qwen4, whose templates always tokenize
            await count_chat(messages, args[-1].chat_template_kwargs)
        return await apply_template(*args, **options)

    return check_and_apply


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


def _bounded_tokenize_route(renderer: Any, create: Callable[..., Any]) -> Callable[..., Any]:
    """Limits how many tokens /tokenize returns, and looks up their strings in a thread.

    This route needs a limit of its own, since the model's context length does not apply to it.
    """

    async def create_within_limit(request: Any, raw_request: Any) -> Any:
        answering = _answering_tokenize.set(True)
        try:
            answer = await create(request.model_copy(update={"return_token_strs": False}), raw_request)
        finally:
            _answering_tokenize.reset(answering)
        if isinstance(answer, TokenizeResponse):  # and not an error
            if len(answer.tokens) > _most_answer_tokens():
                _refuse_answer()
            if request.return_token_strs:
                answer.token_strs = await long_work.run(len(answer.tokens), lambda: names_of(answer.tokens))
        return answer

    def names_of(tokens: list[int]) -> list[str]:
        names = renderer.get_tokenizer().convert_ids_to_tokens(tokens)
        return [name.decode(errors="replace") if isinstance(name, bytes) else name for name in names]

    return create_within_limit
