"""Finds the end of a chat's *preamble*, which is its system prompt and tool list.

A hybrid model can then save its recurrent state at that position the first time that it sees the preamble.

Each chat template puts the system prompt and the tools in a different place. So we have vLLM's /tokenize render them
with a dummy user message. The preamble is the prefix that this result shares with the real prompt.
"""

import asyncio
import hashlib
import json
import logging
from array import array
from collections.abc import Sequence
from itertools import takewhile
from operator import eq
from typing import Any

from cachetools import LRUCache
from starlette.types import ASGIApp

from ray_epd.app.proxy.admission import long_work
from ray_epd.app.proxy.admission.request_budget import Exchange
from ray_epd.app.proxy.vllm_api import inner_call

logger = logging.getLogger(__name__)

_KEPT = 256  # the size of the LRU cache of rendered preambles
_BYTES_PER_VALUE = 64  # so many bytes take as long to parse as one JSON value takes to validate
_OPTIONS = ("model", "chat_template", "chat_template_kwargs", "add_special_tokens")


class Preambles:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._rendered: LRUCache[tuple[str, bytes], Sequence[int]] = LRUCache(_KEPT)

    async def end(self, exchange: Exchange, prompt: Sequence[int]) -> int:
        """Returns how many of the prompt's first tokens are its preamble: 0 if it has none, or if rendering fails."""
        if exchange.preamble is None:
            exchange.preamble = asyncio.create_task(self._render(exchange.body, exchange.namespace))
            exchange.own(exchange.preamble)
        other_prompt = await asyncio.shield(exchange.preamble)  # all sequences of the request share the task
        matches = map(eq, other_prompt, prompt)
        return sum(takewhile(bool, matches))

    async def _render(self, body: bytes, namespace: str) -> Sequence[int]:
        """Returns the tokens of a chat that has this body's preamble and a dummy question.

        The result is empty if the body has no preamble, or if rendering fails.
        """
        try:
            if (request := await long_work.run(len(body) // _BYTES_PER_VALUE, lambda: _request_for(body))) is None:
                return ()
            key = namespace, hashlib.sha256(request).digest()
            tokens = self._rendered[key] = self._rendered.get(key) or array("i", await self._tokenize(request))
        except Exception as error:  # the request is served all the same
            logger.debug("A preamble could not be rendered: %s", type(error).__name__)
            return ()
        return tokens

    async def _tokenize(self, request: bytes) -> list[int]:
        reply = [part async for _, part in inner_call.call(self._app, "POST", "/tokenize", request)]
        return list(json.loads(b"".join(reply))["tokens"])


def _request_for(body: bytes) -> bytes | None:
    chat = _another_chat(json.loads(body))
    return None if chat is None else json.dumps(chat).encode()


def _another_chat(body: dict[str, Any]) -> dict[str, Any] | None:
    """Returns a body for /tokenize with the same system prompt and tools, or None if there are neither.

    `body` is a request to /v1/chat/completions, /v1/messages or /v1/responses.
    """
    turns = body.get("messages") or body.get("input")
    if not isinstance(turns, list):
        turns = []
    opening = takewhile(lambda turn: turn.get("role") in ("system", "developer"), turns)
    messages = [{"role": turn["role"], "content": _text(turn["content"])} for turn in opening]
    if system := body.get("system") or body.get("instructions"):
        text = system if isinstance(system, str) else "".join(filter(_not_billing, (part["text"] for part in system)))
        messages.insert(0, {"role": "system", "content": text})
    tools = [
        tool if "function" in tool else _as_function(tool) for tool in body.get("tools") or () if _is_function(tool)
    ]
    if not (messages or tools):
        return None
    options = {name: body[name] for name in _OPTIONS if name in body}
    return options | {"messages": [*messages, {"role": "user", "content": "\N{PILCROW SIGN}"}], "tools": tools or None}


def _text(content: str | list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    """Returns only the text of a message's content, so that no media is fetched twice."""
    return (
        content if isinstance(content, str) else [{"type": "text", "text": p["text"]} for p in content if "text" in p]
    )


def _not_billing(text: str) -> bool:
    return not text.startswith("x-anthropic-billing-header")  # vLLM drops it


def _is_function(tool: dict[str, Any]) -> bool:
    return "function" in tool or "name" in tool


def _as_function(tool: dict[str, Any]) -> dict[str, Any]:
    names = {"input_schema": "parameters"}
    fields = {names.get(key, key): value for key, value in tool.items() if key not in ("type", "cache_control")}
    return {"type": "function", "function": fields}
