"""A logits processor that makes a retried request regenerate the tokens that its client has already received.

It is used after a worker has died. The new engine passes through the same states as the dead one, including those of
the grammar, the penalties and the random number generator.
"""

from typing import Any

import torch
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from ray_epd.connectors.messages.plugin_params import REPLAY


def force(logits: torch.Tensor, sent: list[int], position: int) -> torch.Tensor:
    """Changes `logits` in place so that only `sent[position]` can be sampled, if `sent` has that position."""
    if 0 <= position < len(sent):
        logits.fill_(-torch.inf)[sent[position]] = 0
    return logits


class Replay(LogitsProcessor):
    def __init__(self, vllm_config: object, req_states: object) -> None:
        self._replays: dict[int, tuple[int, list[int]]] = {}  # by slot: the prompt's length, and the tokens sent

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        self._replays.pop(req_idx, None)
        if replay := (sampling_params.extra_args or {}).get(REPLAY):
            self._replays[req_idx] = replay
        return req_idx in self._replays

    def apply(self, logits: torch.Tensor, ctx: Any) -> torch.Tensor:
        if self._replays.keys().isdisjoint(ctx.idx_mapping_np.tolist()):
            return logits
        for row, (slot, position) in enumerate(zip(ctx.expanded_idx_mapping.tolist(), ctx.pos.tolist(), strict=False)):
            if slot in self._replays:
                prompt_length, sent = self._replays[slot]
                force(logits[row], sent, position + 1 - prompt_length)
        return logits
