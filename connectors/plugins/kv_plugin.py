"""The plugin for the hand-off (a "KV connector" to vLLM): prefill holds a prompt's pages, and decode loads them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from ray_epd.connectors.device.streams import mark
from ray_epd.connectors.layout.layout import NO_PAGE, Tables
from ray_epd.connectors.layout.planes import Cache
from ray_epd.connectors.messages import Computed
from ray_epd.connectors.messages.plugin_params import KVParams, KVResult, Settings
from ray_epd.connectors.plugins.vllm_layout import describe
from ray_epd.connectors.ranks.kv_rank import KVRank
from ray_epd.connectors.ranks.kv_reader import Load
from ray_epd.connectors.rpc.own_address import own_address


@dataclass
class _KVStep(KVConnectorMetadata):
    """What the scheduler tells the ranks with one step."""

    loads: list[Load]
    sending: list[str]  # jobs whose KV must have been sent before this step runs
    computed: list[Computed]  # the finished chunks of unfinished prompts, which decode may already read
    ends_prefill: bool  # this step finishes a prompt, so its output will make decode read


class EPDKVConnector(KVConnectorBase_V1, SupportsHMA):
    """One instance runs in the scheduler and one in each rank; each uses its half of the methods.

    Pages are held by a reference in the block pool, not by an unfinished request, so an engine that only holds pages
    can go idle. They are freed by a later request whose KVParams have `release`.
    """

    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._config, self._cache_config = vllm_config, kv_cache_config
        self._settings = Settings.load(vllm_config.kv_transfer_config.kv_connector_extra_config)
        self._sending: list[str] = []
        self._loads: list[Load] = []  # this and `_sending` are collected for the next step
        # The dicts below are keyed by job id, which is also the request's id.
        self._params: dict[str, KVParams] = {}
        self._prefilling: dict[str, Request] = {}  # the requests whose pages will be held
        self._scheduled: dict[str, int] = {}  # each such request's preemption count when it last ran
        self._cached: dict[str, int] = {}  # the tokens that this engine has cached, and so need not load
        self._loading: dict[str, list[Any]] = {}  # the blocks that a load is writing to
        self._held: dict[str, list[Any]] = {}  # the blocks that we keep a reference to until the job is released

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: VllmConfig) -> str | None:
        """Asks for head-major pages, so that a copy between unequal tensor-parallel sizes has large pieces.

        Ascend keeps its default: its attention on A2 and A3 cannot take head-major pages of every head size.
        """
        model = vllm_config.model_config
        return None if model is None or model.use_mla or vllm_config.device_config.device_type == "npu" else "LBHNC"

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: object) -> Any:
        """Tells vLLM 0.35 and later that our transports address the cache as whole allocations."""
        from vllm.config.kv_transfer import KVCacheAccess

        return KVCacheAccess.REGISTERS

    @property
    def supports_transfer_polling(self) -> bool:
        """Tells vLLM 0.35 and later to let a rank report a finished load between steps, not only with the next one."""
        return True

    # The scheduler's half

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._cache_manager = kv_cache_manager

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        self._block_pool = gpu_block_pool

    def may_load_async(self, request: Request) -> bool:
        return self._params[request.request_id].source is not None

    def on_new_request(self, request: Request) -> None:
        params = self._params[request.request_id] = KVParams.load(request.kv_transfer_params)
        if params.hold:
            self._prefilling[request.request_id] = request
        if params.release is not None:
            self._loading.pop(params.release, None)
            self._block_pool.free_blocks(reversed(self._held.pop(params.release, [])))

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int, bool]:
        source = self._params[request.request_id].source
        if source is None or source.tokens <= num_computed_tokens:
            return 0, False
        self._cached[request.request_id] = num_computed_tokens
        return source.tokens - num_computed_tokens, True

    def get_loaded_kv_cache_group_ids(self, request: Request) -> tuple[int, ...]:
        return tuple(self._cache_config.transfer_group_ids)

    def update_state_after_alloc(self, request: Request, blocks: KVCacheBlocks, num_external_tokens: int) -> None:
        job = request.request_id
        source = self._params[job].source
        if source is None:
            return
        self._params[job] = KVParams()  # after a failed load or a preemption, the request is computed here
        if num_external_tokens:
            self._loads.append(Load(job, source, self._tables(blocks, source.tokens), self._cached[job]))
            self._loading[job] = _flatten(blocks)

    def build_connector_meta(self, scheduler_output: Any) -> _KVStep:
        scheduled = scheduler_output.num_scheduled_tokens
        decode_reads_chunks = self._settings.backend != "p2p" or self._settings.mode == "get"
        computed = self._progress(scheduled) if decode_reads_chunks else []
        step = _KVStep(self._loads, self._sending, computed, self._ends_prefill(scheduled))
        self._loads, self._sending = [], []
        return step

    def _progress(self, scheduled: dict[str, int]) -> list[Computed]:
        """Returns what earlier steps have computed of each prompt that this step goes on with.

        A request is left out at its first step, and at its first step after a preemption. Its prefix cache hit may then
        include blocks that another request computes in that same step, so they are not yet safe to read.
        """
        computed = []
        for job in self._prefilling.keys() & scheduled.keys():
            request = self._prefilling[job]
            if self._scheduled.get(job) == request.num_preemptions:
                computed.append(self._computed(request))
            self._scheduled[job] = request.num_preemptions
        return computed

    def _ends_prefill(self, scheduled: dict[str, int]) -> bool:
        return any(
            request.num_computed_tokens + scheduled[job] >= request.num_prompt_tokens
            for job, request in self._prefilling.items()
            if job in scheduled
        )

    def _computed(self, request: Request) -> Computed:
        """Describes what has been computed of a prompt so far.

        It lists only full-attention pages, since later steps may free or overwrite those of other cache groups.
        """
        job, cache, tokens = request.request_id, self._cache_manager, request.num_computed_tokens
        tables = tuple(
            tuple(block.block_id for block in row) if type(manager) is FullAttentionManager else ()
            for manager, row in zip(cache.coordinator.single_type_managers, cache.get_blocks(job).blocks, strict=True)
        )
        return Computed(
            job=job,
            tokens=tokens,
            total=request.num_prompt_tokens,
            tables=tables,
            preemptions=request.num_preemptions,
        )

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        for job in connector_output.finished_recving or ():
            blocks = self._loading.pop(job, None)
            if blocks and job in connector_output.failed_recving:
                self._hold(job, blocks)  # the worker releases them once the failed copy cannot write any more

    def request_finished_all_groups(self, request: Request, block_ids: object) -> tuple[bool, dict[str, Any] | None]:
        """Holds a finished prefill's pages, and returns their block tables.

        The first result is always False, which lets vLLM drop its own references to the pages.
        """
        job = request.request_id
        for notes in (self._cached, self._prefilling, self._scheduled):
            notes.pop(job, None)
        if not self._params.pop(job).hold or request.status != RequestStatus.FINISHED_LENGTH_CAPPED:
            return False, None
        blocks = self._cache_manager.get_blocks(job)
        self._hold(job, _flatten(blocks))
        if (self._settings.backend, self._settings.mode) == ("p2p", "put"):
            self._sending.append(job)
        return False, KVResult(self._tables(blocks, request.num_prompt_tokens), request.num_preemptions).dump()

    def _hold(self, job: str, blocks: list[Any]) -> None:
        self._block_pool.touch(blocks)
        self._held[job] = blocks

    def _tables(self, blocks: KVCacheBlocks, tokens: int) -> Tables:
        """Returns each cache group's block ids for a prompt of this length, with NO_PAGE where nothing is to move."""
        tables = []
        for manager, row in zip(self._cache_manager.coordinator.single_type_managers, blocks.blocks, strict=True):
            pages: Sequence[int] = [NO_PAGE if block.is_null else block.block_id for block in row]
            if isinstance(manager, MambaManager):  # only the state after the last token matters
                last = (tokens - 1) // manager.block_size
                pages = [*[NO_PAGE] * last, pages[last]]
            tables.append(tuple(pages))
        return tuple(tables)

    # Each rank's half

    def register_kv_caches(self, kv_caches: dict[str, Cache]) -> None:
        layout = describe(self._config, self._cache_config, kv_caches)
        host = own_address(self._settings.worker.host)
        self._rank = KVRank(self._settings, host, layout, kv_caches.values())

    def bind_connector_metadata(self, connector_metadata: _KVStep) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._running_step = connector_metadata

    def handle_preemptions(self, kv_connector_metadata: _KVStep) -> None:
        """Offers computed chunks to decode, and waits for pending sends.

        This is unrelated to preemption, but no other hook runs before each step's forward pass. vllm-ascend calls it
        twice in a step, so it empties the lists that it has dealt with.
        """
        step = kv_connector_metadata
        computed, sending, step.computed, step.sending = step.computed, step.sending, [], []
        if computed:
            self._rank.offer(computed)
        if sending:
            self._rank.wait_until_sent(sending)

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        for load in self._running_step.loads:
            self._rank.start(load)

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        ended = self._rank.take_ended()
        failed = {job for job, arrived in ended.items() if not arrived}
        return KVConnectorTransferResults(finished_recving=set(ended), failed_recving=failed)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """Does nothing: a request is scheduled only once all its pages have arrived."""

    def save_kv_layer(self, layer_name: str, kv_layer: object, attn_metadata: object, **kwargs: Any) -> None:
        """Does nothing: decode reads the pages from where they lie in the cache."""

    def wait_for_save(self) -> None:
        """Keeps a prompt's last step from ending before a draft model (MTP, EAGLE) has written its pages.

        Before vLLM 0.36, a step's output waits only for the sampler. The draft model's kernels are queued after the
        sampler but before this hook, so the hook can wait for them.
        """
        config = self._config
        if config.speculative_config is None or not self._running_step.ends_prefill:
            return
        if kernels := mark(config.device_config.device):
            kernels.synchronize()


def _flatten(blocks: KVCacheBlocks) -> list[Any]:
    return [block for row in blocks.blocks for block in row if not block.is_null]
