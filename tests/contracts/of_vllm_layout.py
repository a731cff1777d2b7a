"""How vLLM lays out the pages of each kind of cache, and that a hand-off either delivers their bytes or is refused.

Ranks have real specs, and tensors that vLLM has shaped. What has arrived is read through vLLM's own views of a page.
"""

import importlib
import sys
from dataclasses import dataclass, replace
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.platforms.interface import DeviceCapability
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.core import single_type_kv_cache_manager as managers

from ray_epd.connectors.device.memory import Memory
from ray_epd.connectors.layout.page_format import PageFormat
from ray_epd.connectors.layout.planner import Planner, UnmappableError
from ray_epd.connectors.plugins import vllm_layout
from ray_epd.connectors.upstream import vllm_version
from tests.contracts.releases import FROM_0_35, FROM_0_36
from tests.vendors import cache_specs
from tests.vendors.hardware import Mocks

BLOCK, PAGES, HEADS, HEAD_SIZE = 32, 3, 4, 64
FROM_PAGE, TO_PAGE = 2, 1
Attention = kv.AttentionSpec if FROM_0_35 else kv.FullAttentionSpec


@dataclass(frozen=True)
class Setup:
    """All in which prefill and decode may differ."""

    ranks: int = 2
    layout: str = "LBHNC"
    kernel_block: int = BLOCK
    capability: tuple = (9, 0)
    platform: str = "cuda"


SAME, MORE_RANKS, FEWER_RANKS = Setup(), Setup(ranks=4), Setup(ranks=1)
TOKEN_MAJOR, SMALL_BLOCKS, OTHER_GPU = Setup(layout="LBNHC"), Setup(kernel_block=16), Setup(capability=(10, 0))
SETUPS = (SAME, MORE_RANKS, FEWER_RANKS, TOKEN_MAJOR, SMALL_BLOCKS, OTHER_GPU)


def group_of(spec):
    if not FROM_0_35:
        return kv.KVCacheGroupSpec(["layer"], spec)
    manager = managers.MambaManager if isinstance(spec, kv.MambaSpec) else managers.FullAttentionManager
    return kv.KVCacheGroup({"layer": spec}, manager.config(), BLOCK)


class Engine:
    """The ranks of an engine with one layer. `spec_for` gives that layer's spec for a number of ranks."""

    def __init__(self, spec_for, setup=SAME, group_of=group_of, **hf_config):
        self.spec, self.setup, self._hf_config = spec_for(setup.ranks), setup, SimpleNamespace(**hf_config)
        self.caches = [self._allocate() for _ in range(setup.ranks)]
        self.layouts = [self._describe(rank, group_of(self.spec)) for rank in range(setup.ranks)]

    def _allocate(self):
        page, is_state = self.spec.page_size_bytes, isinstance(self.spec, kv.MambaSpec)
        raw = torch.randint(-128, 128, (PAGES * page,), dtype=torch.int8)
        placement = kv.KVCacheTensor(len(raw), ["layer"], layer_stride=len(raw), block_stride=page)
        layout, kernel_block = kv.KVCacheLayout[self.setup.layout], None if is_state else self.setup.kernel_block
        (cache,) = kv.create_kv_cache_views(raw, self.spec, PAGES, layout, placement, kernel_block)
        return cache

    def _describe(self, rank, group):
        setup, config = self.setup, MagicMock(speculative_config=None, additional_config={})
        config.device_config.device_type, config.cache_config.kv_cache_layout = setup.platform, setup.layout
        config.parallel_config = SimpleNamespace(
            tensor_parallel_size=setup.ranks, decode_context_parallel_size=1, cp_kv_cache_interleave_size=1
        )
        config.model_config = SimpleNamespace(
            hf_text_config=self._hf_config, get_total_num_kv_heads=lambda: HEADS, get_head_size=lambda: HEAD_SIZE
        )
        ranks = SimpleNamespace(rank_in_group=rank, world_size=setup.ranks)
        groups = SimpleNamespace(get_tp_group=lambda: ranks, get_world_group=lambda: ranks)
        capability = DeviceCapability(*setup.capability)
        platform = SimpleNamespace(device_name=setup.platform, get_device_capability=lambda: capability)
        cache = self.caches[rank]
        if setup.platform == "npu":  # its tensors have their axes in memory order
            cache = [cache.transpose(1, 2) if setup.layout == "LBNHC" else cache]
        with patch.multiple(vllm_layout, parallel_state=groups, current_platform=platform):
            return vllm_layout.describe(config, kv.KVCacheConfig(PAGES, [], [group]), {"layer": cache})


