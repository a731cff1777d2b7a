"""Describes this rank's layout from what vLLM knows about its cache."""

from collections.abc import Mapping
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed import parallel_state
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1 import kv_cache_interface as specs

from ray_epd.connectors.layout import Layout, Paging, Plane
from ray_epd.connectors.planes import Attention, Cache, State, attention_planes, state_planes
from ray_epd.connectors.planner import UnmappableError


def is_state(spec: Any) -> bool:
    return all(isinstance(layer, specs.MambaSpec) for layer in specs.iter_layer_specs(spec))


def describe(config: VllmConfig, cache_config: specs.KVCacheConfig, caches: Mapping[str, Cache]) -> Layout:
    planes: list[Plane] = []
    for index, group in enumerate(cache_config.kv_cache_groups):
        for name in group.layer_names:
            if name not in caches or not group.enable_kv_transfer:
                continue
            spec = getattr(group.kv_cache_spec, "kv_cache_specs", {}).get(name, group.kv_cache_spec)
            if isinstance(spec, specs.MambaSpec):
                share = 0 if spec.tp_replicated else parallel_state.get_tp_group().rank_in_group
                planes += state_planes(name, caches[name], _states(config, spec), Paging(index, spec.block_size), share)
            elif isinstance(spec, _PAGED_BY_TOKEN):
                layer = _attention(config, spec, index, cache_config.num_blocks)
                planes += attention_planes(name, caches[name], layer)
            else:
                raise UnmappableError(f"a {type(spec).__name__} cache cannot be moved yet: set `prefill.replicas: 0`")
    return Layout(parallel_state.get_world_group().rank_in_group, tuple(planes))


_PAGED_BY_TOKEN = (specs.FullAttentionSpec, specs.SlidingWindowSpec, specs.ChunkedLocalAttentionSpec)


def _attention(config: VllmConfig, spec: Any, group: int, blocks: int) -> Attention:
    tp = parallel_state.get_tp_group()
    span = config.parallel_config.decode_context_parallel_size if spec.dcp_sharded else 1
    shard = parallel_state.get_dcp_group().rank_in_group if span > 1 else None
    paging = Paging(group, spec.block_size, span, shard, config.parallel_config.cp_kv_cache_interleave_size)
    shares = spec.max_tp_shards or (
        config.model_config.get_total_num_kv_heads() if spec.num_kv_heads == 1 else tp.world_size
    )
    share = tp.rank_in_group * min(shares, tp.world_size) // tp.world_size
    order = "in the CPU kernel's order" if config.device_config.device_type == "cpu" else ""
    return Attention(paging, blocks, spec.num_kv_heads, share, order)


def _states(config: VllmConfig, spec: Any) -> list[State]:
    """The convolution's state is the inputs of three projections side by side, and each is split on its own."""
    kind = spec.mamba_type.name
    states = [State(shape, dtype, 0, (shape[0],)) for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True)]
    axis = 0 if is_conv_state_dim_first() else 1
    if kind in ("MAMBA1", "SHORT_CONV"):
        parts: tuple[int, ...] = (spec.shapes[0][axis],)
    elif kind == "GDN_ATTN" and len(states) == 2:
        values = spec.shapes[1][0] * spec.shapes[1][1]
        keys = (spec.shapes[0][axis] - values) // 2
        parts = (keys, keys, values)
    elif kind == "MAMBA2" and _groups(config) % config.parallel_config.tensor_parallel_size == 0:
        inputs = spec.shapes[1][0] * spec.shapes[1][1]
        gates = (spec.shapes[0][axis] - inputs) // 2
        parts = (inputs, gates, gates)
    else:  # one opaque head for each rank, which the planner only maps to a rank of the same size
        return [State((1, *state.shape), state.dtype, 0, (1,)) for state in states]
    return [State(spec.shapes[0], spec.dtypes[0], axis, parts), *states[1:]]


def _groups(config: VllmConfig) -> int:
    """When Mamba2's groups do not divide among the ranks, vLLM repeats them."""
    hf = config.model_config.hf_text_config
    return int(getattr(hf, "n_groups", None) or getattr(hf, "mamba_n_groups", 1))
