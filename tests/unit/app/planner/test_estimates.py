import json
from dataclasses import replace

import pytest

from benchmarks import results
from ray_epd.app.planner import accuracy, settings
from ray_epd.app.planner.load import OfferedLoad
from ray_epd.app.planner.roofline import LAYER_LAUNCH_S
from ray_epd.app.planner.simulator.simulation_config import Launches, Proxies
from ray_epd.app.planner.simulator.simulator import simulate
from ray_epd.app.planner.simulator.workload import Arrival
from ray_epd.app.planner.sources import Estimate, UnfitShapeError
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import TargetsConfig, parse
from tests.support.model_shapes import SHAPES, folder_of, replicas

CHAT = Arrival(0, 1000, 100)


@pytest.fixture
def estimate(tmp_path):
    def simulation_config(name, accelerator="H100", clients=1, shape=CHAT, changes=None, **engine):
        config = parse({"model": folder_of(name, tmp_path, **changes or {}), "engine": engine, **replicas(1, 0, 1)})
        return Estimate(accelerator, config).simulation_config(config, OfferedLoad.of_clients(shape, clients))

    return simulation_config


@pytest.mark.parametrize(("width", "measured_ms"), [(1024, 0.619), (1152, 0.781)])
def test_a_towers_attention_takes_what_was_measured_on_an_h100(estimate, width, measured_ms):
    """For one layer, 16 heads and 8,192 patches, as NVIDIA published it with aiconfigurator."""

    def image_seconds(global_layers):
        tower = {"depth": 1, "hidden_size": width, "num_heads": 16, "spatial_merge_size": 2}
        tower |= {"fullatt_block_indexes": global_layers}
        fleet = estimate("Qwen2.5-VL-7B", shape=Arrival(0, 1, 1, (2048,)), changes={"vision_config": tower})
        return 2048 * fleet.roles["encoder"].speeds.embedding

    assert 1000 * (image_seconds([0]) - image_seconds([])) == pytest.approx(measured_ms, rel=0.2)


def test_a_small_image_takes_as_long_as_the_launch_of_its_tower(estimate):
    fleet = estimate("Qwen2.5-VL-7B", shape=(small := Arrival(0, 10, 2, (16,))))
    decode = fleet.roles["decode"]
    assert decode.speeds.embedding * 16 < 0.005 < decode.launches.tower
    at_once = replace(fleet, roles={"decode": replace(decode, launches=Launches())})
    launched = replace(fleet, roles={"decode": decode})
    assert simulate(launched, [small]).first_token.mean > simulate(at_once, [small]).first_token.mean + 0.003


def test_a_model_that_does_not_fit_is_refused_until_it_is_divided_or_quantised(estimate):
    with pytest.raises(UnfitShapeError, match=r"decode: .* 1 H100; raise `tensor_parallel_size`"):
        estimate("Llama-3.1-70B")
    assert estimate("Llama-3.1-70B", tensor_parallel_size=4).roles["decode"].devices == 4
    assert 100_000 < estimate("Llama-3.1-70B", "h200", quantization="fp8").roles["decode"].kv_tokens < 200_000


def test_more_streams_wake_more_experts(estimate):
    one, many = (estimate("Qwen3-30B-A3B", clients=n).roles["decode"].speeds.step_seconds(n, 0) for n in (1, 64))
    assert many > 3 * one


def test_narrow_numbers_speed_up_prompts_only_where_the_device_multiplies_them(estimate):
    def gain(accelerator):
        plain, narrow = (estimate("Llama-3.1-8B", accelerator, quantization=q).roles["decode"] for q in (None, "fp8"))
        return plain.speeds.token / narrow.speeds.token

    assert gain("A100") == 1 < 1.5 < gain("H100")


def test_a_text_model_gets_no_encoder_and_no_images(estimate):
    assert estimate("Llama-3.1-8B").count("encoder") == 0
    with pytest.raises(DeploymentError, match="has no vision tower"):
        estimate("Llama-3.1-8B", shape=Arrival(0, 1, 1, (100,)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"accelerator": "TPU"}, "none of A100-40G, .*Ascend910B"),
        ({"quantization": "gguf"}, "`quantization` 'gguf' is not known"),
        ({"tensor_parallel_size": 3}, "must divide the 32 heads"),
        ({"max_model_len": "1.5K"}, "`max_model_len` must be a whole number above 0, .* and is '1.5K'"),
        ({"max_model_len": float("inf")}, "`max_model_len` must be a whole number"),
        ({"max_num_seqs": 0.5}, "`max_num_seqs` must be a whole number"),
    ],
)
def test_what_cannot_be_estimated_is_named(estimate, arguments, message):
    with pytest.raises(DeploymentError, match=message):
        estimate("Llama-3.1-8B", **arguments)


def test_a_config_with_a_bom_and_overrides_is_read(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"text_config": SHAPES["Llama-3.1-8B"]}), "utf-8-sig")
    config = parse({"model": str(tmp_path), "engine": {"hf_overrides": {"text_config": {"num_hidden_layers": 16}}}})
    assert Estimate("L40S", config).simulation_config(config, OfferedLoad([CHAT])).token_bytes == 65_536


