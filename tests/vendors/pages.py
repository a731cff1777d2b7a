"""Moves pages between two engines by our plan, and reads the result by indexing the vendor's own tensors."""

import numpy as np
import torch
from vllm.v1.kv_cache_interface import MambaSpec

from ray_epd.connectors.device.memory import Memory
from ray_epd.connectors.layout.layout import NO_PAGE
from ray_epd.connectors.layout.planner import Planner

_ODD = np.uint64(0x9E3779B97F4A7C15)  # its multiples differ in every byte, and are quicker to make than random ones


def hand_off(prefill, decode):
    """Asserts that decode gets two blocks of every head and layer, and no more bytes. Returns the number of pieces."""
    groups = prefill.ranks[0].groups
    source, target = _tables(groups, [4, 1, 5, 2, 3]), _tables(groups, [2, 3, 1, 5, 4])
    for seed, rank in enumerate(prefill.ranks):
        _fill(rank, seed=0 if prefill.config.model_config.use_mla else seed)  # all ranks have the same latent
    memory = Memory(tensor for rank in prefill.ranks for tensor in rank.tensors)
    tokens, pieces, nbytes = groups[0].block_size + 1, 0, 0
    for rank in decode.ranks:
        plan = Planner([other.layout for other in prefill.ranks], rank.layout).plan(source, target, 0, tokens)
        for copies in plan.values():
            Memory(rank.tensors).copy_from(memory, copies)
            pieces, nbytes = pieces + len(copies), nbytes + copies.nbytes
    compared = 0
    for group, from_table, to_table in zip(groups, source, target, strict=True):
        for name in group.layer_names:
            for theirs, ours in zip(_whole(prefill, name, from_table), _whole(decode, name, to_table), strict=True):
                assert torch.equal(theirs, ours) and theirs.any(), name
                compared += ours.nbytes * (decode.size if decode.config.model_config.use_mla else 1)
    assert nbytes == compared
    return pieces


def _is_state(group):
    return isinstance(next(iter(group.kv_cache_specs.values())), MambaSpec)


def _tables(groups, blocks):
    """Groups overlay each other in memory, so no two get the same block."""
    free = iter(blocks)
    return tuple((NO_PAGE if _is_state(group) else next(free), next(free)) for group in groups)


def _fill(rank, seed):
    """Every word of the cache gets a value of its own. Ranks with the same seed get the same."""
    random, filled = np.random.default_rng(seed), set()
    for tensor in rank.tensors:
        if tensor.numel() and (storage := tensor.untyped_storage()).data_ptr() not in filled:
            filled.add(storage.data_ptr())
            data = torch.empty(0, dtype=torch.uint8).set_(storage)[tensor.data_ptr() - storage.data_ptr() :].numpy()
            words = data[: len(data) // 8 * 8].view(np.uint64)
            np.multiply(np.arange(len(words), dtype=np.uint64), _ODD, out=words)
            words += random.integers(1 << 63, dtype=np.uint64)


def _whole(engine, name, table):
    """The bytes of these pages of a layer, as one rank would hold them if it had all the heads."""
    spec = next(g.kv_cache_specs[name] for g in engine.ranks[0].groups if name in g.layer_names)
    pages = [page for page in table if page != NO_PAGE]
    if isinstance(spec, MambaSpec):
        shares = [_state(engine, name, rank.caches[name], pages) for rank in engine.ranks]
    else:
        shares = [_attention(engine, spec, rank.caches[name], pages) for rank in engine.ranks]
    for parts in zip(*shares, strict=True):
        parts = [part.contiguous().view(torch.uint8) for part in parts]  # noqa: PLW2901
        if engine.config.model_config.use_mla:
            assert all(torch.equal(parts[0], part) for part in parts)
            yield parts[0]
        else:
            yield torch.cat(parts)


def _attention(engine, spec, cache, pages):
    """Each part as (heads, tokens, content). No model here has as many heads as a block has tokens."""
    for part in [cache] if torch.is_tensor(cache) else cache:
        if part.numel():
            heads_axis = 1 if part.shape[1] == spec.num_kv_heads else 2
            yield (
                part.unflatten(0, (engine.scheduler_cache.num_blocks, -1))[pages]
                .flatten(0, 1)
                .movedim(heads_axis, 0)
                .flatten(1, 2)
            )


def _state(engine, name, cache, pages):
    """The convolution's inputs for queries, keys and values, and the recurrent state; each with its heads first."""
    layer = engine.config.compilation_config.static_forward_context[name]
    if torch.is_tensor(cache):  # on CUDA, the layer cuts the page's bytes into its states
        layer.bind_kv_cache(cache)
        cache = layer.kv_cache
    convolution, recurrent = (state[pages[0]] for state in cache)
    widths = [width // engine.size for width in (layer.key_dim, layer.key_dim, layer.value_dim)]
    return [*convolution.movedim(convolution.shape.index(sum(widths)), 0).split(widths), recurrent]
