"""The plugin for cached prefixes. vLLM's offloading scheduler decides what to load from the pool and save to it."""

import time
from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from itertools import compress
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
from ray_epd.connectors.upstream import vllm_version

# The blocks of a request's output are saved in batches: when the request ends, and every one to two times this period.
# Batching pays because each save costs several calls, and a kernel for each layer. Each request gets a different
# period, or the requests of one burst would all be saved in the same step.
_SAVE_PERIOD_S = 10.0


class EPDPrefixConnector(OffloadingConnector):
    """One instance runs in the scheduler and one in each rank; each uses its half of the methods.

    Saves run in the background, so no step waits for one. If vLLM reuses a block while it is being copied, the store
    does not confirm that save, and its pages never become visible in the pool.
    """

    get_required_kvcache_layout = EPDKVConnector.get_required_kvcache_layout
    kv_cache_access = EPDKVConnector.kv_cache_access
    supports_transfer_polling = EPDKVConnector.supports_transfer_polling  # vLLM polls only if every plugin allows it

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._config, self._cache_config = vllm_config, kv_cache_config
        self._worker = Settings.load(vllm_config.kv_transfer_config.kv_connector_extra_config).worker
        self._save_period_s = _SAVE_PERIOD_S
        self._unsaved: dict[int, Blocks] = {}  # the last step's saves, by vLLM's id; they start with the next step
        self._loading: dict[str, int] = {}  # vLLM's id of each job's load
        self._done = OffloadingWorkerMetadata()
        if role is KVConnectorRole.SCHEDULER:
            self._store: Store = self.scheduler.manager
            self._store.start(self._worker, vllm_config, self.scheduler.config)

    # The scheduler's half

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        self._block_pool, self._events = gpu_block_pool, gpu_block_pool.kv_event_queue

    def on_new_request(self, request: Request) -> None:
        self._store.requests[request.request_id] = Open(request, PrefixParams.load(request.kv_transfer_params))
        request.kv_cache_report_mode = "incremental"  # a client could ask for cached blocks to be reported again
        super().on_new_request(request)

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        """Returns how many tokens the pool can supply, and chooses where a hybrid model checkpoints its state.

        vLLM keeps the state at `shared_prefix_boundary`. We set that to where other prompts diverge from this one. If
        the cached prefix already reaches that far, we set it to the first block boundary after the request's tokens.
        """
        found: tuple[int | None, bool] = super().get_num_new_matched_tokens(request, num_computed_tokens)
        if self._store.spec.sparse:
            boundary = max(request.shared_prefix_boundary, self._store.requests[request.request_id].params.boundary)
            reached = boundary <= num_computed_tokens + (found[0] or 0)
            request.shared_prefix_boundary = self._next_block_boundary(request) if reached else boundary
        return found

    def update_state_after_alloc(self, request: Request, blocks: Any, num_external_tokens: int) -> None:
        state = self._store.requests[request.request_id]
        state.loads = num_external_tokens
        super().update_state_after_alloc(request, blocks, num_external_tokens)
        if not vllm_version.OFFLOADING_SEES_OTHER_LOADS:  # a hand-off may be about to overwrite the uncached blocks
            uncached = (block for row in blocks.blocks for block in row if block.block_hash is None)
            self.scheduler._current_batch_allocated_block_ids.update(b.block_id for b in uncached if not b.is_null)
        # The pages' lease ends with the first token. So nothing is loaded after a preemption or a failed load.
        state.params.pages.clear()

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        sparse = self._store.spec.sparse
        step = super().build_connector_meta(scheduler_output if sparse else self._only_due_saves(scheduler_output))
        self._store.announce(step)
        if sparse:
            self._keep_states_of_answers(scheduler_output.num_scheduled_tokens)
        for job in scheduler_output.finished_req_ids:
            self._store.requests.pop(job, None)
        return step

    def _keep_states_of_answers(self, scheduled: dict[str, int]) -> None:
        """Makes vLLM keep a recurrent state at the end of each decoding request's current block.

        That block may be the request's last, and a conversation's next turn can resume only from a kept state.
        """
        for job, tokens in scheduled.items():
            request = self._store.requests[job].request
            if request.num_computed_tokens + tokens >= request.num_prompt_tokens:
                request.shared_prefix_boundary = self._next_block_boundary(request)

    def _only_due_saves(self, step: Any) -> Any:
        """Returns a copy of a SchedulerOutput that lacks the running requests for which no save is due.

        The offloading scheduler would otherwise inspect every request at every step, which costs more than generating
        the request's token. A save is due when a request gets new blocks: always during prefill, and once a period
        during decode.
        """
        shown, running, now = copy(step), step.scheduled_cached_reqs, time.monotonic()
        rows = zip(running.req_ids, running.new_block_ids, strict=True)
        if resumed := running.resumed_req_ids if vllm_version.LISTS_RESUMED_REQUESTS else ():
            grown = {job: blocks for job, blocks in rows if blocks or job in resumed}
        else:
            grown = dict(compress(rows, running.new_block_ids))
        due = [new.req_id for new in step.scheduled_new_reqs]
        for job in grown:
            state = self._store.requests[job]
            period = self._save_period_s * (1 + hash(job) % 100 / 100)
            if not state.request.num_output_tokens or now - state.saved_at > period:
                state.saved_at = now
                due.append(job)
        shown.num_scheduled_tokens = {job: step.num_scheduled_tokens[job] for job in due}
        shown.scheduled_cached_reqs = replace(running, req_ids=list(grown), new_block_ids=list(grown.values()))
        return shown

    def _next_block_boundary(self, request: Request) -> int:
        """The first length beyond the request's tokens at which a cached prefix may end."""
        return int(request.num_tokens // self._store.spec.block + 1) * self._store.spec.block

    def take_events(self) -> Iterable[Any]:
        """Tells the worker which blocks the engine has cached or evicted, and gives vLLM no events of our own.

        vLLM's scheduler has just taken the block pool's list of events and replaced it with a new one. We read the
        events through the reference that we kept to the old list.
        """
        events, self._events = self._events, self._block_pool.kv_event_queue
        self._store.report(events)
        return ()

    def get_kv_connector_stats(self) -> None:
        super().get_kv_connector_stats()  # empties vLLM's statistics, which would otherwise pile up

    # Each rank's half

    def register_kv_caches(self, kv_caches: dict[str, Cache]) -> None:
        config, groups = self._config, self._cache_config.kv_cache_groups
        try:
            if not all(groups[i].enable_kv_transfer for i in self._cache_config.prefix_cacheable_group_ids):
                raise UnmappableError("a part of this model's cache cannot be moved")
            layout = describe(config, self._cache_config, kv_caches)
        except UnmappableError as error:
            raise UnmappableError(f"{error}, and set `transfer.share_prefixes: false`") from None
        self._rank = PrefixRank(self._worker, config.parallel_config.world_size, layout, kv_caches.values())

    def bind_connector_metadata(self, connector_metadata: Any) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._running_step = connector_metadata

    def handle_preemptions(self, kv_connector_metadata: object) -> None:
        """Does nothing.

        vLLM would wait here for the saves of blocks that are being reused. Waiting would not rescue those saves, since
        the blocks may have been zeroed already.
        """

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        """Starts this step's loads and the previous step's saves.

        Saves start a step late so that a draft model has written their blocks too.
        """
        step = self._running_step
        for save, blocks in self._unsaved.items():
            self._rank.save(str(save), blocks)
        self._unsaved = {save: _blocks(job.dst_spec, job.src_spec) for save, job in step.store_jobs.items()}
        for load, job in step.load_jobs.items():
            pages, self._loading[job.req_id] = job.src_spec, load
            blocks = _blocks(pages, job.dst_spec)
            self._rank.load(job.req_id, pages.tokens, blocks, pages.path, pages.offsets, pages.compare_bytes)

    def wait_for_save(self) -> None:
        """Does nothing: saves run in the background, so no step waits for one."""

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        """Reports the loads that have ended. vLLM may also call it between steps, so it must not use a step."""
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
