"""Resumes a stream on another worker after its worker has died, with no token lost or repeated."""

from copy import copy
from typing import Any

import msgspec

from ray_epd.actors.engine.step_outputs import drop_first_tokens
from ray_epd.app.proxy.pipeline.errors import UnservableError
from ray_epd.connectors.messages.plugin_params import REPLAY

# Sampling options that treat prompt tokens and generated tokens differently. A request with any of them is replayed.
_STATEFUL = (
    "structured_outputs",
    "presence_penalty",
    "frequency_penalty",
    "bad_words",
    "repetition_detection",
    "trace_decode_token_ids",
    "watermarking",
    "extra_args",
)


class Progress:
    """Tracks the tokens of one request that were sent to the client, so that another worker can resume it.

    Most requests resume with those tokens appended to the prompt. Where that could change the answer, as with a grammar
    or a seed, the request is *replayed* instead: the new worker is forced to generate the same tokens again, and they
    are dropped here.
    """

    def __init__(self, request: Any, *, must_replay: bool) -> None:
        params = request.sampling_params
        self._request = request
        self._replays = (
            must_replay
            or any(getattr(params, name) for name in _STATEFUL)
            or params.thinking_token_budget is not None
            or (params.seed is not None and params.temperature > 0)
        )
        self.sent: list[int] = []
        self._seen = 0  # how many output tokens the current worker has generated or was given in its prompt

    @property
    def extra_prompt(self) -> list[int]:
        return [] if self._replays else self.sent

    @property
    def replayed(self) -> int:
        """How many tokens a new decode job generates again."""
        return len(self.sent) if self._replays else 0

    def restart(self) -> Any:
        """Returns the request for a new decode job. From then on, `advance` expects that job's outputs."""
        self._seen = len(self.extra_prompt)
        if not self.sent:
            return self._request
        params, prompt = copy(self._request.sampling_params), self._request.prompt_token_ids
        params.prompt_logprobs = params.prompt_logprob_token_ids = None  # they came with the first token
        if self._replays:
            length = len(self._request.prompt_embeds if prompt is None else prompt)
            params.extra_args = (params.extra_args or {}) | {REPLAY: (length, self.sent)}
        else:
            prompt = [*prompt, *self.sent]
            params.max_tokens -= len(self.sent)
            params.min_tokens = max(0, params.min_tokens - len(self.sent))
        return msgspec.structs.replace(self._request, prompt_token_ids=prompt, sampling_params=params)

    def advance(self, part: Any) -> bool:
        """Cuts what the client already has from the request's part of a step. Returns whether anything is left."""
        (output,) = part.outputs
        tokens = output.new_token_ids
        seen, self._seen = self._seen, self._seen + len(tokens)
        if seen < len(self.sent) and (known := self.sent[seen : self._seen]):
            if tokens[: len(known)] != known:
                raise UnservableError("The worker died, and its successor could not retrace the answer so far.")
            drop_first_tokens(part, len(known))
        self.sent += output.new_token_ids
        return bool(output.new_token_ids or output.finished)
