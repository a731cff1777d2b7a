"""Judges from a request's fields how much work it asks for, before vLLM starts on any of it.

The URL is ignored, since /invocations takes any kind of request and tells the kind from the fields.
"""

from typing import Any

from pydantic import TypeAdapter, ValidationError

from ray_epd.app.proxy.admission.json_size import NUMBERS_PER_VALUE, Size, measure
from ray_epd.app.proxy.admission.request_budget import Exchange, too_large

# The fields that hold prompts. Any other field is an option, which vLLM copies for each prompt and we copy for each
# sequence.
_PROMPT_FIELDS = {"prompt", "prompt_embeds", "messages", "input", "system", "instructions", "documents"}
_PROMPT_FIELDS |= {"token_ids", "token_offsets", "features", "content_parts", "query", "items", "state", "questions"}
_COPIED_PER_VALUE = 4  # all copies of the options together may hold this many times `limits.json_values` values
_CHARACTERS_PER_VALUE = 256  # this many characters take as long to copy as one value
_BYTES_PER_ENTRY = 64  # memory for one entry of a list or an object
_WHOLE_NUMBER = TypeAdapter(int)


def check(fields: dict[str, Any], exchange: Exchange) -> None:
    """Reserves memory for the copies that the request will cause. Raises RefusedError if it is beyond a limit."""
    limits, inner = exchange.limits, fields.get("sampling_params")
    sampling = [fields, inner] if isinstance(inner, dict) else [fields]
    prompts = _count_prompts(fields)
    sequences = prompts * max(map(_answers_per_prompt, sampling))
    if sequences > limits.sequences:
        raise too_large("The number of sequences (prompts times `n`)", "sequences", limits.sequences)
    for name in ("bad_words", "stop_token_ids", "allowed_token_ids"):  # vLLM works through these on the event loop
        if any(_length(holder.get(name)) > limits.json_values for holder in sampling):
            raise too_large(f"The length of `{name}`", "json_values", limits.json_values)
    if sequences > 1:
        _check_copies(fields, prompts, sequences, exchange)
    exchange.reserve(_BYTES_PER_ENTRY * sequences * _length(fields.get("query")))  # scoring copies it for each item


def _check_copies(fields: dict[str, Any], prompts: int, sequences: int, exchange: Exchange) -> None:
    """Bounds the work of copying options for each sequence, reserves the memory, and sets `exchange.option_bytes`.

    Tools are counted for each prompt, and not for each sequence like the other options. vLLM walks them once for each
    prompt, and a sequence gets at most the text of a grammar that is made from them.
    """
    options = measure({name: value for name, value in fields.items() if name not in _PROMPT_FIELDS | {"tools"}})
    tools, limit = measure([fields.get("tools")]), exchange.limits.json_values
    if (sequences - 1) * _as_values(options) + (prompts - 1) * _as_values(tools) > _COPIED_PER_VALUE * limit:
        what = f"The size of the options, such as `logit_bias`, times 1/{_COPIED_PER_VALUE} of the number of sequences"
        raise too_large(what, "json_values", limit)
    entries = options.values + options.numbers
    exchange.option_bytes = _BYTES_PER_ENTRY * entries + options.characters + tools.characters
    exchange.reserve(sequences * exchange.option_bytes)


def _as_values(size: Size) -> int:
    return size.values + size.numbers // NUMBERS_PER_VALUE + size.characters // _CHARACTERS_PER_VALUE


def _count_prompts(fields: dict[str, Any]) -> int:
    """Returns the number of prompts in the request.

    A field holds several prompts if it is a list whose entries have one of the types in `kinds`. Any other value, such
    as a list of token ids, is one prompt.
    """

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
    """Returns `n`, which is also the width of a beam search. As in vLLM's routes, "8" and 8.0 count as 8."""
    try:
        return max(1, _WHOLE_NUMBER.validate_python(sampling.get("n", 1)))
    except ValidationError:
        return 1


def _length(value: Any) -> int:
    """Returns the number of characters in all strings of `value`, or its length as a list, whichever is greater."""
    return max(measure([value]).characters, len(value) if isinstance(value, list) else 0)
