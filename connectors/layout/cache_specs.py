"""Which of vLLM's cache specs we know, and whether the shape of a layer's cache tensor tells where its bytes lie.

vLLM views every attention cache as (blocks, heads, tokens, content). For a *packed* page that shape is only a size: the
kernels put, say, the data of all tokens first and their scales after it. Cutting such a page by head or by token would
copy wrong bytes, so we take a page for packed unless we know otherwise.
"""

from typing import Any

from ray_epd.connectors.layout.planner import UnmappableError

# These add nothing to a page that their fields do not tell. The names are those of vLLM and then of vllm-ascend.
_DESCRIBED_BY_FIELDS = {
    *("AttentionSpec", "MLAAttentionSpec", "HiddenStateCacheSpec", "NVFP4AttentionSpec"),
    *("FullAttentionSpec", "SlidingWindowSpec", "SlidingWindowMLASpec", "ChunkedLocalAttentionSpec"),
    *("RSWASpec", "SinkFullAttentionSpec", "SelfAddressedMLASpec", "SdsaCoreSpec", "SdsaIndexerSpec"),
    *("MambaSpec", "ComponentSpec", "ConvComponentSpec"),
    *("LegacyMambaSpec", "LegacyMLAAttentionSpec", "AscendMLAAttentionSpec", "AscendSlidingWindowMLASpec"),
    *("AscendSFAIndexerCacheSpec", "AscendIndexerKPoolSpec"),
}
# vllm-ascend's quantised pages.
_ALWAYS_PACKED = {
    *("AscendMiniMaxM3Int8CacheSpec", "PackedSlidingWindowSpec"),
    *("QSAMXFP8Spec", "QSAMXFP4Spec", "QSAInt8C8Spec"),
}
KNOWN_SPECS = frozenset(_DESCRIBED_BY_FIELDS | _ALWAYS_PACKED)

# In these of vLLM's quantisation modes, each head of each token is followed by its own scales.
_INLINE_SCALES = ("INT8_PER_TOKEN_HEAD", "FP8_PER_TOKEN_HEAD", "INT4_PER_TOKEN_HEAD")
_TURBOQUANT = ("TURBOQUANT_K8V4", "TURBOQUANT_4BIT_NC", "TURBOQUANT_K3V4_NC", "TURBOQUANT_3BIT_NC")


def unmovable(kind: str) -> UnmappableError:
    return UnmappableError(f"a {kind} cache cannot be moved yet: set `prefill.replicas: 0`")


def require_known(spec: object) -> None:
    """Raises UnmappableError for any other class, even a subclass of a known one, since it may lay out pages anew."""
    kind = type(spec)
    if kind.__name__ not in KNOWN_SPECS or kind.__module__.partition(".")[0] not in ("vllm", "vllm_ascend"):
        raise unmovable(kind.__name__)


def is_packed(spec: Any, platform: str) -> bool:
    """Whether an attention layer's page is packed. `platform` is vLLM's `device_name`, such as "cuda" or "npu"."""
    mode = spec.kv_quant_mode.name
    if spec.num_head_slots is not None or type(spec).__name__ in _ALWAYS_PACKED:
        return True
    if mode in (*_INLINE_SCALES, *_TURBOQUANT):
        return platform != "cuda"  # on ROCm, for one, TurboQuant may keep a block's scales apart
    if spec.state_content_bytes is not None:  # as in DeepSeek's fp8 formats, of which V4's has its scales at the end
        return True
    if mode == "FP8_PER_TENSOR":
        return platform == "npu"  # Ascend's kernels may keep quantised pages in NZ order
    # Bytes with no mode are some kernel's own format, such as a sparse-attention indexer's keys and then their scales.
    return bool(mode != "NONE" or spec.dtype.itemsize == 1)


def depends_on_the_gpu(spec: Any) -> bool:
    """Whether GPUs of different generations store this layer differently.

    Only some swizzle the scales of NVFP4's values, and older ones have another fp8 type for TurboQuant's keys.
    """
    return spec.kv_quant_mode.name in ("NVFP4", "TURBOQUANT_K8V4")
