"""What vLLM says of its KV cache, from which `connectors/plugins/vllm_layout.py` works out where each byte lies.

A new field of a cache spec may change the layout of a page, so each spec that we move has a contract. Any other class
of spec is refused by `connectors/layout/cache_specs.py`.
"""

from ray_epd.connectors.upstream.entries import FunctionContract, PrivateName, RecordContract

_INTERFACE = "vllm.v1.kv_cache_interface"
_NO_BYTES = "do not change where a page's bytes lie"

_ATTENTION = {
    "say which tokens and heads a rank has": "block_size dcp_sharded max_tp_shards num_kv_heads head_size",
    "say whether a page is packed": "dtype kv_quant_mode num_head_slots state_content_bytes",
    "show in the tensor's shape and strides": "head_size_v tokens_per_state page_size_padded block_stride_alignment",
    "only order the slots of a packed page, which moves whole": "kv_head_major_slots>=0.35",
    "steer sparse attention": "cache_role>=0.35 is_index_group_leader>=0.35 topk_buffer_width>=0.35",
}
_FULL = {"mask the attention, but every page is kept": "sliding_window<0.35 attention_chunk_size<0.35 non_causal<0.35"}
_WINDOW = {"decide which pages are kept, which the block table shows": "sliding_window extra_retained_tokens"}
_LATENT = {"decide the size and padding of a page, which the tensor shows": "alignment cache_dtype_str model_version"}
_MLA = _FULL | _LATENT | {_NO_BYTES: "cache_role<0.35 is_index_group_leader<0.35 non_causal_multi_token_decode<0.35"}
_COMPONENTS = {"followed, through `components` and `split`": "component_specs>=0.36"}
_STATE = {
    "gives the tokens of a table entry": "block_size",
    "show in the tensor's shape and strides": "block_stride_alignment page_size_padded tokens_per_state",
    "false, since context parallelism does not split a state": "dcp_sharded",
}


def _attention_spec(target: str, own_fields: dict[str, str], versions: str = "") -> RecordContract:
    why = "We move the pages that it describes between ranks, and to and from the pool."
    return RecordContract(target=target, why=why, fields=_ATTENTION | own_fields, versions=versions)


ATTENTION_SPECS = (
    _attention_spec(f"{_INTERFACE}:AttentionSpec", {}),
    _attention_spec(f"{_INTERFACE}:MLAAttentionSpec", _MLA),
    _attention_spec(f"{_INTERFACE}:HiddenStateCacheSpec", _MLA),
    _attention_spec(f"{_INTERFACE}:FullAttentionSpec", _FULL, "<0.35"),
    _attention_spec(f"{_INTERFACE}:RSWASpec", _FULL | {_NO_BYTES: "rswa_window"}, "<0.35"),
    _attention_spec(f"{_INTERFACE}:SinkFullAttentionSpec", _FULL | {_NO_BYTES: "sink_len"}, "<0.35"),
    _attention_spec(f"{_INTERFACE}:ChunkedLocalAttentionSpec", {_NO_BYTES: "attention_chunk_size"}, "<0.35"),
    _attention_spec(f"{_INTERFACE}:SlidingWindowSpec", _WINDOW, "<0.35"),
    _attention_spec(f"{_INTERFACE}:SlidingWindowMLASpec", _WINDOW | _LATENT | {_NO_BYTES: "bounded_replay"}, "<0.35"),
    _attention_spec("vllm.models.kimi_k3.common.dsa_cache:SelfAddressedMLASpec", _MLA, ">=0.35"),
    _attention_spec("vllm.models.nemotron_shortcut.nvidia.sdsa.sdsa_cache:SdsaCoreSpec", {}, ">=0.36"),
    _attention_spec("vllm.models.nemotron_shortcut.nvidia.sdsa.sdsa_cache:SdsaIndexerSpec", _MLA, ">=0.36"),
    _attention_spec("vllm.v1.attention.backends.flashinfer:NVFP4AttentionSpec", _COMPONENTS, ">=0.36"),
)

STATE_SPECS = (
    RecordContract(
        target=f"{_INTERFACE}:MambaSpec",
        why="We cut a recurrent layer's page into its states, and those by head.",
        fields=_STATE
        | _COMPONENTS
        | {
            "say where each state lies": "shapes dtypes state_alignment>=0.35<0.36",
            "say how the ranks split it": "mamba_type tp_replicated",
            "always 1": "num_heads<0.36",
            "decide which pages are kept, which the block table shows": """
                mamba_cache_mode<0.35 num_speculative_blocks<0.35 num_prefill_checkpoint_blocks<0.35
                prefill_checkpoint_alignment<0.35
            """,
        },
    ),
    RecordContract(
        target=f"{_INTERFACE}:ComponentSpec",
        why="Each becomes a plane.",
        versions=">=0.36",
        fields=_STATE
        | {
            "say which heads a rank has": "num_heads max_tp_shards",
            "show in the component's view": "num_kernel_states state_content_bytes",
        },
    ),
    RecordContract(
        target="vllm.model_executor.layers.mamba.mamba_utils:ConvComponentSpec",
        why="Each of its parts becomes a plane.",
        versions=">=0.36",
        fields=_STATE
        | _COMPONENTS
        | {"show in its components and their views": "parts state_len element_bytes dim_first part_max_tp_shards"},
    ),
    FunctionContract(
        target=f"{_INTERFACE}:MultiComponentSpec.split",
        why="It gives the view of each component of a page, so we need not know where they lie.",
        versions=">=0.36",
        parameters="cache",
    ),
)

GROUPS = (
    RecordContract(
        target=f"{_INTERFACE}:KVCacheGroup",
        why="We move the layers of some groups, each by its group's block table.",
        versions=">=0.35",
        fields={
            "give the layers and their kind of attention": "kv_cache_specs manager_config",
            "decide whether the group is moved, left out or refused": "enable_kv_transfer host_resident",
            "repeat what its specs say": "block_size dcp_sharded unprojected_specs<0.36",
            _NO_BYTES: "role",
        },
    ),
    RecordContract(
        target=f"{_INTERFACE}:KVCacheGroupSpec",
        why="We move the layers of some groups, each by its group's block table.",
        versions="<0.35",
        fields={
            "give the layers and their kind of attention": "layer_names kv_cache_spec",
            "decide whether the group is moved, left out or refused": "enable_kv_transfer host_resident",
            _NO_BYTES: "role is_eagle_group",
        },
    ),
    PrivateName(
        target="vllm.config:CacheConfig.kv_cache_layout",
        why="One of Ascend's tensors does not show its order of axes if it has as many heads as a block has tokens.",
    ),
)

PREFLIGHT = (
    FunctionContract(
        target="vllm.parser.parser_manager:ParserManager.get_parser",
        why="`actors/engine/preflight.py` tries the config's parsers with the arguments that the API layer will pass.",
        parameters="""
            tool_parser_name reasoning_parser_name enable_auto_tools model_name is_harmony tool_strict_level tokenizer
        """,
    ),
    FunctionContract(
        target="vllm.lora.peft_helper:PEFTHelper.from_local_dir",
        why="`actors/engine/preflight.py` reads an adapter's config as a rank will.",
        parameters="lora_path max_position_embeddings",
    ),
    FunctionContract(
        target="vllm.lora.peft_helper:PEFTHelper.validate_legal",
        why="`actors/engine/preflight.py` checks an adapter's config as a rank will.",
        parameters="lora_config",
    ),
    PrivateName(
        target="vllm.config:ModelConfig.original_max_model_len",
        why="Nothing else says that vLLM will fit `max_model_len` to the cache, so that no cache is too small.",
    ),
)