def arrives(prefill, decode, read):
    """Moves a page, checks its bytes and returns True. Or returns False, if neither hand-off nor pool would move it.

    `read(engine, page)` returns the page's parts, as one rank would hold them if it had all the heads.
    """
    try:
        planners = [Planner(prefill.layouts, layout) for layout in decode.layouts]
    except UnmappableError:
        assert PageFormat(prefill.layouts).namespace != PageFormat(decode.layouts).namespace
        return False
    for planner in planners:
        for copies in planner.plan(((FROM_PAGE,),), ((TO_PAGE,),), 0, BLOCK).values():
            Memory(decode.caches).copy_from(Memory(prefill.caches), copies)
    for sent, received in zip(read(prefill, FROM_PAGE), read(decode, TO_PAGE), strict=True):
        assert torch.equal(sent.contiguous().view(torch.uint8), received.contiguous().view(torch.uint8))
    return True


def accepted(spec_for, read):
    """The setups of decode that get the page of a prefill engine whose setup is SAME."""
    return {setup for setup in SETUPS if arrives(Engine(spec_for), Engine(spec_for, setup), read)}


def attention(cache_dtype, dtype=torch.uint8, **fields):
    shape = {"block_size": BLOCK, "head_size": HEAD_SIZE, "dtype": dtype}
    mode = kv.get_kv_quant_mode(cache_dtype)
    return lambda ranks: Attention(num_kv_heads=HEADS // ranks, kv_quant_mode=mode, **shape, **fields)


def by_head(views, page):
    """Joins the ranks' (blocks, heads, tokens, content) views of one page into (heads, tokens, content)."""
    pages = (view.view(torch.uint8).unflatten(0, (PAGES, -1))[page] for view in views)
    return torch.cat([blocks.transpose(0, 1).flatten(1, 2) for blocks in pages])


def as_shaped(engine, page):
    return [by_head(engine.caches, page)]


def in_memory_order(engine, page):
    size = engine.spec.page_size_bytes
    return [cache.view(torch.uint8).as_strided((PAGES, size), (size, 1))[page] for cache in engine.caches]


@pytest.mark.parametrize(
    "spec_for",
    [
        attention("auto", torch.bfloat16),
        attention("fp8"),
        attention("int8_per_token_head", torch.int8, state_content_bytes=2 * (HEAD_SIZE + 4)),
        attention("turboquant_4bit_nc", state_content_bytes=70),
    ],
    ids=["plain", "fp8", "inline scales", "TurboQuant"],
)
def test_pages_in_which_each_head_of_each_token_stands_alone_fit_every_setup(spec_for):
    assert accepted(spec_for, as_shaped) == set(SETUPS)


def test_turboquants_fp8_keys_stay_on_one_generation_of_gpus():
    assert OTHER_GPU not in accepted(attention("turboquant_k8v4", state_content_bytes=100), as_shaped)


@pytest.fixture(scope="module")
def flashinfer():
    """vLLM's FlashInfer backend, without the library's kernels."""
    with patch.object(sys, "meta_path", [Mocks("flashinfer"), *sys.meta_path]):
        backend = importlib.import_module("vllm.v1.attention.backends.flashinfer")
    for name in [name for name in sys.modules if name.partition(".")[0] == "flashinfer"]:
        del sys.modules[name]
    return backend


def test_nvfp4_is_cut_by_head_only_where_vllm_names_its_four_components(flashinfer):
    def spec_for(ranks):
        return flashinfer.FlashInferBackend.customize_spec(attention("nvfp4")(ranks))

    def as_the_kernels_read(cache, heads):
        data, scales, order = flashinfer._nvfp4_kv_views(cache, heads, *[HEAD_SIZE] * FROM_0_36)
        return [view if order == "HND" else view.transpose(1, 2) for view in (*data, *scales)]

    def read(engine, page):
        ranks = [as_the_kernels_read(cache, engine.spec.num_kv_heads) for cache in engine.caches]
        return [by_head(views, page) for views in zip(*ranks, strict=True)]

    assert accepted(spec_for, read) == ({SAME, MORE_RANKS, FEWER_RANKS, TOKEN_MAJOR} if FROM_0_36 else {SAME})


@pytest.mark.parametrize(
    "spec_for",
    [
        attention("nvfp4", state_content_bytes=72),
        attention("ultraquant_4bit", state_content_bytes=68),
        attention("auto", torch.bfloat16, num_head_slots=2),
    ],
    ids=["NVFP4 with no components", "another mode", "a slot for K and one for V"],
)
def test_any_other_packed_page_moves_whole_between_equal_layouts(spec_for):
    assert accepted(spec_for, in_memory_order) - {OTHER_GPU} == {SAME}
    assert arrives(Engine(spec_for, TOKEN_MAJOR), Engine(spec_for, TOKEN_MAJOR), in_memory_order)


def test_two_slots_for_k_and_v_do_not_pass_for_two_heads():
    slots, heads = attention("auto", torch.bfloat16, num_head_slots=2), attention("auto", torch.bfloat16)
    assert not arrives(Engine(slots), Engine(heads), as_shaped)


def test_ascends_int8_pages_are_not_cut_by_head_since_its_kernels_keep_them_in_nz_order():
    def engine(ranks):
        return Engine(attention("auto", torch.int8), Setup(ranks, "LBNHC", platform="npu"))

    assert [arrives(engine(2), engine(ranks), in_memory_order) for ranks in (2, 1)] == [True, False]


@pytest.mark.parametrize(
    ("cache_dtype", "content_bytes", "packed"),
    [("fp8", None, False), ("fp8_ds_mla", 584, True), ("auto", None, True)],
    ids=["fp8", "scales after a block's tokens", "an indexer"],
)
def test_a_latent_fits_any_number_of_ranks_but_a_packed_one_only_its_own_kernel_block(
    cache_dtype, content_bytes, packed
):
    shape = {"block_size": BLOCK, "num_kv_heads": 1, "max_tp_shards": 1, "head_size": 132, "dtype": torch.uint8}
    spec = kv.MLAAttentionSpec(
        kv_quant_mode=kv.get_kv_quant_mode(cache_dtype), state_content_bytes=content_bytes, **shape
    )

    def read(engine, page):
        return [by_head(engine.caches[-1:], page)]

    fits = {s for s in SETUPS if arrives(Engine(lambda _: spec, FEWER_RANKS), Engine(lambda _: spec, s), read)}
    assert fits == set(SETUPS) - ({SMALL_BLOCKS} if packed else set())


def recurrent(kind, sections, declared=True, shared=(), **fields):
    """A layer with a convolution of these sections, of which all ranks have the `shared` ones whole, and 4 heads."""

    def spec_for(ranks):
        widths = {name: width if name in shared else width // ranks for name, width in sections.items()}
        convolution = (3, sum(widths.values()))[:: -1 if mamba_utils.is_conv_state_dim_first() else 1]
        spec = kv.MambaSpec(
            block_size=BLOCK,
            shapes=(convolution, (HEADS // ranks, 2, 4)),
            dtypes=(torch.float16, torch.float32),
            mamba_type=MambaAttentionBackendEnum[kind],
            **fields,
        )
        if FROM_0_36 and declared:
            return mamba_utils.create_conv_temporal_state_spec(spec, widths, None, dict.fromkeys(shared, 1))
        return spec

    def read(engine, page):
        spec, ranks = engine.spec, []
        widths = [width if name in shared else width // engine.setup.ranks for name, width in sections.items()]
        for cache in engine.caches:
            layer = SimpleNamespace(get_state_shape=lambda: spec.shapes, get_state_dtype=lambda: spec.dtypes)
            layer.state_alignment = fields.get("state_alignment", 1)
            MambaBase.bind_kv_cache(layer, cache)
            convolution, state = (states[page] for states in layer.kv_cache)
            channels = convolution if mamba_utils.is_conv_state_dim_first() else convolution.T
            ranks.append([*channels.split(widths), state])
        parts = zip([*sections, "state"], zip(*ranks, strict=True), strict=True)
        return [shares[-1] if name in shared else torch.cat(shares) for name, shares in parts]

    return spec_for, read


@pytest.mark.parametrize("dim_first", [False, True])
@pytest.mark.parametrize("kind", ["GDN_ATTN", "MAMBA2"])
def test_each_section_of_a_state_arrives_between_unequal_ranks(monkeypatch, kind, dim_first):
    monkeypatch.setattr(mamba_utils, "get_conv_state_layout", lambda: "DS" if dim_first else "SD")
    sections = {"q": 12, "k": 12, "v": 8} if kind == "GDN_ATTN" else {"x": 8, "B": 12, "C": 12}
    spec_for, read = recurrent(kind, sections)
    for setup in (SAME, MORE_RANKS, FEWER_RANKS):
        assert arrives(Engine(spec_for, n_groups=4), Engine(spec_for, setup, n_groups=4), read)


def test_states_lie_back_to_back_unless_0_35_pads_them():
    padding = {"state_alignment": 16} if FROM_0_35 and not FROM_0_36 else {}
    spec_for, read = recurrent("GDN_ATTN", {"q": 8, "k": 8, "v": 8}, **padding)  # 72 bytes on each of two ranks
    assert vllm_version.state_alignment(spec_for(2)) == (16 if padding else 1)
    assert spec_for(2).page_size_bytes == (80 if padding else 72) + 64
    assert arrives(Engine(spec_for), Engine(spec_for, FEWER_RANKS), read)


def test_mamba2s_one_group_on_every_rank_fits_unequal_ranks_where_vllm_says_that_it_is_repeated():
    spec_for, read = recurrent("MAMBA2", {"x": 8, "B": 12, "C": 12}, shared=("B", "C"))
    assert arrives(Engine(spec_for, FEWER_RANKS), Engine(spec_for), read) == FROM_0_36


def test_a_gated_delta_product_is_not_cut_as_the_gdn_that_it_claims_to_be():
    spec_for, read = recurrent("GDN_ATTN", {"v": 16, "k": 8, "q": 4}, declared=False)
    prefill, *decodes = (Engine(spec_for, setup, gdp_num_heads=HEADS) for setup in (SAME, SAME, FEWER_RANKS))
    assert [arrives(prefill, decode, read) for decode in decodes] == [True, False]


def test_we_read_the_layers_of_a_cache_group():
    group = group_of(spec := attention("fp8")(1))
    assert hasattr(group, "manager_cls") == vllm_version.GROUPS_NAME_THEIR_MANAGER == FROM_0_35
    assert hasattr(kv, "MultiComponentSpec") == vllm_version.NAMES_PAGE_COMPONENTS == FROM_0_36
    assert vllm_layout.layer_specs(group) == {"layer": spec} and vllm_layout._is_paged_by_token(group, spec)
    if not FROM_0_35:
        assert vllm_layout.layer_specs(group_of(kv.UniformTypeKVCacheSpecs(BLOCK, {"layer": spec}))) == {"layer": spec}


def test_an_unknown_subclass_of_a_spec_is_refused_by_name():
    class NewSpec(Attention):
        pass

    with pytest.raises(UnmappableError, match=r"a NewSpec cache cannot be moved.*prefill\.replicas: 0"):
        Engine(lambda _: NewSpec(block_size=BLOCK, num_kv_heads=1, head_size=HEAD_SIZE, dtype=torch.half))


def test_a_group_in_host_memory_is_refused():
    with pytest.raises(UnmappableError, match="host-resident"):
        Engine(attention("fp8"), group_of=lambda spec: replace(group_of(spec), host_resident=True))


def test_we_have_decided_on_each_class_of_spec_that_vllm_has():
    assert not cache_specs.undecided("vllm")
