"""The interfaces and records of vLLM on which the plugins for the hand-off and for cached prefixes are built."""

from ray_epd.connectors.upstream.entries import ClassContract, FunctionContract, PrivateName, RecordContract

_CONNECTORS = "vllm.distributed.kv_transfer.kv_connector.v1"
_OFFLOAD = "vllm.v1.kv_offload.base"
_OURS = "ray_epd.connectors.plugins"

_OVERRIDDEN_BY_BOTH = {
    "__init__": "vllm_config role kv_cache_config",
    "get_required_kvcache_layout": "vllm_config",
    "kv_cache_access>=0.35": "kv_transfer_config",
    "supports_transfer_polling>=0.35": "",
    "bind_gpu_block_pool": "gpu_block_pool",
    "on_new_request": "request",
    "get_num_new_matched_tokens": "request num_computed_tokens",
    "update_state_after_alloc": "request blocks num_external_tokens",
    "build_connector_meta": "scheduler_output",
    "register_kv_caches": "kv_caches",
    "bind_connector_metadata": "connector_metadata",
    "handle_preemptions": "kv_connector_metadata",
    "start_load_kv": "forward_context **kwargs",
    "wait_for_save": "",
    "get_transfer_results": "finished_req_ids",
}
_LEFT_ALONE_BY_BOTH = """
    build_kv_connector_stats build_prom_metrics checkpoint_prepare>=0.36 checkpoint_restore>=0.36
    clear_connector_metadata finish_forward get_block_ids_with_load_errors get_external_cache_hit_sources get_finished
    get_finished_count get_handshake_metadata get_kv_connector_kv_cache_events get_loadable_window_group_ids>=0.36
    get_loaded_kv_cache_group_ids_for_prefix>=0.36 get_mem_pool_context has_connector_metadata has_pending_block_frees
    has_pending_push_work has_unordered_loads>=0.36 load_range_alignment>=0.36 on_kv_cache_ready>=0.35
    only_restores_canonical_kv>=0.35 register_finished_partial_tail request_finished
    requests_sliding_window_replay>=0.35 requires_kv_delivery requires_piecewise_for_cudagraph reset_cache
    reset_capture_state restore_kv_caches>=0.35 role set_host_xfer_buffer_ops set_xfer_handshake_metadata
    set_xfer_handshake_metadata_pp_aware shutdown supports_checkpoint>=0.36 supports_divergent_local_hybrid_hits
    supports_load_range>=0.36 supports_lookahead_block_hashes>=0.35 supports_sleep_mode>=0.35
    unregister_kv_caches>=0.35 update_state_after_alloc_for_range>=0.36
"""

BOTH_PLUGINS = (
    RecordContract(
        target="vllm.config:KVTransferConfig",
        why="`actors/engine/config.py` builds it. Only a stock connector gets options from the user.",
        fields={
            "set": "kv_connector kv_connector_module_path kv_connector_extra_config kv_role kv_load_failure_policy",
            "set only for a stock connector": "engine_id kv_port",
            "left unset, since our transports read neither": "kv_buffer_device enable_permute_local_kv",
            "left off, since our hand-off would not carry the checksums": "enable_kv_checksum>=0.36",
        },
    ),
    RecordContract(
        target=f"{_CONNECTORS}.base:KVConnectorTransferResults",
        why="Each rank reports its loads in it.",
        fields={
            "set": "finished_recving failed_recving",
            "left empty, since no request stays unfinished for a transfer": "finished_sending",
            "left empty, since vLLM's checksums are off": "kv_checksums>=0.36",
        },
    ),
)

HAND_OFF = (
    ClassContract(
        target=f"{_CONNECTORS}.base:KVConnectorBase_V1",
        why="The hand-off is a KV connector.",
        ours=f"{_OURS}.kv_plugin:EPDKVConnector",
        overridden={
            **_OVERRIDDEN_BY_BOTH,
            "bind_kv_cache_manager": "kv_cache_manager",
            "may_load_async>=0.35": "request",
            "get_loaded_kv_cache_group_ids": "request",
            "update_connector_output": "connector_output",
            "wait_for_layer_load": "layer_name",
            "save_kv_layer": "layer_name kv_layer attn_metadata **kwargs",
        },
        left_alone=f"{_LEFT_ALONE_BY_BOTH} build_connector_worker_meta get_kv_connector_stats take_events",
    ),
    ClassContract(
        target=f"{_CONNECTORS}.base:SupportsHMA",
        why="The hand-off moves the pages of every cache group.",
        ours=f"{_OURS}.kv_plugin:EPDKVConnector",
        overridden={"request_finished_all_groups": "request block_ids"},
        left_alone="",
    ),
    ClassContract(
        target=f"{_CONNECTORS}.base:KVConnectorMetadata",
        why="The scheduler's half tells the ranks about a step in it.",
        ours=f"{_OURS}.kv_plugin:_KVStep",
        overridden={},
        left_alone="",
    ),
    FunctionContract(
        target="vllm.v1.core.block_pool:BlockPool.touch",
        why="It holds a prompt's pages. vLLM gives a connector the block pool for this, in `bind_gpu_block_pool`.",
        parameters="blocks",
    ),
    FunctionContract(
        target="vllm.v1.core.block_pool:BlockPool.free_blocks",
        why="It releases the held pages, which stay cached.",
        parameters="ordered_blocks evict_first>=0.35",
    ),
    PrivateName(
        target="vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator.single_type_managers",
        why="A cache group's manager gives its kind of attention and its block size in the same way in every release.",
    ),
)

