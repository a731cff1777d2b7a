"""The plugin for embeddings (vLLM's "EC connector"): it moves them between the encoder cache and the node's pool."""

from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import parallel_state
from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorBase, ECConnectorMetadata, ECConnectorRole
from vllm.v1.request import Request

from ray_epd.connectors.device.streams import current_device, limit_memory
from ray_epd.connectors.messages.plugin_params import ECParams, Settings
from ray_epd.connectors.plugins.embedding_fetches import Fetches
from ray_epd.connectors.ranks.embedding_rank import EmbeddingRank
from ray_epd.connectors.rpc.rank_link import RankLink
from ray_epd.connectors.upstream import vllm_version


@dataclass
class _EmbeddingStep(ECConnectorMetadata):
    """What the scheduler tells the ranks with one step."""

    loads: dict[str, str] = field(default_factory=dict)  # each embedding to load, and the id of the fetch that has it
    exports: set[str] = field(default_factory=set)  # the embeddings to offer to the worker once they are computed
    drops: list[str] = field(default_factory=list)  # fetches that no later step needs


class EPDECConnector(ECConnectorBase):
    """One instance runs in the scheduler and one in each rank; each uses its half of the methods.

    The worker leases all of a request's embeddings in the node's pool before it adds the request. The ranks then fetch
    the embeddings that its uncomputed tokens need. If its KV arrives from prefill, they need none. The request is
    scheduled only once the ranks have them, so loading an embedding in a step never fails or waits.
    """

    # How many tokens at the end of a prefix cache hit the model recomputes. `scheduler_plugin.py` sets it.
    replay_tokens = 0

    def __init__(self, vllm_config: VllmConfig, role: ECConnectorRole) -> None:
        super().__init__(vllm_config, role)
        settings = Settings.load(vllm_config.ec_transfer_config.ec_connector_extra_config)
        worker = settings.worker
        self._params: dict[str, ECParams] = {}
        self._requests: dict[str, Request] = {}
        self._scheduling: dict[str, int] = {}  # the leased embeddings of the request that is being scheduled
        self._step = _EmbeddingStep()
        self._rank: EmbeddingRank | None = None
        if role is ECConnectorRole.SCHEDULER:
            link = RankLink(worker, None)
            self._fetches = Fetches(lambda order: link.start(link.link.call(order, timeout=None)))
        elif parallel_state.get_pp_group().is_first_rank:
            device = current_device(vllm_config.device_config.device_type)  # a group's `device` is an int on Ascend
            # vLLM's memory limit only sizes the KV cache, and an encoder has none, so we set a limit ourselves.
            limit_memory(device, settings.memory_share)
            self._rank = EmbeddingRank(worker, device, exports=parallel_state.get_tp_group().is_first_rank)

    @property
    def is_producer(self) -> bool:
        """Always True, since any worker may be sent pixels to encode.

        Setting the producer role in vLLM's config instead would make each worker run a dummy encode at start-up.
        """
        return True

    # The scheduler's half

    def ensure_cache_available(self, request: Request, num_computed_tokens: int) -> bool:
        """Starts to fetch what the request still needs. vLLM leaves the request waiting until this returns True."""
        if request.request_id not in self._params:
            self._params[request.request_id] = ECParams.load(request.ec_transfer_params)
            self._requests[request.request_id] = request
        job, params = request.request_id, self._params[request.request_id]
        self._scheduling = params.embeddings  # for `has_cache_item`, to which vLLM passes no request
        num_computed_tokens -= self.replay_tokens
        # A shortcut for requests that are decoding, since vLLM calls this at each step.
        if num_computed_tokens > request.num_prompt_tokens and self._fetches.is_idle(job):
            return True
        ahead = [f.identifier for f in request.mm_features if _end(f.mm_position) > num_computed_tokens]
        if not set(params.left_out).isdisjoint(ahead):
            self._fetches.fail(job)
            return False
        return self._fetches.ready(job, {name: params.embeddings[name] for name in ahead if name in params.embeddings})

    def take_unavailable_requests(self) -> set[str]:
        return self._fetches.take_failed()

    def has_cache_item(self, identifier: str) -> bool:
        return identifier in self._scheduling

    def update_state_after_alloc(self, request: Request, index: int) -> None:
        identifier = request.mm_features[index].identifier
        params = self._params[request.request_id]
        if identifier in params.embeddings:
            self._step.loads[identifier] = self._fetches.holding(request.request_id, identifier)
        elif identifier in params.exports:
            self._step.exports.add(identifier)

    def build_connector_meta(self, scheduler_output: Any) -> _EmbeddingStep:
        if not vllm_version.RESENDS_PIXELS:
            self._keep_pixels(scheduler_output.scheduled_new_reqs)
        if scheduler_output.total_num_scheduled_tokens:  # an empty step may never reach the ranks' plugins
            self._step.drops = self._fetches.take_dropped()
        step, self._step = self._step, _EmbeddingStep()
        return step

    def _keep_pixels(self, starting: list[Any]) -> None:
        """Undoes vLLM's removal of the pixels that lie within a request's cached or received KV.

        The V1 model runner keeps the request as it first got it. After a preemption it may have to encode those items
        after all, and without their pixels the engine would die.
        """
        for for_ranks in starting:
            if request := self._requests.get(for_ranks.req_id):
                for_ranks.mm_features = request.mm_features

    def request_finished(self, request: Request) -> tuple[bool, None]:
        self._requests.pop(request.request_id, None)
        self._params.pop(request.request_id, None)
        self._fetches.end(request.request_id)
        return False, None

    # Each rank's half

    def bind_connector_metadata(self, connector_metadata: _EmbeddingStep) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._running_step = connector_metadata

    def start_load_caches(self, encoder_cache: dict[str, torch.Tensor], **kwargs: Any) -> None:
        if self._rank is None:
            return
        step = self._running_step
        for identifier, fetch in step.loads.items():
            if identifier not in encoder_cache:
                encoder_cache[identifier] = self._rank.load(fetch, identifier)
        for fetch in step.drops:
            self._rank.drop(fetch)

    def save_caches(self, encoder_cache: dict[str, torch.Tensor], mm_hash: str, **kwargs: Any) -> None:
        if self._rank is not None and mm_hash in self._running_step.exports:
            self._rank.offer(mm_hash, encoder_cache[mm_hash])


def _end(place: Any) -> int:
    return int(place.offset + place.length)
