"""Describes this rank's layout from what vLLM knows about its cache."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import parallel_state
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.platforms import current_platform
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers

from ray_epd.connectors.layout import cache_specs
from ray_epd.connectors.layout.layout import Layout, Paging, Plane
from ray_epd.connectors.layout.planes import Attention, Cache, RecurrentState, attention_planes, state_planes
from ray_epd.connectors.layout.planner import UnmappableError
from ray_epd.connectors.upstream import vllm_version


def layer_specs(group: Any) -> dict[str, Any]:
    """The cache spec of each layer in one of vLLM's cache groups."""
    if vllm_version.GROUPS_NAME_THEIR_MANAGER:
        return dict(group.kv_cache_specs)
    shared = group.kv_cache_spec
    if isinstance(shared, specs.UniformTypeKVCacheSpecs):
        return {name: shared.kv_cache_specs[name] for name in group.layer_names}
    return dict.fromkeys(group.layer_names, shared)


def _is_paged_by_token(group: Any, spec: Any) -> bool:
    """Whether the layer has full, sliding-window or chunked local attention, the kinds that we can move."""
    if vllm_version.GROUPS_NAME_THEIR_MANAGER:
        kinds = (managers.FullAttentionManager, managers.SlidingWindowManager, managers.ChunkedLocalAttentionManager)
        return isinstance(spec, specs.AttentionSpec) and issubclass(group.manager_cls, kinds)
    return isinstance(spec, specs.FullAttentionSpec | specs.SlidingWindowSpec | specs.ChunkedLocalAttentionSpec)


def describe(config: VllmConfig, cache_config: specs.KVCacheConfig, caches: Mapping[str, Cache]) -> Layout:
    """Returns the layout of `caches`, the tensors by layer. Raises UnmappableError if they cannot be moved."""
    planes: list[Plane] = []
    for index, group in enumerate(cache_config.kv_cache_groups):
        for name, spec in layer_specs(group).items():
            if name not in caches or not group.enable_kv_transfer:
                continue
            cache_specs.require_known(spec)
            if group.host_resident:  # its block table indexes another pool of blocks
                raise cache_specs.unmovable("host-resident")
            if isinstance(spec, specs.MambaSpec):
                planes += _recurrent_planes(config, name, spec, caches[name], Paging(index, spec.block_size))
            elif _is_paged_by_token(group, spec):
                layer = _attention(config, spec, index, cache_config.num_blocks)
                cache = caches[name]
                if config.device_config.device_type == "npu" and torch.is_tensor(cache):
                    cache = cache.unbind() if cache.ndim == 5 else [cache]  # five axes: K and V are stacked
                for path, _, view in _components(name, spec, cache):
                    planes += attention_planes(path, view, layer)
            else:
                raise cache_specs.unmovable(type(spec).__name__)
    return Layout(parallel_state.get_world_group().rank_in_group, tuple(planes))


def _has_components(spec: Any) -> bool:
    return vllm_version.NAMES_PAGE_COMPONENTS and isinstance(spec, specs.MultiComponentSpec)


