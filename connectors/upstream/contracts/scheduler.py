"""vLLM's scheduler, as `connectors/plugins/scheduler_plugin.py` extends it."""

from ray_epd.connectors.upstream.entries import ClassContract, PrivateName, RecordContract

_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"

SCHEDULER = ClassContract(
    target=_SCHEDULER,
    ours="ray_epd.connectors.plugins.scheduler_plugin:_SchedulerHooks",
    why="We time and pace the steps. That relies on the engine calling `get_grammar_bitmask` right after a launch.",
    overridden={
        "__init__": """
            vllm_config kv_cache_config structured_output_manager block_size hash_block_size mm_registry
            include_finished_set log_stats<0.35 collect_stats>=0.35
        """,
        "add_request": "request",
        "schedule": "throttle_prefills",
        "get_grammar_bitmask": "scheduler_output",
        "update_from_output": "scheduler_output model_runner_output",
    },
    left_alone="""
        collect_dp_state>=0.36 finish_requests get_ec_connector get_kv_cache_usage get_kv_connector
        get_kv_event_publisher_config get_num_unfinished_requests get_request_counts has_finished_requests
        has_request>=0.35 has_requests has_unfinished_requests make_spec_decoding_stats make_stats pause_state
        reset_connector_cache reset_encoder_cache reset_prefix_cache set_pause_state should_schedule>=0.35 shutdown
        update_dp_state>=0.36 update_draft_token_ids update_draft_token_ids_in_output
    """,
)

STATE = (
    PrivateName(
        target=f"{_SCHEDULER}.running",
        why="We put streams before prompts, and short prompts before long ones. No option orders the running requests.",
    ),
    PrivateName(
        target=f"{_SCHEDULER}.waiting",
        why="We order it by priority. vLLM's `priority` policy does too, but may cache blocks that it never computed.",
    ),
    PrivateName(
        target=f"{_SCHEDULER}.max_num_scheduled_tokens",
        why="We lower it for one step, to keep the ITL target. vLLM's option for it is fixed at the start.",
    ),
    PrivateName(
        target=f"{_SCHEDULER}.max_num_encoder_input_tokens",
        why="We lower it for one step, to keep the ITL target. vLLM works it out once, at the start.",
    ),
    PrivateName(
        target=f"{_SCHEDULER}.finished_recving_kv_req_ids",
        why="A step is not delayed once a request's KV has arrived, and no method says that it has.",
    ),
    PrivateName(
        target=f"{_SCHEDULER}.dynamic_sd_lookup",
        why="Nothing else keeps vLLM from padding a request's first step with drafts.",
    ),
    PrivateName(
        target=f"{_SCHEDULER}.prefix_replay_tokens",
        why="Some models recompute the end of a cached prefix, and vLLM does not tell the connector for embeddings.",
    ),
    PrivateName(
        target=f"{_SCHEDULER}.prefill_chunk_alignment",
        versions=">=0.36",
        why="A chunk below it is never scheduled. It comes from the model's layers, so the config does not have it.",
    ),
)

GAUGES = """
    num_running_reqs num_waiting_reqs num_skipped_waiting_reqs num_kv_fetch_reqs_by_stage kv_cache_usage
    queued_workload>=0.35 waiting_lora_adapters running_lora_adapters step_counter current_wave
"""

STATISTICS = RecordContract(
    target="vllm.v1.metrics.stats:SchedulerStats",
    why="`connectors/plugins/scheduler/empty_steps.py` drops a step that has nothing but unchanged statistics.",
    fields={
        "describe the present, so they need not be sent again": GAUGES,
        "tell what happened since the last step, so they are sent unless they are zero": """
            prefix_cache_stats connector_prefix_cache_stats kv_cache_eviction_events num_preempted_reqs>=0.35
            spec_decoding_stats kv_connector_stats ec_connector_stats cudagraph_stats perf_stats iteration_details<0.35
            iteration_records>=0.35
        """,
        "set only on statistics that the engine sends between steps, which we do not filter": "engine_idle>=0.36",
    },
)
