"""Our configs and plugins against one vendor's code. test_vendors.py runs these in a process made for that vendor."""

import json
import os
import pickle
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import yaml

from tests.vendors import cache_specs, hardware, models

DEVICE = os.environ["VENDOR_DEVICE"]
hardware.pretend(DEVICE)

# ruff: noqa: E402
from vllm import SamplingParams
from vllm.config import set_current_vllm_config
from vllm.config.utils import hash_config
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request

from ray_epd.actors.engine.client import VllmEngine
from ray_epd.actors.engine.handoff import OwnHandoff
from ray_epd.actors.engine.step_outputs import part_of
from ray_epd.app.proxy.vllm_api.request import Model
from ray_epd.configs.errors import DeploymentError
from ray_epd.connectors import messages as m
from ray_epd.connectors.device.memory import Memory
from ray_epd.connectors.layout.planner import Planner, UnmappableError
from ray_epd.connectors.messages.plugin_params import KVParams, PrefixParams
from ray_epd.connectors.plugins import kv_plugin
from ray_epd.connectors.rpc.wire import CallError
from tests.vendors.engines import Engine, build
from tests.vendors.pages import hand_off

READY = {
    path.stem: args
    for path in sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))
    if (args := yaml.safe_load(path.read_text())["applications"][0]["args"])["device"] == DEVICE
}
GANGS = {name: READY.pop(name) for name in [*READY] if "data_parallel_size" in READY[name]["engine"]}
BLOCKS = 6  # in each cache; a hybrid model needs more
ascend = pytest.mark.skipif(DEVICE != "npu", reason="only Ascend's code does this")
cuda = pytest.mark.skipif(DEVICE != "cuda", reason="only CUDA's code does this")


@pytest.fixture
def folder(tmp_path):
    return lambda name: str(models.folder(name, tmp_path))


@pytest.fixture
def start(folder, monkeypatch):
    def start(model, role, ranks=1, layout=None, **engine):
        monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", layout) if layout else None
        engine = {"max_model_len": 64, "tensor_parallel_size": ranks} | engine
        return Engine(build({"model": folder(model), "engine": engine}, role).vllm, 16 if model == "hybrid" else BLOCKS)

    return start


@pytest.mark.parametrize("name", READY)
def test_a_ready_config_passes_the_platform_and_its_pages_fit(folder, name):
    args = READY[name] | {"model": folder(READY[name]["model"])}
    encoder, *split = (build(args, role) for role in ("encoder", "prefill", "decode"))
    assert encoder.vllm.is_mm_encoder_only and all(role.shares_prefixes for role in split)
    for role in split:
        role.vllm.model_config.max_model_len = 64  # so that a few blocks are enough
    prefill, decode = (Engine(role.vllm, BLOCKS) for role in split)
    for rank in decode.ranks:
        planner = Planner([other.layout for other in prefill.ranks], rank.layout)
        pieces = planner.plan(((3,),), ((1,),), 0, 1).values()
        assert min(copies.size.min() for copies in pieces) >= 32 << 10
    if DEVICE == "npu":
        assert decode.config.cache_config.kv_cache_layout == "LBNHC"  # A2 and A3 cannot attend to head-major pages
    tower = decode.model.visual
    assert Model(decode.config, False).embedding_bytes == tower.out_hidden_size * 2


@pytest.mark.parametrize("name", GANGS)
def test_each_rank_of_a_ready_gang_passes_the_platform(folder, name):
    args = GANGS[name] | {"model": folder(GANGS[name]["model"])}
    size = args["engine"]["data_parallel_size"]
    for role in ("prefill", "decode"):
        first, last = (build(args, role, rank) for rank in (0, size - 1))
        parallel = last.vllm.parallel_config
        assert parallel.data_parallel_external_lb and parallel.enable_expert_parallel and last.shares_prefixes
        assert (parallel.data_parallel_rank, parallel.data_parallel_size_local) == (size - 1, 1)
        assert (parallel.data_parallel_master_ip, parallel.data_parallel_rpc_port) == ("127.0.0.2", 4000)
        assert hash_config(parallel) == hash_config(first.vllm.parallel_config)  # or vLLM's handshake refuses it
    with pytest.raises(DeploymentError, match=r"engine\.enable_lora: not with `data_parallel_size` on an MoE model"):
        build(args | {"engine": args["engine"] | {"enable_lora": True}}, "decode")
    with pytest.raises(DeploymentError, match="deep_gemm_mega_moe does not work with `data_parallel_size`"):
        build(args | {"engine": args["engine"] | {"moe_backend": "deep_gemm_mega_moe"}}, "decode")


