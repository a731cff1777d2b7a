"""Turns the records of each format into `Logged` requests. Raises ValueError for one that is not understood."""

import re
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from itertools import accumulate
from math import ceil
from typing import Annotated, Any, Literal

import msgspec

from ray_epd.app.planner.logs.logged import Logged
from ray_epd.app.planner.logs.prompts import KEYS, Prompts
from ray_epd.app.planner.simulator.workload import BLOCK
from ray_epd.connectors.messages.traffic import TRACE_FORMAT

_Tokens = Annotated[int, msgspec.Meta(ge=0, le=1 << 30)]
_Time = Annotated[float, msgspec.Meta(ge=-1e18, le=1e18)]
_BAILIAN_BLOCK = 16

Parser = Callable[[Any], Iterable[Logged]]  # it yields nothing for a request that failed


def recognise(first: Any, image_tokens: int, prompts: Prompts) -> tuple[str, Parser]:
    """Detects a log's format from its first record. Returns the format's name and its parser."""
    keys = set(first) if isinstance(first, dict) else set()
    if "contexttokens" in keys:
        return "an Azure trace", lambda row: [_azure(row, image_tokens)]
    if "request tokens" in keys:
        return "a BurstGPT trace", _burst_gpt
    if {"chat_id", "parent_chat_id"} <= keys:
        return "a Bailian trace", lambda line: [_traced(line, seconds=1, block_size=_BAILIAN_BLOCK)]
    if {"metadata", "metrics"} <= keys:
        return "aiperf's results", lambda line: _aiperf_result(line, image_tokens)
    if "input_length" in keys:
        return "a trace", lambda line: [_traced(line, seconds=1e-3, block_size=BLOCK)]
    if keys & KEYS:
        return "aiperf's inputs", prompts.parse
    raise ValueError(
        f"it has none of `input_length`, `ContextTokens`, `Request tokens` and `text`, but {sorted(keys)[:8]}"
    )


class _TraceLine(msgspec.Struct):
    input_length: _Tokens  # of text
    output_length: _Tokens | None = None
    timestamp: _Time | None = None
    images: list[_Tokens] | None = None
    image_offsets: list[_Tokens] = []
    image_ids: list[int | str] = []
    hash_ids: list[int | str] | None = None
    block_size: Annotated[int, msgspec.Meta(ge=1)] | None = None
    session_id: str | int | None = None
    delay: _Time | None = None
    format: int = 1


