"""The logits processor of `replay_plugin.py`, for the V1 model runner, which vLLM dropped after 0.32."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

from ray_epd.connectors.messages.plugin_params import REPLAY
from ray_epd.connectors.plugins.replay_plugin import force


class ReplayV1(AdapterLogitsProcessor):
    def is_argmax_invariant(self) -> bool:
        return False

    def new_req_logits_processor(self, params: Any) -> Callable[[list[int], torch.Tensor], torch.Tensor] | None:
        replay = (params.extra_args or {}).get(REPLAY)
        return (lambda output, logits: force(logits, replay[1], len(output))) if replay else None
