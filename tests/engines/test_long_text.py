"""A text with too many tokens is refused after a part of it has been tokenized, and a text that fits never is."""

import asyncio
import random
from importlib.resources import files

import pytest

from tests.support.checkpoints import checkpoint

pytestmark = pytest.mark.ci
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
WORDS = "a b c " * 13_000  # too many tokens, but too few characters for vLLM to refuse it by their number
SAID = [{"role": "user", "content": WORDS}]


def tokenized_by(lone, path, body):
    """The reply, and how many characters the proxy has tokenized for it."""
    lone.tokenized.write_text("")
    reply = lone.http.post(path, json={"model": lone.model} | body)
    lengths = lone.tokenized.read_text().split()
    lone.tokenized.unlink()
    return reply, sum(map(int, lengths))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (TEXT, {"prompt": WORDS}),
        (TEXT, {"prompt": ["a", WORDS], "stream": True}),
        (f"{TEXT}/render", {"prompt": WORDS}),
        (CHAT, {"messages": SAID}),
        (CHAT, {"messages": SAID, "chat_template_kwargs": {"tokenize": False}}),
        (f"{CHAT}/batch", {"messages": [SAID]}),
        (f"{CHAT}/render", {"messages": SAID}),
        ("/v1/responses", {"input": WORDS}),
        ("/v1/messages", {"messages": SAID, "max_tokens": 1}),
        ("/v1/messages/count_tokens", {"messages": SAID}),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_prompt_far_beyond_the_context_gets_vllms_error_early(lone, path, body):
    reply, characters = tokenized_by(lone, path, body)
    assert reply.status_code == 400 and "maximum context length is 1024" in reply.text
    assert 0 < characters < len(WORDS) / 4


def test_tokenize_stops_soon_after_its_limit(lone):
    text = "\U0010fffd" * 2_000_000  # four tokens each
    reply, characters = tokenized_by(lone, "/tokenize", {"prompt": text})
    assert reply.status_code == 413 and "number of tokens is over `limits.json_values`" in reply.text
    assert 0 < characters < len(text) / 4


def test_a_long_text_that_is_allowed_is_tokenized_only_once(lone):
    for path, body in [
        ("/tokenize", {"prompt": WORDS}),
        ("/tokenize", {"messages": SAID}),
        (TEXT, {"prompt": WORDS, "truncate_prompt_tokens": 9}),
        (CHAT, {"messages": SAID, "truncate_prompt_tokens": 9}),
    ]:
        reply, characters = tokenized_by(lone, path, body)
        assert reply.status_code == 200 and len(WORDS) <= characters < 1.1 * len(WORDS)


def tokenizer_of(kind):
    import transformers
    from vllm.tokenizers.hf import get_cached_tokenizer
    from vllm.tokenizers.mistral import MistralTokenizer

    if kind == "sentencepiece":
        file = files("mistral_common") / "data/mistral_instruct_tokenizer_240323.model.v3"
        return MistralTokenizer(transformers.MistralCommonBackend(str(file)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint("qwen_vl"))
    tokenizer.add_tokens([transformers.AddedToken("<strips>", lstrip=True, rstrip=True, special=True)])
    return get_cached_tokenizer(tokenizer)


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_no_text_is_over_a_limit_that_it_just_fits(kind):
    from ray_epd.app.proxy.vllm_api.patches.long_text import TokenCounter

    tokenizer, counted = tokenizer_of(kind), []
    runs = ["word ", "=", "1234567", " \t", "\n", "\u8a9e", "\U0010fffd", "e\u0301", "<|im_start|>", "<strips>"]

    async def count(text):
        counted.append(text)
        return len(tokenizer.encode(text, add_special_tokens=False))

    def is_over(text, spare):
        limit = len(tokenizer.encode(text, add_special_tokens=False)) // spare
        return asyncio.run(TokenCounter(count, tokenizer.max_chars_per_token).surely_over(text, limit))

    random.seed(0)
    for _ in range(8):
        text = "".join((run * 9000)[: random.randrange(3000, 9000)] for run in random.sample(runs, len(runs)))
        assert not is_over(text, 1) and is_over(text, 16)
    counted.clear()
    assert not is_over("Hello" + " \t" * 30_000 + "<strips>", 1)
    assert len(counted) > 1 or kind == "sentencepiece"  # the sample has misled it, and the proof has failed


def test_only_what_users_and_the_system_said_counts_for_a_mistral_chat():
    from ray_epd.app.proxy.vllm_api.patches.long_text import what_users_said

    parts = [{"type": "text", "text": "b"}, {"type": "image_url", "image_url": {"url": "data:"}}]
    roles = {"system": "a", "user": parts, "assistant": "c", "tool": None}
    assert what_users_said([{"role": role, "content": content} for role, content in roles.items()]) == "ab"
