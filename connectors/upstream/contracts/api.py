"""What a proxy assumes of vLLM's API layer. Its patches are in `patches/api.py`."""

from ray_epd.connectors.upstream.entries import ClassContract, FunctionContract, PrivateName, RecordContract

ENGINE_CLIENT = (
    ClassContract(
        target="vllm.v1.engine.core_client:AsyncMPClient",
        why="AsyncLLM calls the `Relay` in its place. Only routes and flags that we refuse lead to the other methods.",
        ours="ray_epd.app.proxy.vllm_api.engine_client:Relay",
        overridden={
            "add_request_async": "request",
            "abort_requests_async": "request_ids",
            "get_output_async": "",
            "get_supported_tasks_async": "",
            "add_lora_async": "lora_request",
            "shutdown": "timeout",
        },
        left_alone="""
            abort_external_elastic_ep>=0.35 abort_requests add_lora add_request call_utility_all_async
            call_utility_async call_utility_consensus_async check_health_generate_async>=0.35
            checkpoint_prepare_async>=0.35 checkpoint_restore_async>=0.35 checkpoint_state_async>=0.35 collective_rpc
            collective_rpc_async commit_elastic_ep compute_weight_checksums_async dp_engines_running engine_status>=0.35
            ensure_alive execute_dummy_batch execute_dummy_batch_async get_engine_ranks>=0.35
            get_external_elastic_ep_status>=0.35 get_kv_cache_group_metadata>=0.36 get_kv_event_sources get_output
            get_status get_supported_tasks get_weight_version get_weight_version_async handle_fault
            is_scheduler_paused_async is_sleeping is_sleeping_async list_loras list_loras_async make_async_mp_client
            make_client pause_generation_async>=0.35 pause_scheduler_async pin_lora pin_lora_async prepare_elastic_ep
            profile profile_async release_kv_cache_memory release_kv_cache_memory_async remove_lora remove_lora_async
            reset_encoder_cache reset_encoder_cache_async reset_mm_cache reset_mm_cache_async reset_prefix_cache
            reset_prefix_cache_async resume_scheduler_async save_sharded_state save_sharded_state_async
            set_weight_version set_weight_version_async sleep sleep_async start_engine_core_monitor wake_up
            wake_up_async
        """,
    ),
    ClassContract(
        target="vllm.v1.engine.async_llm:AsyncLLM",
        why="Ours starts no engine, checks and paces each prompt before vLLM prepares it, and counts its tokens.",
        ours="ray_epd.app.proxy.vllm_api.llm:RelayedLLM",
        overridden={
            "__init__": """
                vllm_config executor_class log_stats usage_context mm_registry log_requests start_engine_loop
                stat_loggers aggregate_engine_logging client_addresses client_count client_index profiler
            """,
            "add_request": """
                request_id prompt params arrival_time lora_request tokenization_kwargs trace_headers priority
                data_parallel_rank session_id prompt_text reasoning_ended reasoning_parser_kwargs kv_hints
            """,
            "generate": """
                prompt sampling_params request_id * prompt_text lora_request tokenization_kwargs trace_headers priority
                data_parallel_rank session_id kv_hints reasoning_ended reasoning_parser_kwargs
            """,
        },
    ),
    FunctionContract(
        target="vllm.lora.dp_manager:resolve_dp_lora_mode",
        why="It reads `is_moe_model`, which the proxy turns off while AsyncLLM is built, to get no LoRA manager.",
        parameters="lora_config parallel_config",
        versions=">=0.36",
    ),
    PrivateName(
        target="vllm.v1.engine.output_processor:OutputProcessor.request_states",
        why="vLLM can abort one request or fail all, but cannot fail one with an HTTP status. We use its `queue`.",
    ),
    PrivateName(
        target="vllm.entrypoints.openai.models.serving:OpenAIServingModels.lora_requests",
        why="Each API process has its own list of LoRAs, and nothing public sets it to the fleet's.",
    ),
)

APPLICATION = (
    FunctionContract(
        target="vllm.entrypoints.launchers.app:build_app",
        why="The proxy calls it as vLLM's launcher would.",
        parameters="args supported_tasks model_config",
    ),
    FunctionContract(
        target="vllm.entrypoints.launchers.api_server.app_state:init_app_state",
        why="The proxy calls it as vLLM's launcher would.",
        parameters="engine_client state args supported_tasks",
    ),
    PrivateName(
        target="vllm.entrypoints.serve.middleware.register:init_entrypoints_middleware",
        why="It adds no key check if `args.api_key` is one empty key. Nothing else does so while VLLM_API_KEY is set.",
    ),
    PrivateName(
        target="vllm.entrypoints.serve.exception_handling.handlers.vllm_error:engine_error_handler",
        why="It expects the uvicorn server that vLLM's launcher leaves in `app.state.server`, so we put a dummy there.",
    ),
)

_NO_REGISTRY = "vLLM's metrics logger takes no Prometheus registry, and we need one for each worker."
METRICS = (
    ClassContract(
        target="vllm.v1.metrics.loggers:PrometheusStatLogger",
        why="Ours has a Prometheus registry of its own.",
        ours="ray_epd.app.proxy.vllm_api.request_metrics:_Logger",
        overridden={"__init__": "vllm_config engine_indexes"},
    ),
    ClassContract(
        target="vllm.v1.metrics.loggers:PrometheusStatLogger",
        why="Ours records a request's metrics under the worker that answered it, and all else as the proxy's own.",
        ours="ray_epd.app.proxy.vllm_api.request_metrics:_AsyncLLMLogger",
        overridden={
            "__init__": "vllm_config engine_indexes",
            "record": "scheduler_stats iteration_stats mm_cache_stats engine_idx",
        },
        left_alone="log log_engine_initialized log_metrics_info record_admission_rejection record_sleep_state",
    ),
    PrivateName(target="vllm.v1.metrics.loggers:PrometheusStatLogger._gauge_cls", why=_NO_REGISTRY),
    PrivateName(target="vllm.v1.metrics.loggers:PrometheusStatLogger._counter_cls", why=_NO_REGISTRY),
    PrivateName(target="vllm.v1.metrics.loggers:PrometheusStatLogger._histogram_cls", why=_NO_REGISTRY),
)