@pytest.mark.parametrize(
    ("model", "layout", "ranks"),
    [
        ("dense", "LBHNC", (4, 2)),
        ("dense", "LBNHC", (2, 4)),
        ("mla", None, (2, 1)),
        ("sparse", None, (1, 2)),
        ("hybrid", None, (2, 4)),
        pytest.param("hybrid", "LBHNC", (4, 2), marks=ascend),
    ],
)
def test_the_right_tokens_and_heads_arrive_between_unequal_ranks(start, model, layout, ranks):
    prefill, decode = (start(model, role, n, layout) for role, n in zip(("prefill", "decode"), ranks, strict=True))
    hand_off(prefill, decode)
    for_mooncake = partial(Planner, [rank.layout for rank in prefill.ranks], decode.ranks[0].layout, gathering=False)
    if decode.config.cache_config.kv_cache_layout == "LBNHC" and not decode.config.model_config.use_mla:
        with pytest.raises(UnmappableError, match=r"token by token.*tensor_parallel_size.*transfer.backend: p2p"):
            for_mooncake()
    else:
        for_mooncake()
    Planner([rank.layout for rank in decode.ranks], decode.ranks[0].layout, gathering=False)  # equal ranks always fit
    for rank in (*prefill.ranks, *decode.ranks):
        regions = Memory(rank.caches.values()).regions  # Mooncake on Ascend registers no others
        assert len(regions) <= 256 and {address % (2 << 20) for address in regions} == {0}


@ascend
def test_the_proxy_is_sent_nothing_that_needs_the_driver():
    """test_vendors.py then starts a proxy on it."""
    pickled = build({"model": os.environ["TINY_QWEN_VL"], "engine": {"dtype": "float16"}}, "decode").pickled()
    Path.home().joinpath("npu.pickle").write_bytes(pickled)
    assert pickle.loads(pickled)[1].device_config.device == torch.device("cpu")


@ascend
def test_we_have_decided_on_each_of_its_cache_specs_and_find_the_fields_that_only_it_has():
    from vllm_ascend.core.kv_cache_interface import AscendSFAIndexerCacheSpec

    assert not cache_specs.undecided("vllm", "vllm_ascend")
    assert {"sfa_dcp_replicated_indexer_size", "indexer_cp_size"} <= set(AscendSFAIndexerCacheSpec.__dataclass_fields__)


def test_false_turns_off_what_is_on_by_default(folder):
    off = {"enable_prefix_caching": False, "enable_chunked_prefill": False, "max_model_len": 64}
    config = build({"model": folder("dense"), "engine": off}, "decode").vllm
    assert not config.cache_config.enable_prefix_caching and not config.scheduler_config.enable_chunked_prefill


@cuda
def test_so_they_do_with_all_layers_in_one_storage(start):
    prefill, decode = start("dense", "prefill", 4, enable_extensible_kv_cache=False), start("dense", "decode", 4)
    assert [len(Memory(engine.ranks[0].tensors).regions) for engine in (prefill, decode)] == [1, 64]
    assert hand_off(prefill, decode) == 4 * 64 * 2  # a piece for each rank, layer and block


def request(job, tokens, params, block=64):
    init_none_hash(sha256)
    sampling = SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": params})
    return Request(job, [1] * tokens, sampling, None, block_hasher=get_request_block_hasher(block, sha256))


@ascend
def test_a_hybrid_model_hands_a_failed_load_back_to_the_proxy_and_keeps_its_pages_apart(start):
    engine = start("hybrid", "decode", 4)
    scheduler, kv = (
        engine.scheduler(),
        m.PendingKV(worker=m.Address("127.0.0.1", 1, ""), job="theirs", tokens=39),
    )
    pool = scheduler.kv_cache_manager.block_pool
    free = pool.get_num_free_blocks()
    scheduler.add_request(request("job", 40, KVParams(source=kv).dump() | PrefixParams().dump()))
    lost = KVConnectorOutput(finished_recving={"job"}, failed_recving={"job"})
    outputs = scheduler.update_from_output(scheduler.schedule(), ModelRunnerOutput([], kv_connector_output=lost))
    failed = part_of(outputs[0], 0)

    ours = VllmEngine.__new__(VllmEngine)
    ours._config, ours._handoff = engine.config, OwnHandoff
    for job in (
        m.Job(id="job", stage="decode", request=[], kv=kv),
        m.Job(id="job", stage="decode", request=[], pages=("0/ab",)),
    ):
        assert isinstance(ours._translate(SimpleNamespace(job=job), failed), CallError)
    assert isinstance(
        ours._translate(SimpleNamespace(job=m.Job(id="job", stage="decode", request=[])), failed), m.Output
    )

    assert pool.get_num_free_blocks() < free  # the failed copy may still write
    scheduler.add_request(request("release", 1, KVParams(release="job").dump()))
    assert pool.get_num_free_blocks() == free


