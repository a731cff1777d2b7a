"""vLLM's engine as a worker drives it, and the classes of ours that run in its ranks."""

from ray_epd.connectors.upstream.entries import ClassContract, FunctionContract, PrivateName

_CLIENT = "vllm.v1.engine.core_client"
_PROCESSES = "vllm.v1.engine.utils:CoreEngineProcManager"
_STARTS_WAVES = "A worker sets it so that its engine, and not the client, wakes a gang. In 0.32 the client can hang it."

CLIENT = (
    FunctionContract(
        target=f"{_CLIENT}:EngineCoreClient.make_async_mp_client",
        why="A worker starts its engine with it. The third argument turns the statistics on.",
        parameters="""
            vllm_config executor_class log_stats<0.35 collect_stats>=0.35 client_addresses client_count client_index
            renderer
        """,
    ),
    FunctionContract(
        target="vllm.v1.metrics.loggers:PrometheusStatLogger.record",
        why="A worker gives it the scheduler's statistics, as vLLM's API layer would.",
        parameters="scheduler_stats iteration_stats mm_cache_stats engine_idx",
    ),
    PrivateName(
        target="vllm.engine.arg_utils:AsyncEngineArgs._api_process_count",
        why="Only vLLM's launcher sets it. When it is 1, vLLM omits media that it has already sent to an engine.",
    ),
    PrivateName(
        target=f"{_CLIENT}:BackgroundResources.engine_dead",
        why="The client's `resources` say whether the engine has died. Its methods only raise.",
    ),
    PrivateName(
        target=f"{_CLIENT}:BackgroundResources.engine_manager",
        why="vLLM's client does not say why an engine has died, so we read its exit code and two lines of its log.",
    ),
    PrivateName(target=f"{_PROCESSES}.processes", why="Nothing else has the exit code of an engine."),
    PrivateName(
        target=f"{_CLIENT}:BackgroundResources.coordinator",
        why="vLLM does not watch the process that wakes a gang's idle engines, so the worker of rank 0 does.",
    ),
    PrivateName(target=f"{_CLIENT}:DPAsyncMPClient.current_wave", why=_STARTS_WAVES),
    PrivateName(target=f"{_CLIENT}:DPAsyncMPClient.engines_running", why=_STARTS_WAVES),
    PrivateName(
        target="multiprocessing.resource_tracker:_resource_tracker",
        why="We give Python's tracker a pipe to a process that Ray cannot kill, and nothing public returns it.",
    ),
)

RANKS = (
    ClassContract(
        target="vllm.v1.worker.gpu_worker:Worker",
        ours="ray_epd.connectors.plugins.rank_plugin:_RankMethods",
        why="We only add methods to the platform's worker class, which we name in `worker_cls` of the finished config.",
        overridden={},
    ),
    ClassContract(
        target="vllm.lora.lora_model:LoRAModel",
        ours="ray_epd.connectors.plugins.rank_plugin:_EncoderAdapterReader",
        why="An encoder's LoRA manager reads adapters through ours, which accepts the names of all layers.",
        overridden={
            "from_local_checkpoint": """
                lora_dir expected_lora_modules peft_helper * lora_model_id device dtype model_vocab_size weights_mapper
                skip_prefixes moe_ep_spec unsupported_lora_modules>=0.35
            """
        },
    ),
    ClassContract(
        target="vllm.v1.worker.gpu.sample.logits_processor:LogitsProcessor",
        ours="ray_epd.connectors.plugins.replay_plugin:Replay",
        why="Ours makes a retried request repeat the tokens that its client has.",
        overridden={
            "__init__": "vllm_config req_states",
            "add_request": "req_idx sampling_params",
            "apply": "logits ctx",
        },
        left_alone="apply_staged_writes validate_params",
    ),
    ClassContract(
        target="vllm.v1.sample.logits_processor:AdapterLogitsProcessor",
        ours="ray_epd.connectors.plugins.replay_v1_plugin:ReplayV1",
        versions="<0.35",
        why="Ours makes a retried request repeat the tokens that its client has, on the V1 model runner.",
        overridden={"is_argmax_invariant": "", "new_req_logits_processor": "params"},
        left_alone="apply update_state validate_params",
    ),
)

ON_A_CPU = (
    PrivateName(
        target="vllm.v1.worker.cpu_model_runner:CPUModelRunner._set_active_loras",
        versions="<0.35",
        why="Our correction of prompt logprobs sets one request's adapter. The public method takes a whole step.",
    ),
    PrivateName(
        target="vllm.v1.worker.cpu_model_runner:CPUModelRunner.discard_request_mask",
        versions="<0.35",
        why="Our correction of seeded prompts must know which rows are unfinished, and nothing else says so.",
    ),
)
