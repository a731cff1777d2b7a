"""The prefix cache's KV connector. vLLM's offloading scheduler decides what to load and save; the pool is the store."""

import time
from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole, KVConnectorTransferResults
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

from ray_epd.connectors.layout.planes import Cache
from ray_epd.connectors.layout.planner import UnmappableError
from ray_epd.connectors.messages.plugin_params import PrefixParams, Settings
from ray_epd.connectors.plugins.kv_plugin import EPDKVConnector
from ray_epd.connectors.plugins.prefix_store import Open, PageListSpec, Store
from ray_epd.connectors.plugins.vllm_layout import describe
from ray_epd.connectors.ranks.prefix_rank import Blocks, PrefixRank

# An answer's blocks are saved together, this often and when it ends. From a device, any save costs a kernel a layer.
_CPU_SAVE_PERIOD_S = 1.0
_DEVICE_SAVE_PERIOD_S = 10.0


class EPDPrefixConnector(OffloadingConnector):
    """No step waits for a save. If a block is reused while it is being copied, the save is spoilt and never seen."""

    get_required_kvcache_layout = EPDKVConnector.get_required_kvcache_layout
    kv_cache_access = EPDKVConnector.kv_cache_access

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._worker = Settings.load(self._kv_transfer_config.kv_connector_extra_config).worker
        self._engine = vllm_config.parallel_config.data_parallel_index
        on_cpu = vllm_config.device_config.device_type == "cpu"
        self._save_period_s = _CPU_SAVE_PERIOD_S if on_cpu else _DEVICE_SAVE_PERIOD_S
        self._unsaved: dict[int, Blocks] = {}
        self._loading: dict[str, int] = {}
        self._done = OffloadingWorkerMetadata()
        if role is KVConnectorRole.SCHEDULER:
            self._store: Store = self.scheduler.manager
            self._store.start(self._worker, self._engine, vllm_config, self.scheduler.config)

    # The scheduler's half

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._events = kv_cache_manager.block_pool.kv_event_queue

    def on_new_request(self, request: Request) -> None:
        self._store.requests[request.request_id] = Open(request, PrefixParams.load(request.kv_transfer_params))
        request.kv_cache_report_mode = "incremental"  # a client could ask for cached blocks to be reported again
        super().on_new_request(request)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        found: tuple[int | None, bool] = super().get_num_new_matched_tokens(request, num_computed_tokens)
        if self._store.spec.sparse:
            boundary = max(request.shared_prefix_boundary, self._store.requests[request.request_id].params.boundary)
            reached = boundary <= num_computed_tokens + (found[0] or 0)
            request.shared_prefix_boundary = self._next_edge(request) if reached else boundary
        return found

    def update_state_after_alloc(self, request: Request, blocks: Any, num_external_tokens: int) -> None:
        state = self._store.requests[request.request_id]
        state.loads = num_external_tokens
        super().update_state_after_alloc(request, blocks, num_external_tokens)
        # vLLM 0.32 overlooks the blocks that a hand-off is about to overwrite, and would let their saves stand.
        self.scheduler._current_batch_allocated_block_ids.update(
            block.block_id for row in blocks.blocks for block in row if not block.is_null and block.block_hash is None
        )
        state.params.pages.clear()  # their lease ends with the first token

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        step = super().build_connector_meta(
            scheduler_output if self._store.spec.sparse else self._news(scheduler_output)
        )
        self._store.announce(step)
        for job, tokens in scheduler_output.num_scheduled_tokens.items() if self._store.spec.sparse else ():
            request = self._store.requests[job].request
            if request.num_computed_tokens + tokens >= request.num_prompt_tokens:  # any edge may be the answer's last
                request.shared_prefix_boundary = self._next_edge(request)
        for job in scheduler_output.finished_req_ids:
            self._store.requests.pop(job, None)
        return step

    def _news(self, step: Any) -> Any:
        """Hides streams from vLLM between their saves, since looking at each would cost more than its token."""
        news, running, now = copy(step), step.scheduled_cached_reqs, time.monotonic()
        resumed = getattr(running, "resumed_req_ids", ())  # vLLM 0.32 only
        rows = zip(running.req_ids, running.new_block_ids, strict=True)
        grown = {job: blocks for job, blocks in rows if blocks or job in resumed}
        hidden = set(running.req_ids)
        for job in grown:
            state = self._store.requests[job]
            if not state.request.num_output_tokens or now - state.saved_at > self._save_period_s:
                state.saved_at = now
                hidden.remove(job)
        news.num_scheduled_tokens = {job: n for job, n in step.num_scheduled_tokens.items() if job not in hidden}
        if hasattr(running, "resumed_req_ids"):  # only 0.32 also walks this list
            news.scheduled_cached_reqs = replace(running, req_ids=list(grown), new_block_ids=list(grown.values()))
        return news

    def _next_edge(self, request: Request) -> int:
        return int(request.num_tokens // self._store.spec.block + 1) * self._store.spec.block

    def take_events(self) -> Iterable[Any]:
        """The scheduler has just taken the block pool's list of events, which we still have."""
        events, self._events = self._events, self._kv_cache_manager.block_pool.kv_event_queue
        self._store.report(events)
        return ()

    def get_kv_connector_stats(self) -> None:
        super().get_kv_connector_stats()  # or they pile up

    # Each rank's half

    def register_kv_caches(self, kv_caches: dict[str, Cache]) -> None:
        config, groups = self._vllm_config, self._kv_cache_config.kv_cache_groups
        try:
            if not all(groups[i].enable_kv_transfer for i in self._kv_cache_config.prefix_cacheable_group_ids):
                raise UnmappableError("a part of this model's cache cannot be moved")
            layout = describe(config, self._kv_cache_config, kv_caches)
        except UnmappableError as error:
            raise UnmappableError(f"{error}, and set `transfer.share_prefixes: false`") from None
        self._rank = PrefixRank(
            self._worker, self._engine, config.parallel_config.world_size, layout, kv_caches.values()
        )

    def handle_preemptions(self, kv_connector_metadata: object) -> None:
        """Too late to protect a save, since a model runner may have zeroed its blocks by now."""

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        """Saves start one step late, when the draft model has written its part too."""
        step = self._get_connector_metadata()
        for save, blocks in self._unsaved.items():
            self._rank.save(str(save), blocks)
        self._unsaved = {save: _blocks(job.dst_spec, job.src_spec) for save, job in step.store_jobs.items()}
        for load, job in step.load_jobs.items():
            pages, self._loading[job.req_id] = job.src_spec, load
            self._rank.load(job.req_id, pages.tokens, _blocks(pages, job.dst_spec), pages.path, pages.offsets)

    def wait_for_save(self) -> None:
        """Never."""

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        loaded = self._rank.take_loaded()
        for job in (*map(int, self._rank.take_saved()), *map(self._loading.pop, loaded)):
            self._done.mark_completed(job)
        return KVConnectorTransferResults(
            finished_recving=set(loaded), failed_recving={j for j in loaded if not loaded[j]}
        )

    def build_connector_worker_meta(self) -> OffloadingWorkerMetadata | None:
        done, self._done = self._done, OffloadingWorkerMetadata()
        return done if done.completed_jobs else None


def _blocks(pages: PageListSpec, on_device: Any) -> Blocks:
    assert len(pages.groups) == len(on_device.block_ids)
    return Blocks(np.array(pages.groups, np.int64), on_device.block_ids.astype(np.int64))