def _components(name: str, spec: Any, cache: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yields the name, spec and view of each innermost component of a page, or of the page itself if it has none.

    A component's view has the axes (blocks, heads, tokens, content), and tensor parallelism splits it by head.
    """
    cache_specs.require_known(spec)
    if not _has_components(spec):
        yield name, spec, cache
        return
    views = spec.split(cache)
    for part, part_spec in spec.components.items():
        yield from _components(f"{name}/{part}", part_spec, views[part])


def _attention(config: VllmConfig, spec: Any, group: int, blocks: int) -> Attention:
    """Says which tokens and heads of an attention layer this rank has, and in what order their bytes are."""
    parallel = config.parallel_config
    span = parallel.decode_context_parallel_size if spec.dcp_sharded else 1
    shard = parallel_state.get_dcp_group().rank_in_group if span > 1 else None
    if (copies := getattr(spec, "sfa_dcp_replicated_indexer_size", 1)) > 1:  # Ascend's sparse-attention indexer
        span, shard, blocks = copies, None, blocks * copies
    if getattr(spec, "indexer_cp_size", 1) > 1:
        raise UnmappableError("an indexer that is sharded over tensor-parallel ranks cannot be moved yet")
    paging = Paging(group, spec.block_size, span, shard, parallel.cp_kv_cache_interleave_size)

    order = ""  # empty for the plain order; pages move only between ranks that name the same one
    if config.device_config.device_type == "cpu":
        order = "in the CPU kernel's order"
    elif isinstance(config.additional_config, dict) and config.additional_config.get("enable_kv_nz"):
        order = "in NZ order"
    elif cache_specs.depends_on_the_gpu(spec) and (capability := current_platform.get_device_capability()):
        order = f"as {spec.kv_quant_mode.name} for compute capability {capability.as_version_str()}"
    tp = parallel_state.get_tp_group()
    if (shares := _shares(config, spec, tp.world_size)) is None:
        shares, order = tp.world_size, f"{order} for {tp.world_size} ranks"
    share = tp.rank_in_group * shares // tp.world_size
    head_major = config.cache_config.kv_cache_layout in ("LBHNC", "BLHNC")
    packed = not _has_components(spec) and cache_specs.is_packed(spec, current_platform.device_name)
    return Attention(paging, blocks, spec.num_kv_heads, share, order, head_major, packed)


def _shares(config: VllmConfig, spec: Any, ranks: int) -> int | None:
    """Returns the number of distinct shards into which the ranks split this layer's heads, or None if unknown."""
    if spec.max_tp_shards or spec.num_kv_heads > 1 or ranks == 1:
        return min(ranks, spec.max_tp_shards or ranks)
    # With one KV head on each rank, heads may be replicated across ranks. The model's total head count says whether
    # they are, unless a draft model has a different count, since this layer could belong to either.
    models = [config.model_config, config.speculative_config and config.speculative_config.draft_model_config]
    kinds = {(model.get_total_num_kv_heads(), model.get_head_size()) for model in models if model}
    heads, head_size = kinds.pop()
    return min(ranks, int(heads)) if not kinds and head_size == spec.head_size else None


def _recurrent_planes(config: VllmConfig, name: str, spec: Any, cache: Cache, paging: Paging) -> list[Plane]:
    """Returns the planes of a recurrent layer's states, from its components if vLLM names them.

    A state that the layer does not describe is one component with one head, so it fits only an equal number of ranks.
    """
    tp = parallel_state.get_tp_group()
    if not (_has_components(spec) and torch.is_tensor(cache)):
        share = 0 if spec.tp_replicated else tp.rank_in_group
        return state_planes(name, cache, _states(config, spec), paging, share, vllm_version.state_alignment(spec))
    planes, types = [], f"of {', '.join(map(str, spec.dtypes))}"  # a component's view has only bytes
    for path, part, view in _components(name, spec, cache):
        shares = 1 if spec.tp_replicated else min(tp.world_size, part.max_tp_shards or tp.world_size)
        layer = Attention(paging, len(view), part.num_heads, tp.rank_in_group * shares // tp.world_size, types)
        planes += attention_planes(path, view, layer)
    return planes


def _states(config: VllmConfig, spec: Any) -> list[RecurrentState]:
    """Describes a recurrent layer's states where vLLM does not. The first is its convolution's.

    In GDN and Mamba2 that state has three sections side by side, and tensor parallelism splits each on its own.
    """
    kind = spec.mamba_type.name
    states = [
        RecurrentState(shape, dtype, 0, (shape[0],)) for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True)
    ]
    axis = 0 if is_conv_state_dim_first() else 1
    # Nemotron Shortcut's gated delta product passes for GDN, but its sections have another order and other lengths.
    is_delta_product = hasattr(config.model_config.hf_text_config, "gdp_num_heads")
    if kind in ("MAMBA1", "SHORT_CONV"):
        parts: tuple[int, ...] = (spec.shapes[0][axis],)
    elif kind == "GDN_ATTN" and len(states) == 2 and not is_delta_product:
        values = spec.shapes[1][0] * spec.shapes[1][1]
        keys = (spec.shapes[0][axis] - values) // 2
        parts = (keys, keys, values)
    elif kind == "MAMBA2" and _groups(config) % config.parallel_config.tensor_parallel_size == 0:
        inputs = spec.shapes[1][0] * spec.shapes[1][1]
        gates = (spec.shapes[0][axis] - inputs) // 2
        parts = (inputs, gates, gates)
    else:  # treat a rank's state as one opaque head, which the planner maps only between equal TP sizes
        return [RecurrentState((1, *state.shape), state.dtype, 0, (1,)) for state in states]
    return [RecurrentState(spec.shapes[0], spec.dtypes[0], axis, parts), *states[1:]]


def _groups(config: VllmConfig) -> int:
    """The number of Mamba2's groups. If the ranks cannot split them evenly, vLLM replicates them."""
    hf = config.model_config.hf_text_config
    return int(getattr(hf, "n_groups", None) or getattr(hf, "mamba_n_groups", 1))
