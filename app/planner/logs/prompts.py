"""Parses aiperf input files that contain prompt text. The model's tokenizer gives the lengths and shared prefixes."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from ray_epd.app.planner.logs.logged import Logged
from ray_epd.app.planner.simulator.workload import BLOCK

KEYS = {"payloads", "turns", "payload", "messages", "prompt", "text_input", "text", "texts", "image"}
_LENGTHS = ("output_length", "max_completion_tokens", "max_tokens")


@dataclass
class _Conversation:
    """A conversation's prompt so far. Images and answers appear as negative ids, which no real token has."""

    tokens: list[int] = field(default_factory=list)
    image_offsets: list[int] = field(default_factory=list)
    image_ids: list[int] = field(default_factory=list)


class Prompts:
    def __init__(self, tokenize: Callable[[str], Sequence[int]], image_tokens: int, answer: int | None) -> None:
        """`answer` is the output length for requests that do not state one."""
        self._tokenize, self._image_tokens, self._answer = tokenize, image_tokens, answer
        self._sessions: dict[object, _Conversation] = defaultdict(_Conversation)
        self._stand_ins = count(-2, -1)  # the negative ids; -1 is skipped, since in Python `hash(-1) == hash(-2)`
        self._images: dict[int, int] = defaultdict(self._stand_ins.__next__)  # by the hash of the URL or path

    def parse(self, record: Any) -> Iterator[Logged]:
        """Yields a record's requests. As in aiperf, each turn's prompt includes its session's earlier turns."""
        try:
            session, turns = record.get("session_id") or object(), record.get("payloads") or record.get("turns")
            so_far = self._sessions[session] if record.get("session_id") and (turns or "text_input" in record) else None
            so_far = so_far or _Conversation()
            for turn in turns or [record]:
                yield self._turn(turn | (turn.get("payload") or {}), session, so_far)
        except (AttributeError, TypeError, KeyError) as error:
            raise ValueError(f"it is not an input of aiperf ({error})") from None

    def _turn(self, turn: Mapping[str, Any], session: object, so_far: _Conversation) -> Logged:
        messages = turn.get("messages") or []
        if any(message.get("role") == "assistant" for message in messages):  # it brings its own history
            so_far = _Conversation()
        if so_far.tokens:  # a later turn repeats the system prompt and tools, so only its last message is new
            turn = {**turn, "messages": messages[-1:], "tools": None}
        for kind, content in _parts(turn):
            if kind == "text":
                so_far.tokens += self._tokenize(content)
            elif kind == "image":
                so_far.image_offsets.append(len(so_far.tokens))
                so_far.image_ids.append(image := self._images[hash(content)])
                so_far.tokens += [image] * self._image_tokens
            else:
                raise ValueError(f"it has {kind}, and only text and images can be simulated")
        tokens, images = so_far.tokens, [self._image_tokens] * len(so_far.image_ids)
        if not tokens:
            raise ValueError("it has no prompt")
        answer = next((int(turn[key]) for key in _LENGTHS if turn.get(key)), None)
        if answer is not None and answer < 0:
            raise ValueError(f"the length of its answer is {answer}")
        logged = Logged(
            None if turn.get("timestamp") is None else turn["timestamp"] / 1000,
            len(tokens) - sum(images),
            answer,
            images,
            tuple(so_far.image_offsets),
            tuple(so_far.image_ids),
            [hash(tuple(tokens[end - BLOCK : end])) for end in range(BLOCK, len(tokens) + 1, BLOCK)],
            session=session,
            delay=None if turn.get("delay") is None else turn["delay"] / 1000,
            guessed_images=bool(images),
        )
        so_far.tokens += [next(self._stand_ins)] * (answer or self._answer or 0)
        return logged


def _parts(turn: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The kind and the content of each part, in the order of the prompt."""
    if tools := turn.get("tools"):
        yield "text", json.dumps(tools)
    for message in turn.get("messages") or ():
        if calls := message.get("tool_calls"):
            yield "text", json.dumps(calls)
        content = message.get("content") or ()
        for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            kind = part["type"].removesuffix("_url")
            yield kind, str(part.get(part["type"]))
    for kind, keys in (("text", ("prompt", "text_input")), ("image", ()), ("audio", ()), ("video", ())):
        for key in (kind, f"{kind}s", *keys):
            given = turn.get(key) or ()
            for entry in [given] if isinstance(given, str) else given:
                yield from ((kind, content) for content in ([entry] if isinstance(entry, str) else entry["contents"]))