def _traced(record: Any, seconds: float, block_size: int) -> Logged:
    """Parses one line of a JSON trace. `seconds` is the unit of its timestamps and delays."""
    line = msgspec.convert(record, _TraceLine, strict=False)
    if line.format > TRACE_FORMAT:
        raise ValueError(f"it has format {line.format}, which needs a newer ray-epd")
    images, hashes, size = line.images or [], line.hash_ids or [], line.block_size or block_size
    offsets, prompt = line.image_offsets, line.input_length + sum(images)
    for key, listed in (("image_offsets", offsets), ("image_ids", line.image_ids)):
        if listed and len(listed) != len(images):
            raise ValueError(f"it has {len(listed)} `{key}` for {len(images)} `images`")
    if any(start + tokens > end for start, tokens, end in zip(offsets, images, [*offsets[1:], prompt], strict=False)):
        raise ValueError("its `image_offsets` make an image overlap the next one, or the prompt's end")

    def fits(tokens: int) -> bool:
        return tokens // size <= len(hashes) <= ceil(tokens / size)

    # A line that `epd profile` wrote in format 1 may have too few hashes, if the engine had large blocks. Such lines
    # are recognised by `"images": []`, and accepted.
    is_exported = line.format == 1 and line.images == [] and len(hashes) * size <= prompt
    if hashes and not fits(prompt) and not is_exported:
        if offsets or not fits(line.input_length):
            raise ValueError(
                f"it has {len(hashes)} `hash_ids` for {prompt:,} tokens, and each should stand for {size}; "
                "if they stand for another number, give that as `block_size` on each line"
            )
        prompt = line.input_length  # the hashes cover only the text, so put the text before the images
        offsets = list(accumulate(images, initial=max(1, prompt)))[:-1]
    at = None if line.timestamp is None else line.timestamp * seconds
    blocks, delay = hashes[: prompt // size], None if line.delay is None else line.delay * seconds
    found = Logged(at, line.input_length, line.output_length, images, offsets, line.image_ids, blocks, size)
    found.session, found.delay = line.session_id, delay
    found.lacks_history = line.session_id is not None and not (hashes or images) and line.format == 1
    return found


def _azure(row: Mapping[str, str], image_tokens: int) -> Logged:
    try:
        time = datetime.fromisoformat(row["timestamp"])
    except (KeyError, ValueError):
        raise ValueError(f"its time '{row.get('timestamp', '')}' is not like 2024-05-10 18:15:46.68") from None
    tokens, count = _whole(row, "contexttokens"), _whole(row, "numimages") if "numimages" in row else 0
    at = time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    return _with_images_in_it(at, tokens, _whole(row, "generatedtokens"), count, image_tokens)


def _with_images_in_it(at: float, prompt: int, answer: int | None, count: int, image_tokens: int) -> Logged:
    """Builds a request from a log that includes image tokens in the prompt's length, but gives no image sizes."""
    images = [max(1, min(image_tokens, (prompt - 1) // count))] * count if count else []
    return Logged(at, prompt - sum(images), answer, images, guessed_images=bool(count))


def _burst_gpt(row: Mapping[str, str]) -> list[Logged]:
    """Parses a BurstGPT row. A row with no response tokens is a failed request, and is skipped."""
    if not re.fullmatch(r"\d+(\.\d+)?", time := row.get("timestamp", "")):
        raise ValueError(f"its time '{time}' is not a number of seconds, such as 1234.5")
    answer = _whole(row, "response tokens")
    return [Logged(float(time), _whole(row, "request tokens"), answer)] if answer else []


def _whole(row: Mapping[str, str], column: str) -> int:
    if not (number := re.fullmatch(r"(\d{1,9})(\.0{1,2})?", row.get(column, ""))):
        raise ValueError(f"its `{column}` is '{row.get(column, '')}', and not a whole number such as 1234")
    return int(number[1])


class _Start(msgspec.Struct):
    request_start_ns: int
    benchmark_phase: Literal["warmup", "profiling"] = "profiling"


class _Metric(msgspec.Struct):
    value: Any


class _AiperfResult(msgspec.Struct):
    metadata: _Start
    metrics: dict[str, _Metric] | None = None
    error: Any = None


def _aiperf_result(record: Any, image_tokens: int) -> list[Logged]:
    """Parses one aiperf result.

    aiperf counts only text tokens. If the record also has the server's count, the difference is the images' tokens.
    """
    line = msgspec.convert(record, _AiperfResult)
    if line.error or line.metadata.benchmark_phase != "profiling":
        return []

    def metric(*names: str) -> int:
        found = next((line.metrics[name].value for name in names if line.metrics and name in line.metrics), 0)
        return int(msgspec.convert(found, _Tokens, strict=False))

    if not (text := metric("input_sequence_length", "usage_prompt_tokens")):
        raise ValueError("it has no `input_sequence_length`")
    count = metric("num_images")
    answer, at = (
        metric("output_sequence_length", "usage_completion_tokens") or None,
        line.metadata.request_start_ns / 1e9,
    )
    if text == metric("usage_prompt_tokens"):  # aiperf has used the server's count, which includes the images
        return [_with_images_in_it(at, text, answer, count, image_tokens)]
    size = max(0, metric("usage_prompt_tokens") - text) // count if count else 0
    return [Logged(at, text, answer, [size or image_tokens] * count, guessed_images=bool(count) and not size)]