PREFIXES = (
    ClassContract(
        target=f"{_CONNECTORS}.offloading_connector:OffloadingConnector",
        why="The prefix plugin keeps its scheduler's half, and replaces its ranks' half.",
        ours=f"{_OURS}.prefix_plugin:EPDPrefixConnector",
        overridden={
            **_OVERRIDDEN_BY_BOTH,
            "take_events": "",
            "get_kv_connector_stats": "",
            "build_connector_worker_meta": "",
        },
        left_alone=f"""
            {_LEFT_ALONE_BY_BOTH} bind_kv_cache_manager get_loaded_kv_cache_group_ids may_load_async>=0.35
            request_finished_all_groups save_kv_layer scheduler update_connector_output wait_for_layer_load
        """,
    ),
    ClassContract(
        target=f"{_OFFLOAD}:OffloadingSpec",
        why="The offloading scheduler gets our store from it.",
        ours=f"{_OURS}.prefix_store:Spec",
        overridden={"get_extra_config_keys>=0.36": "extra_config", "get_manager": "", "get_worker": "kv_caches"},
        left_alone="build_metric_definitions config_info_keys>=0.35",
    ),
    ClassContract(
        target=f"{_OFFLOAD}:OffloadingManager",
        why="Our store answers the offloading scheduler from a request's leases, and leaves all else to the pool.",
        ours=f"{_OURS}.prefix_store:Store",
        overridden={
            "on_new_request": "req_context",
            "lookup": "key req_context",
            "commit_hits>=0.36": "keys req_context",
            "prepare_load": "keys req_context",
            "prepare_store": "keys req_context *>=0.35 trigger>=0.35 drain>=0.36",
            "on_step_end>=0.36": "context",
        },
        left_alone="""
            complete_load<0.36 complete_store<0.36 config_info>=0.35 get_load_source<0.36 get_stats<0.36
            has_pending_work<0.36 lock>=0.35 on_request_finished on_reset_flushed>=0.35 on_schedule_end
            on_workers_ready>=0.36 reset_cache shutdown take_events<0.36 touch<0.35
        """,
    ),
    ClassContract(
        target=f"{_OFFLOAD}:LoadStoreSpec",
        why="Our store tells the ranks in it where a load's or a save's pages are.",
        ours=f"{_OURS}.prefix_store:PageListSpec",
        overridden={},
        left_alone="",
    ),
    FunctionContract(
        target=f"{_OFFLOAD}:ReqContext.get_offload_key_position",
        why="It gives the token at which a page ends. We keep no context beyond the call that brings it.",
        parameters="key",
    ),
    PrivateName(
        target=f"{_CONNECTORS}.offloading.scheduler:OffloadingConnectorScheduler.manager",
        why="vLLM builds our store from a class name, and gives the connector no other way to reach it.",
    ),
    PrivateName(
        target=f"{_CONNECTORS}.offloading.scheduler:OffloadingConnectorScheduler.config",
        why="The pool must cut prefixes as the offloading scheduler does, and only this has all of its sizes.",
    ),
    PrivateName(
        target=f"{_CONNECTORS}.offloading.scheduler:OffloadingConnectorScheduler._current_batch_allocated_block_ids",
        why="0.32 overlooks the blocks that another connector loads into, and would save them once overwritten.",
        versions="<0.35",
    ),
    PrivateName(
        target="vllm.v1.core.block_pool:BlockPool.kv_event_queue",
        why="A connector gets no KV cache events, and proxies route by them.",
    ),
    PrivateName(
        target="vllm.v1.request:Request.kv_cache_report_mode",
        why="A client can ask for cached blocks to be reported again, and no setting of the engine forbids that.",
    ),
    PrivateName(
        target="vllm.v1.request:Request.shared_prefix_boundary",
        why="No hook lets a connector choose at which token a hybrid model's state is cached.",
    ),
)

