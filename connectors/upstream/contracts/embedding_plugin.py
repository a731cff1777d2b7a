"""The interface and records of vLLM on which the plugin for embeddings is built."""

from ray_epd.connectors.upstream.entries import ClassContract, PrivateName, RecordContract

_BASE = "vllm.distributed.ec_transfer.ec_connector.base"

EMBEDDINGS = (
    ClassContract(
        target=f"{_BASE}:ECConnectorBase",
        why="The plugin is an EC connector.",
        ours="ray_epd.connectors.plugins.ec_plugin:EPDECConnector",
        overridden={
            "__init__": "vllm_config role",
            "is_producer": "",
            "ensure_cache_available": "request num_computed_tokens",
            "take_unavailable_requests": "",
            "has_cache_item": "identifier",
            "update_state_after_alloc": "request index",
            "build_connector_meta": "scheduler_output",
            "request_finished": "request",
            "bind_connector_metadata": "connector_metadata",
            "start_load_caches": "encoder_cache **kwargs",
            "save_caches": "encoder_cache mm_hash **kwargs",
        },
        left_alone="""
            bind_encoder_cache_query>=0.35 build_connector_worker_meta build_ec_connector_stats build_prom_metrics
            cancel_pending_load>=0.36 clear_connector_metadata commit_cache_publication>=0.36 commit_local_encode>=0.36
            get_cache_publication_rows>=0.36 get_ec_connector_stats get_finished has_pending_push_work is_consumer
            on_encoder_cache_allocated>=0.36 on_new_request>=0.35 register_caches request_shutdown>=0.36
            requires_encoder_cache_readmission>=0.35 reset>=0.35 role set_waiting_kv_lookup_blocked>=0.36
            set_waiting_lora_blocked>=0.36 shutdown start_save_caches start_worker_services take_events>=0.35
            update_connector_output update_state_after_free
        """,
    ),
    ClassContract(
        target=f"{_BASE}:ECConnectorMetadata",
        why="The scheduler's half tells the ranks about a step in it.",
        ours="ray_epd.connectors.plugins.ec_plugin:_EmbeddingStep",
        overridden={},
        left_alone="",
    ),
    RecordContract(
        target="vllm.config:ECTransferConfig",
        why="`actors/engine/config.py` builds it.",
        fields={
            "set": "ec_connector ec_connector_module_path ec_connector_extra_config ec_role",
            "left unset, since the plugin reads none of them": """
                ec_buffer_device ec_buffer_size ec_ip ec_port engine_id mm_encoder_output_widths
            """,
        },
    ),
    PrivateName(
        target="vllm.v1.core.sched.output:NewRequestData.mm_features",
        why="0.32 drops the pixels that cached KV covers, and only changing the step keeps them for a preemption.",
        versions="<0.35",
    ),
)
