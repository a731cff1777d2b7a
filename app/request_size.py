"""Judges from a request's fields how much work it asks for, before vLLM starts on any of it.

The route plays no part, since /invocations too finds that from the fields.
"""

from typing import Any

from pydantic import TypeAdapter, ValidationError

from ray_epd.app.exchange import Exchange, too_large

_TEXT_FIELDS = {"prompt", "content", "text", "input", "output", "arguments", "reasoning", "system", "instructions"}
_TEXT_FIELDS |= {"description", "query", "items", "state"}
_BYTES_PER_CHARACTER = 384  # that a tokenizer takes at worst
_BYTES_PER_TOKEN = 64
_WHOLE_NUMBER = TypeAdapter(int)


def check(fields: dict[str, Any], objects: list[dict[str, Any]], exchange: Exchange) -> None:
    """`objects` are all those in the body, at any depth. Raises RefusedError."""
    limits, inner = exchange.limits, fields.get("sampling_params")
    sampling = [fields, inner] if isinstance(inner, dict) else [fields]
    sequences = _prompts(fields) * max(map(_answers_per_prompt, sampling))
    if sequences > limits.sequences:
        raise too_large("The number of sequences (prompts times `n`)", "sequences", limits.sequences)
    for name in ("bad_words", "stop_token_ids"):  # vLLM works through these on the event loop
        if any(_length(holder.get(name)) > limits.json_values for holder in sampling):
            raise too_large(f"The length of `{name}`", "json_values", limits.json_values)
    # Nothing is reserved for tokenizing, since it is soon over and few requests do it at once.
    characters = sum(_characters(each[name]) for each in objects for name in each.keys() & _TEXT_FIELDS)
    if characters * _BYTES_PER_CHARACTER > limits.memory:
        raise too_large("The memory for tokenizing this much text", "memory", limits.memory)
    exchange.reserve(_BYTES_PER_TOKEN * sequences * _length(fields.get("query")))  # scoring copies it for each item


def _prompts(fields: dict[str, Any]) -> int:
    def count(name: str, kinds: tuple[type, ...]) -> int:
        if not (given := fields.get(name)):
            return 0
        return len(given) if isinstance(given, list) and isinstance(given[0], kinds) else 1

    questions = fields.get("questions")
    return max(
        1,
        count("prompt", (str, list)) + count("prompt_embeds", (str,)),
        count("messages", (list,)),
        count("items", (str, list)),
        len(questions) if isinstance(questions, list | dict) else 0,
    )


def _answers_per_prompt(sampling: dict[str, Any]) -> int:
    """`n` is also the width of a beam search. It is read as vLLM's routes read it, for which "8" and 8.0 are 8."""
    try:
        return max(1, _WHOLE_NUMBER.validate_python(sampling.get("n", 1)))
    except ValidationError:
        return 1


def _characters(value: Any) -> int:
    return sum(len(text) for text in (value if isinstance(value, list) else [value]) if type(text) is str)


def _length(value: Any) -> int:
    """In characters or in token ids."""
    return max(_characters(value), len(value) if isinstance(value, list) else 0)
