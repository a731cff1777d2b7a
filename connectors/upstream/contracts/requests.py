"""The records in which a request travels from a proxy to the engines, and its outputs travel back."""

from ray_epd.connectors.upstream.entries import FunctionContract, RecordContract

REQUEST = (
    RecordContract(
        target="vllm.v1.engine:EngineCoreRequest",
        why="`app/proxy/vllm_api/request.py` derives each stage's request from it.",
        fields={
            "set for each stage": "prompt_token_ids mm_features sampling_params lora_request",
            "narrowed to the request's namespace": "cache_salt",
            "set by the worker": "request_id data_parallel_rank priority",
            "keep the request from being split": "prompt_embeds prompt_is_token_ids",
            "not sent, since our jobs free their own pages": "abort_immediately",
            "never set by vLLM's Python API layer, and would be wrong for a stage's prompt": "block_hashes>=0.35",
            "only for tasks and routes that we do not serve": "pooling_params resumable",
            "sent as they are": """
                arrival_time client_index current_wave external_req_id kv_hints reasoning_ended reasoning_parser_kwargs
                session_id trace_headers
            """,
        },
    ),
    RecordContract(
        target="vllm.sampling_params:SamplingParams",
        why="Only decode gets it. `app/proxy/vllm_api/resume.py` rewrites it for a stream that another worker resumes.",
        fields={
            "treat generated tokens unlike the prompt's, so the stream is replayed": """
                bad_words extra_args frequency_penalty presence_penalty repetition_detection seed structured_outputs
                thinking_token_budget trace_decode_token_ids watermarking _bad_words_token_ids
            """,
            "lowered by the tokens that were sent": "max_tokens min_tokens",
            "ask about the prompt, so the request is not split, and is not asked again": """
                prompt_logprobs prompt_logprob_token_ids prompt_logprob_start routed_experts_prompt_start
                skip_reading_prefix_cache
            """,
            "mean the same after any token": """
                allowed_token_ids ignore_eos logit_bias logprob_token_ids logprobs min_p repetition_penalty
                stop_token_ids temperature top_k top_p _all_stop_token_ids _eos_token_id _stop_token_ids_set>=0.35
                _watermarking_skipped
            """,
            "read by the API layer, which keeps its state when a worker dies": """
                detokenize flat_logprobs include_stop_str_in_output n output_kind output_text_buffer_length skip_clone
                skip_special_tokens spaces_between_special_tokens stop stream_interval _detokenize_logprobs>=0.35
            """,
        },
    ),
    RecordContract(
        target="vllm.multimodal.inputs:MultiModalFeatureSpec",
        why="The proxy renames a media item, cuts it into tiles, and sends its data only to where it is encoded.",
        fields={
            "replaced by our key": "identifier",
            "set for each stage and tile": "data mm_position",
            "sent as they are": "modality mm_hash is_metadata_only>=0.35 skip_mm_cache>=0.35",
            "set only by vLLM's own connector for embeddings, which we do not use": """
                encoder_input_is_fallback>=0.36 shm_encoder_input_source>=0.36
            """,
        },
    ),
    RecordContract(
        target="vllm.multimodal.inputs:PlaceholderRange",
        why="An encoder's request has one item or tile alone, at the start of its prompt.",
        fields={"set for each stage and tile": "offset length is_embed"},
    ),
    RecordContract(
        target="vllm.lora.request:LoRARequest",
        why="The fleet keeps an adapter as a record of our own, from which `actors/engine/client.py` rebuilds it.",
        fields={
            "kept": "lora_name lora_int_id lora_path base_model_name is_3d_lora_weight",
            "left unset, since a replaced adapter gets a new id": "load_inplace",
        },
    ),
    FunctionContract(
        target="vllm.v1.request:Request.__init__",
        why="The proxy builds a request as an engine would, to get the same block hashes. It must pass all they cover.",
        parameters="""
            request_id prompt_token_ids sampling_params pooling_params client_index arrival_time prompt_embeds
            prompt_is_token_ids mm_features lora_request cache_salt priority trace_headers block_hasher resumable
            session_id reasoning_ended reasoning_parser_kwargs abort_immediately kv_hints block_hashes>=0.35
        """,
    ),
    FunctionContract(
        target="vllm.v1.core.kv_cache_utils:get_request_block_hasher",
        why="The proxy must pass what the engine passes, or its block hashes would match no cache.",
        parameters="hash_block_size caching_hash_fn num_hash_lookahead_tokens>=0.35",
    ),
)

OUTPUTS = (
    RecordContract(
        target="vllm.v1.engine:EngineCoreOutputs",
        why="`actors/engine/step_outputs.py` cuts it into a part for each request, and joins the parts in the proxy.",
        fields={
            "cut by request, and joined": "outputs packed_logprobs>=0.36",
            "sent with every output": "timestamp weight_version",
            "kept by the worker, since they describe its engine": """
                engine_index scheduler_stats finished_requests wave_complete start_wave
            """,
            "taken by vLLM's client before we see the step": "utility_output",
        },
    ),
    RecordContract(
        target="vllm.v1.engine:EngineCoreOutput",
        why="Decode's is sent whole. When a stream is replayed, the tokens that the client has are cut from it.",
        fields={
            "set back to the API layer's": "request_id",
            "have an entry for each new token, so they are cut": """
                new_token_ids new_logprobs<0.36 new_sampling_mask routed_experts
            """,
            "corrected, since KV from prefill is no cache hit": "prefill_stats",
            "come with the first output, which is dropped when it is repeated": """
                new_prompt_logprobs_tensors prompt_token_id_logprobs watermarking>=0.35
            """,
            "never set, since we refuse the option for it": "aux_objects>=0.36",
            "read, and sent as they are": "finish_reason events kv_transfer_params error>=0.35",
            "sent as they are": """
                stop_reason ec_transfer_params trace_headers num_nans_in_logits spec_decode_metrics pooling_output
                mm_cache_miss_hashes
            """,
        },
    ),
    RecordContract(
        target="vllm.v1.outputs:LogprobsLists",
        why="The proxy joins the logprobs of a step's outputs.",
        fields={
            "concatenated": "logprob_token_ids logprobs sampled_token_ranks",
            "counted anew": "cu_num_generated_tokens",
        },
    ),
    RecordContract(
        target="vllm.v1.metrics.stats:PrefillStats",
        why="The proxy corrects it, so that `usage` counts only true reuse as cached.",
        fields={
            "kept": "num_prompt_tokens",
            "worked out anew by vLLM's `set` and `finalize`": """
                num_cached_tokens num_local_cached_tokens num_external_cached_tokens num_computed_tokens
                num_cache_creation_tokens
            """,
        },
    ),
)