@ascend
@pytest.mark.parametrize("share_prefixes", [True, False])
def test_each_role_gets_the_kernels_and_the_quantisation_of_its_side(folder, share_prefixes):
    from vllm_ascend.ascend_config import get_ascend_config
    from vllm_ascend.attention.utils import enabling_mlapo
    from vllm_ascend.quantization.methods.w8a8.w8a8_pdmix import AscendW8A8PDMixLinearMethod

    Path(model := folder("mla"), "quant_model_description.json").write_text(
        json.dumps({"model_quant_type": "W8A8_MIX"})
    )
    for role in ("prefill", "decode"):
        config = build({"model": model, "transfer": {"share_prefixes": share_prefixes}}, role).vllm
        with set_current_vllm_config(config):
            assert enabling_mlapo(config) == AscendW8A8PDMixLinearMethod()._is_kv_consumer == (role == "decode")
        assert get_ascend_config().mlapo_keep_prefill_weights  # or decode could not compute a prompt


@ascend
def test_a_checkpoint_with_int8_pages_gets_the_same_pages_on_both_sides(folder):
    from vllm_ascend.quantization.methods.kv_cache.kv_c8 import AscendC8KVCacheAttentionMethod

    description = {"kv_cache_type": "C8"}
    Path(model := folder("dense"), "quant_model_description.json").write_text(json.dumps(description))
    layers = {role: torch.nn.Module() for role in ("prefill", "decode")}
    for role, layer in layers.items():
        layer.kv_cache_torch_dtype = torch.bfloat16
        with set_current_vllm_config(build({"model": model}, role).vllm):
            AscendC8KVCacheAttentionMethod(description, "").create_weights(layer)
    assert layers["prefill"].kv_cache_torch_dtype == layers["decode"].kv_cache_torch_dtype


@ascend
def test_options_that_need_both_roles_still_pass_and_one_that_cuts_answers_short_does_not(folder):
    def with_options(role, **options):
        return build({"model": folder("mla"), "engine": {"additional_config": options}}, role)

    assert with_options("prefill", enable_kv_nz=True).vllm.kv_transfer_config.kv_role == "kv_both"
    with pytest.raises(DeploymentError, match="recompute_scheduler_enable"):
        with_options("decode", scheduler_config={"recompute_scheduler_enable": True})


@cuda
def test_prefill_waits_for_the_draft_model_in_a_prompts_last_step_only(start):
    draft = {"method": "mtp", "num_speculative_tokens": 1}
    engine = start("mla", "prefill", speculative_config=draft, max_num_batched_tokens=32, max_num_seqs=4)
    scheduler, rank = engine.scheduler(), engine.ranks[0].connector
    scheduler.add_request(request("job", 50, KVParams(hold=True).dump()))
    waits = []
    while (step := scheduler.schedule()).total_num_scheduled_tokens:
        with patch.object(kv_plugin, "mark") as mark:
            rank.bind_connector_metadata(step.kv_connector_metadata)
            rank.wait_for_save()  # the model runner calls it once the draft's kernels are queued
        waits.append(mark.return_value.synchronize.call_count)
    assert waits == [0, 1]


@cuda
def test_a_stream_is_not_saved_block_by_block(start):
    """Each save costs a kernel for every layer, however few its blocks."""
    engine = start("dense", "decode", max_model_len=320)
    scheduler, block = engine.scheduler(), engine.config.cache_config.block_size
    scheduler.add_request(stream := request("job", block, KVParams().dump() | PrefixParams().dump(), block))
    stream.max_tokens, saves = 3 * block, []
    (prefixes,) = [c for c in scheduler.connector._connectors if type(c).__name__ == "EPDPrefixConnector"]
    prefixes._save_period_s = 1e9
    with patch.object(prefixes._store, "announce", lambda step: saves.extend(step.store_jobs.values())):
        while (step := scheduler.schedule()).total_num_scheduled_tokens:
            scheduler.update_from_output(step, ModelRunnerOutput(["job"], sampled_token_ids=[[7]]))
    assert [len(save.src_spec.block_ids) for save in saves] == [1, 2]  # the prompt, and the answer at its end