def test_a_result_says_what_lies_outside_the_measurements(tmp_path):
    def said(name, accelerator, shape):
        config = parse({"model": folder_of(name, tmp_path), **replicas(0, 0, 1)})
        return " ".join(Estimate(accelerator, config).notes(config, OfferedLoad([shape])))

    assert said("Llama-3.1-8B", "H100", CHAT) == ""
    assert ": prompts of over 8,192 tokens; experts." in said("Qwen3-30B-A3B", "H200", Arrival(0, 9000, 1))
    assert "the H100 with images" in said("Qwen2.5-VL-7B", "H100", Arrival(0, 1, 1, (100,)))


def test_the_likely_ranges_are_the_measured_ones():
    text = {name: tuple(found["factors"]) for name, found in results.load("estimates")["All"].items() if name != "rows"}
    assert (text["first_token_ms"], text["token_gap_ms"], text["throughput"]) == accuracy.OF_TEXT
    assert list(accuracy.OF_IMAGES.throughput) == results.load("image_estimates")["throughput_factors"]


def test_settings_that_are_left_out_are_named_and_harmless_ones_are_not(tmp_path):
    engine = {"enable_lora": True, "enable_eplb": True, "spec_tokens": 3, "async_scheduling": False}
    engine |= {"mm_processor_kwargs": {"max_pixels": 9}, "seed": 1, "enforce_eager": True, "enable_dbo": False}
    args = {"model": folder_of("Llama-3.1-8B", tmp_path), "engine": engine, "limits": {"memory": "1GiB"}}
    config = parse(args | {"decode": {"engine": {"speculative_config": {"method": "ngram"}}}})
    named = {key.removeprefix("engine.") for key in settings.left_out(config, settings.ESTIMATED)}
    assert named == {*list(engine)[:5], "decode.engine.speculative_config", "limits.memory"}
    assert "`engine.enable_lora`" in Estimate("H100", config).notes(config, OfferedLoad([CHAT]))[-1]


def test_settings_of_memory_change_the_kv_cache(estimate):
    def tokens(name="Llama-3.1-8B", **engine):
        return estimate(name, "H200", **engine).roles["decode"].kv_tokens

    assert tokens(cpu_offload_gb=4) - tokens() == pytest.approx((4 << 30) / 131_072, abs=1)
    assert tokens(num_gpu_blocks_override=100, block_size=32) == 3200
    assert tokens(num_gpu_blocks_override=100) == 6400
    copied = {"name": "DeepSeek-V3", "tensor_parallel_size": 8, "quantization": "fp8"}
    assert tokens(**copied, decode_context_parallel_size=8) == pytest.approx(8 * tokens(**copied), abs=8)


def test_eager_steps_and_offloaded_weights_slow_a_stream(estimate):
    def itl(**engine):
        return simulate(estimate("Llama-3.1-8B", **engine), [CHAT]).gap.mean

    assert itl() < 0.01 and itl(enforce_eager=True) == pytest.approx(32 * LAYER_LAUNCH_S)
    assert itl(cpu_offload_gb=4) - itl() == pytest.approx((4 << 30) / 51.2e9, rel=0.03)


def test_a_tower_on_each_rank_helps_only_with_several_images(estimate):
    def seconds(images, **engine):
        fleet = estimate("Qwen2.5-VL-7B", shape=Arrival(0, 1, 1, (4000,) * images), **engine)
        return fleet.roles["decode"].speeds.embedding

    by_data = {"tensor_parallel_size": 4, "mm_encoder_tp_mode": "data"}
    assert seconds(1, **by_data) == seconds(1) and 3.5 < seconds(1) / seconds(4, **by_data) < 4


def test_data_parallelism_shortens_no_lone_prompt_but_takes_two_at_once(estimate):
    def ttft(requests, size):
        fleet = replace(estimate("Llama-3.1-8B", data_parallel_size=size), split="plain", proxies=Proxies(), call_s=0)
        return simulate(fleet, [Arrival(0, 8000, 1)] * requests).first_token.p99

    assert ttft(1, 2) == pytest.approx(ttft(1, 1)) and ttft(9, 2) < 0.6 * ttft(9, 1)


def test_without_chunked_prefill_a_prompt_stalls_the_streams(estimate):
    def longest_itl(**engine):
        fleet = replace(estimate("Llama-3.1-8B", **engine), targets=TargetsConfig(token_gap=0.05))
        return simulate(fleet, [Arrival(0, 600, 900), Arrival(1, 2000, 1), Arrival(2, 20_000, 1)]).longest_gap.p99

    assert longest_itl() < 0.1 < 0.4 < longest_itl(enable_chunked_prefill=False)


def test_a_load_loses_what_the_workers_would_not_cache_or_take():
    def served(**engine):
        return OfferedLoad([Arrival(0, 600, 1, (5, 5), ("a",))]).as_served(parse({"model": "m", "engine": engine}))

    assert served().arrivals[0].hashes and not served(enable_prefix_caching=False).arrivals[0].hashes
    with pytest.raises(DeploymentError, match="more than the 1 images of `limit_mm_per_prompt`"):
        served(limit_mm_per_prompt={"image": 1})