TEXT = (
    RecordContract(
        target="vllm.renderers.params:TokenizeParams",
        why="The proxy refuses a long text early only if these options would refuse it once it was tokenized.",
        fields={
            "decide whether a text is too long": "max_total_tokens truncate_prompt_tokens",
            "applied by vLLM's own method before we measure a text": "do_lower_case",
            "can only add tokens": "add_special_tokens pad_prompt_tokens",
            "do not change how many tokens a text may have": """
                max_output_tokens max_output_tokens_param max_total_tokens_param needs_detokenization
                return_token_offsets truncate_prompt_tokens_param truncation_side
            """,
        },
    ),
    RecordContract(
        target="vllm.sampling_params:StructuredOutputsParams",
        why="The proxy measures a grammar, and runs vLLM's check of it in a thread.",
        fields={
            "count as the grammar's length": "json regex choice grammar structural_tag whitespace_pattern",
            "set by that check": "_backend _backend_was_auto",
            "switches, which have no length": "json_object disable_any_whitespace disable_additional_properties",
        },
    ),
)

_JUDGED = "`app/proxy/admission/` judges a request's work by the names of its fields, so a new one could evade it."
BODIES = (
    RecordContract(
        target="vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionRequest",
        why=_JUDGED,
        fields={
            "prompts, which are counted and are not copied for each sequence": "messages documents",
            "say how many sequences there are, or how much each prompt copies": "n tools",
            "limited in length": "bad_words stop_token_ids allowed_token_ids",
            "read for admission and for the namespace": "priority cache_salt",
            "refused, or searched for our plugins' fields": "kv_transfer_params ec_transfer_params vllm_xargs",
            "options, which count by their size": """
                add_generation_prompt add_special_tokens chat_template chat_template_kwargs continue_final_message echo
                frequency_penalty ignore_eos include_reasoning include_stop_str_in_output length_penalty logit_bias
                logprob_token_ids logprobs max_completion_tokens max_tokens media_io_kwargs min_p min_tokens mm_payload
                mm_processor_kwargs model parallel_tool_calls presence_penalty prompt_logprobs reasoning_effort
                repetition_detection repetition_penalty request_id response_format return_mm_kwargs return_prompt_text
                return_token_ids return_token_offsets return_tokens_as_token_ids return_weight_versions>=0.35
                routed_experts_prompt_start seed session_id skip_special_tokens spaces_between_special_tokens stop
                stream stream_interval stream_options structured_outputs temperature thinking_token_budget tool_choice
                top_k top_logprobs top_p truncate_prompt_tokens truncation_side use_beam_search user watermarking
                _DEFAULT_SAMPLING_PARAMS<0.35 _grammar_from_parser
            """,
        },
    ),
    RecordContract(
        target="vllm.entrypoints.openai.completion.protocol:CompletionRequest",
        why=_JUDGED,
        fields={
            "prompts, which are counted and are not copied for each sequence": "prompt prompt_embeds",
            "say how many sequences there are, or how much each prompt copies": "n",
            "limited in length": "bad_words stop_token_ids allowed_token_ids",
            "read for admission and for the namespace": "priority cache_salt",
            "refused, or searched for our plugins' fields": "kv_transfer_params ec_transfer_params vllm_xargs",
            "options, which count by their size": """
                add_special_tokens echo frequency_penalty ignore_eos include_stop_str_in_output length_penalty
                logit_bias logprob_token_ids logprobs max_tokens min_p min_tokens mm_payload model presence_penalty
                prompt_logprobs repetition_detection repetition_penalty request_id response_format return_mm_kwargs
                return_token_ids return_token_offsets return_tokens_as_token_ids return_weight_versions>=0.35
                routed_experts_prompt_start seed session_id skip_special_tokens spaces_between_special_tokens stop
                stream stream_interval stream_options structured_outputs suffix temperature thinking_token_budget top_k
                top_p truncate_prompt_tokens truncation_side use_beam_search user watermarking
                _DEFAULT_SAMPLING_PARAMS<0.35
            """,
        },
    ),
    RecordContract(
        target="vllm.entrypoints.scale_out.token_in_token_out.protocol:GenerateRequest",
        why=_JUDGED,
        fields={
            "prompts, which are counted and are not copied for each sequence": """
                token_ids token_offsets features content_parts
            """,
            "say how many sequences there are, or how much each prompt copies": "sampling_params",
            "read for admission and for the namespace": "priority cache_salt",
            "refused, or searched for our plugins' fields": "kv_transfer_params ec_transfer_params",
            "options, which count by their size": """
                encode_media_fragment>=0.36 media_io_kwargs>=0.36 mm_processor_kwargs>=0.36 model output_mode
                parse_context>=0.35 reasoning_ended reasoning_parser_kwargs request_id return_prompt_features>=0.36
                return_token_ids stream stream_options _response_mm_hashes>=0.35 _response_mm_placeholders
                _response_prompt_features>=0.36 _sampling_params_provided_keys
            """,
        },
    ),
)
