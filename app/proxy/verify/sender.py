"""Sends the checks' requests through vLLM's API layer in this proxy, each on its pinned route."""

import asyncio
import json
import random
from contextlib import aclosing
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any
from uuid import uuid4

from ray_epd.app.proxy.admission.request_budget import Capacity, Exchange
from ray_epd.app.proxy.observe.trace import Trace
from ray_epd.app.proxy.routing.policy import Pin
from ray_epd.app.proxy.verify import samples
from ray_epd.app.proxy.verify.logprobs import Generated
from ray_epd.app.proxy.verify.plan import STEPS
from ray_epd.app.proxy.vllm_api import inner_call
from ray_epd.configs.schema import LimitsConfig

_TOP = 20  # logprobs to ask for at each step
_TIMEOUT_S = 300.0  # an engine may compile kernels for a shape that is new to it

Prompt = list[int] | list[dict[str, Any]]  # tokens, or a chat


class SendError(Exception):
    """A request got no answer."""


class NotAcceptedError(SendError):
    """vLLM's API layer refused the request, so it reached no worker."""


class SilenceError(SendError):
    """A request timed out while it waited for `workers`."""

    def __init__(self, workers: tuple[str, ...]) -> None:
        super().__init__(f"{' and '.join(workers)} gave no answer in {_TIMEOUT_S:g} s")
        self.workers = workers


@dataclass(frozen=True)
class CheckAnswer:
    steps: list[Generated]
    trace: Trace


class Sender:
    def __init__(self, app: Any, key: str | None) -> None:
        """`app` is vLLM's application without `Guard`.

        The checks get their own `Capacity`, so that load from clients cannot make them fail.
        """
        self._app, self._key, self._capacity = app, key, Capacity(LimitsConfig())
        self._model = app.state.vllm_config.model_config
        self._top = _TOP if self._model.max_logprobs < 0 else min(_TOP, self._model.max_logprobs)

    def modalities(self) -> list[str]:
        """Returns the kinds of media to check.

        Video takes the same path as images, so it is checked only if the model takes neither images nor audio.
        """
        processor = self._app.state.engine_client.renderer.mm_processor
        limits = processor.info.allowed_mm_limits if processor else {}
        # Kimi's models take images under the name "vision_chunk".
        taken = {"image" if kind == "vision_chunk" else kind for kind, limit in limits.items() if limit}
        return [kind for kind in ("image", "audio") if kind in taken] or (["video"] if "video" in taken else [])

    async def text(self, tokens: int) -> list[int]:
        """Returns a new random prompt of `tokens` token ids."""
        if self._model.skip_tokenizer_init:
            return random.choices(range(self._model.get_vocab_size() // 2), k=tokens)
        with Exchange(self._capacity):
            status, reply = await self._post("/tokenize", {"prompt": samples.text(tokens)})
        if status != HTTPStatus.OK:
            raise SendError(f"/tokenize failed: {_message(reply)}")
        return list(json.loads(reply)["tokens"][:tokens])

    async def send(self, prompt: Prompt, pin: Pin, salt: str | None = None) -> CheckAnswer:
        """Generates a few greedy tokens on the route `pin`, and returns their logprobs and trace. Raises SendError.

        Without a `salt`, the request shares no cache with any other. It names no model, so no adapter applies.
        """
        body = {"max_tokens": STEPS, "temperature": 0, "ignore_eos": True, "return_tokens_as_token_ids": True}
        chat = not isinstance(prompt[0], int)
        if chat:
            path, asked = "/v1/chat/completions", {"messages": prompt, "logprobs": True, "top_logprobs": self._top}
        else:
            path, asked = "/v1/completions", {"prompt": prompt, "logprobs": self._top}
        with Exchange(self._capacity) as exchange:
            exchange.pin, trace = pin, exchange.trace
            try:
                async with asyncio.timeout(_TIMEOUT_S):
                    status, reply = await self._post(path, body | asked | {"cache_salt": salt or uuid4().hex})
            except TimeoutError:
                waiting = tuple(stage.worker for stage in trace.stages if stage.end_ms is None)
                raise SilenceError(waiting or pin.workers) from None
        if status == HTTPStatus.BAD_REQUEST and not trace.sequences:
            raise NotAcceptedError(_message(reply))
        if status != HTTPStatus.OK:
            raise SendError(trace.error or _message(reply))
        logprobs = json.loads(reply)["choices"][0]["logprobs"]
        read_steps = _chat_steps if chat else _completion_steps
        steps = read_steps(logprobs) if logprobs else []
        if not steps:
            raise SendError(f"{pin.decode} answered without logprobs")
        return CheckAnswer(steps, trace)

    async def _post(self, path: str, body: object) -> tuple[int, bytes]:
        """Posts JSON, and returns the status and body. Call within an Exchange, to which the work is charged."""
        async with aclosing(inner_call.call(self._app, "POST", path, json.dumps(body).encode(), self._key)) as call:
            parts = [part async for part in call]
        return parts[-1][0], b"".join(part for _, part in parts)


def _completion_steps(logprobs: dict[str, Any]) -> list[Generated]:
    rows = zip(logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
    return [_step(token, (top or {}) | {token: value}) for token, value, top in rows]


def _chat_steps(logprobs: dict[str, Any]) -> list[Generated]:
    rows = logprobs["content"] or ()
    return [_step(row["token"], {top["token"]: top["logprob"] for top in (*row["top_logprobs"], row)}) for row in rows]


def _step(token: str, top: dict[str, float | None]) -> Generated:
    """Reads tokens that are named `token_id:N`. A null logprob stands for NaN, which JSON cannot spell."""
    ids = {int(name.removeprefix("token_id:")): float("nan") if value is None else value for name, value in top.items()}
    return Generated(int(token.removeprefix("token_id:")), ids)


def _message(reply: bytes) -> str:
    try:
        return str(json.loads(reply)["error"]["message"])
    except (ValueError, TypeError, KeyError):
        return reply[:200].decode(errors="replace")