PREFIX_RECORDS = (
    RecordContract(
        target="vllm.v1.core.sched.output:SchedulerOutput",
        why="The offloading scheduler gets a copy that lacks the running requests for which no save is due.",
        fields={
            "filtered": "num_scheduled_tokens scheduled_cached_reqs",
            "kept whole, since they name the requests that start or end, and the blocks that are written": """
                scheduled_new_reqs finished_req_ids preempted_req_ids new_block_ids_to_zero kv_cache_block_copies
                kv_connector_block_state mamba_prefill_checkpoints>=0.36
            """,
            "kept whole, and not read by the offloading scheduler": """
                aux_output_connector_metadata ec_connector_metadata ec_manager_metadata<0.35 encoder_cache_epoch>=0.35
                encoder_cache_events>=0.35 encoder_input_updates>=0.35 free_encoder_mm_hashes
                has_pending_kv_transfers>=0.35 has_structured_output_requests has_structured_output_spec_decode>=0.35
                has_sync_kv_loads iteration_details>=0.35 kv_checksum_scheduled>=0.36 kv_checksums_to_send>=0.36
                kv_connector_metadata num_common_prefix_blocks<0.35 num_invalid_spec_tokens<0.35
                num_spec_tokens_to_schedule pending_structured_output_tokens scheduled_encoder_input_stats<0.35
                scheduled_encoder_inputs scheduled_spec_decode_tokens skip_drafts>=0.35 total_num_scheduled_tokens
            """,
        },
    ),
    RecordContract(
        target="vllm.v1.core.sched.output:CachedRequestData",
        why="In that copy, it lists only the requests that get new blocks or resume.",
        fields={
            "filtered": "req_ids new_block_ids",
            "kept whole, since they go by a request's id": "resumed_req_ids<0.35 all_token_ids<0.35",
            "no longer match `req_ids`, so the offloading scheduler must not read them": """
                new_token_ids num_computed_tokens num_output_tokens
            """,
        },
    ),
    RecordContract(
        target=f"{_CONNECTORS}.offloading.common:OffloadingConnectorMetadata",
        why="Our ranks carry it out in place of vLLM's offloading worker.",
        fields={
            "started by the ranks": "load_jobs store_jobs",
            "never confirmed by the store, instead of being waited for": "jobs_to_flush",
            "always true, since our store has no deferred start": "offloading_enabled>=0.35",
        },
    ),
    RecordContract(
        target=f"{_CONNECTORS}.offloading.common:TransferJob",
        why="It is one load or save for our ranks.",
        fields={"read": "req_id src_spec dst_spec", "never true, since we set no budget for such loads": "sync>=0.35"},
    ),
    RecordContract(
        target=f"{_CONNECTORS}.offloading.common:OffloadingWorkerMetadata",
        why="Our ranks report to the offloading scheduler in it.",
        fields={
            "set when a job has ended, also by failing": "completed_jobs",
            "left empty, since our store needs no outcome, and never offers a request a second load": """
                failed_jobs>=0.35 fatal_jobs>=0.36
            """,
            "left empty, since our store has no deferred start": "ready_ranks>=0.35",
            "left empty, since the worker measures the copies": "transfer_stats",
        },
    ),
    RecordContract(
        target=f"{_OFFLOAD}:PrepareStoreOutput",
        why="Our store accepts a save in it.",
        fields={
            "set": "keys_to_store store_spec",
            "left empty, since the pool evicts by itself": "evicted_keys",
            "left empty, or vLLM would offer blocks of a request that the store has forgotten": "keys_to_retry>=0.35",
        },
    ),
    RecordContract(
        target=f"{_OFFLOAD}:RequestOffloadingContext",
        why="Our store answers each new request with it.",
        fields={"left as it is, so that loaded pages are not saved again": "policy"},
    ),
    RecordContract(
        target=f"{_OFFLOAD}:StepResult",
        why="Our store answers each step with it.",
        versions=">=0.36",
        fields={"left false, so that an idle engine sleeps": "pending", "left empty": "events stats"},
    ),
    RecordContract(
        target="vllm.distributed.kv_events:BlockStored",
        why="The store tells the worker from it which blocks the engine has cached.",
        fields={
            "sent": "block_hashes group_idx",
            "the same for all blocks of a group in the device's block pool": """
                block_size kv_cache_spec_kind kv_cache_spec_sliding_window locality medium ownership
            """,
            "covered by the hashes": """
                extra_keys lookahead_token_ids>=0.35 lora_id lora_name parent_block_hash token_ids
            """,
            "not used in routing": "session_id",
        },
    ),
    RecordContract(
        target="vllm.distributed.kv_events:BlockRemoved",
        why="The store tells the worker from it which blocks the engine has evicted.",
        fields={
            "sent": "block_hashes group_idx",
            "the same for all blocks in the device's block pool": "locality medium ownership",
        },
    ),
)
