"""With speculative decoding, keeps vLLM from padding a request's first step where that would change its first token.

After a hand-off, a request's first step has a single token. vLLM pads such a step with draft tokens of -1. That keeps
the step within a full CUDA graph, but the first token then comes from the rejection sampler.

The V1 runner's rejection sampler mistakes -1 for a real token, so under V1 padding is always off. The V2 runner's is
correct, but each platform has its own kernels for it, and none promises that a request with a `seed` gets the same
token as from the plain sampler. So under V2 padding is off while a request with a `seed` is waiting.
"""

from typing import Any

from vllm.sampling_params import SamplingType
from vllm.v1.request import RequestStatus

from ray_epd.connectors.upstream import vllm_version


class DraftPadding:
    def __init__(self, scheduler: Any) -> None:
        # vLLM does not pad while it has a table of draft counts by batch size (`dynamic_sd_lookup`). This table turns
        # padding off and changes nothing else, since it gives every batch size the configured count.
        self._same_drafts = [scheduler.num_spec_tokens] * (scheduler.scheduler_config.max_num_seqs + 1)
        self._has_v2_runner = vllm_version.uses_v2_runner(scheduler.vllm_config)

    def lookup(self, scheduler: Any) -> list[int] | None:
        """The scheduler's `dynamic_sd_lookup` for the next step: None if vLLM may pad it."""
        may_pad = self._has_v2_runner and (
            len(scheduler.requests) == len(scheduler.running)
            or not any(
                request.status != RequestStatus.RUNNING
                and request.sampling_params.sampling_type == SamplingType.RANDOM_SEED
                for request in scheduler.requests.values()
            )
        )
        return None if may_pad else self._same_drafts
