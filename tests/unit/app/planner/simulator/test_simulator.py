from dataclasses import replace

import pytest
from msgspec import structs

from ray_epd.app.planner.simulator import workload
from ray_epd.app.planner.simulator.simulation_config import Machine, Proxies, SimulationConfig, Workers
from ray_epd.app.planner.simulator.simulator import simulate
from ray_epd.app.planner.simulator.timed.streams import Streams
from ray_epd.app.planner.simulator.workload import BLOCK, Arrival
from ray_epd.configs.schema import TargetsConfig
from ray_epd.connectors.messages import Speeds

SPEEDS = Speeds(token=1e-4, step=0.01, stream=0.0, embedding=1e-3, copy=0.0, link=0.0)
SLOW_HOST = structs.replace(SPEEDS, preprocess=2e-3)
FILES = Proxies(image_token=3e-3, file_token=1e-5)
STREAM = Arrival(0, 10, 300)


def fleet(split, encoder=0, prefill=0, decode=1, speeds=SPEEDS, kv_tokens=1 << 20, batch_tokens=8192, **settings):
    counts = {"encoder": encoder, "prefill": prefill, "decode": decode}
    roles = {role: Workers(count, speeds, kv_tokens, batch_tokens) for role, count in counts.items()}
    return SimulationConfig(roles, TargetsConfig(first_token=2, token_gap=0.1), split, **settings)


def blocks(count, name="a"):
    return tuple(f"{name}{n}" for n in range(count))


@pytest.mark.parametrize(
    ("simulation_config", "first_token"),
    [
        (fleet("plain"), 0.2 + 0.11),
        (fleet("plain", batch_tokens=250), 0.2 + 0.14),
        (fleet("plain", proxies=Proxies(request=0.01, image=0.03)), 0.04 + 0.2 + 0.11),
        (fleet("plain", proxies=Proxies(text_token=1e-4)), 0.08 + 0.2 + 0.11),
        (fleet("never"), 0.2 + 0.11),
        (fleet("always", 1, 1), 0.2 + 0.11 + 0.01),
        (fleet("always", 1, 1, speeds=SLOW_HOST, proxies=FILES), 0.002 + 8 * 0.4 + 0.2 + 0.11 + 0.01),
        (fleet("plain", speeds=SLOW_HOST, proxies=FILES), 0.6 + 0.2 + 0.11),
        (fleet("always", 0, 1), 0.2 + 0.11 + 0.01),
        (fleet("always", 1, 1, speeds=Speeds(1e-4, 0.01, 0.0, 1e-7, 0.0), token_bytes=1000), 0.2 + 0.11 + 0.1 + 0.01),
    ],
)
def test_a_lone_request_takes_the_sum_of_its_stages(simulation_config, first_token):
    found = simulate(simulation_config, [Arrival(5, 800, 101, (200,))])
    assert found.first_token.p50 == pytest.approx(first_token, abs=1e-3)
    assert found.seconds == pytest.approx(first_token + 1, abs=1e-3)
    assert found.longest_gap.p50 == pytest.approx(0.01)
    assert found.device_seconds == pytest.approx(
        found.seconds * sum(kind.count for kind in simulation_config.roles.values())
    )


@pytest.mark.parametrize(("split", "gap", "good"), [("plain", 0.51, 0.5), ("never", 0.08, 1.0)])
def test_a_long_prompt_stalls_a_stream_unless_its_chunks_follow_the_target(split, gap, good):
    found = simulate(fleet(split), [STREAM, Arrival(1, 5000, 1)])
    assert found.longest_gap.p50 * 2 == pytest.approx(gap, abs=1e-3)  # the other request has no gap
    assert found.gap.p50 == pytest.approx(0.01)
    assert (found.within_targets, found.long_gaps) == (good, good < 1)


def test_workers_start_cold_and_learn_their_speeds():
    """The first guess makes a token ten times too dear, so the first chunk is small and the later ones are not."""
    found = simulate(fleet("never"), [STREAM, Arrival(1, 5000, 1)])
    steps = (2 * found.first_token.p50 - 0.011 - 5000 * SPEEDS.token) / SPEEDS.step
    assert 5000 / 700 + 2 < steps < 5000 / 70 / 3


@pytest.mark.parametrize("batch_tokens", [2048, 8192, 16384])
def test_no_deep_chunk_breaks_the_itl_target_after_a_start_has_measured_attention(batch_tokens):
    speeds = Speeds(token=2e-5, step=7e-3, stream=5e-5, context=5e-8, pair=7.5e-10, link=2.5e-11)
    load = [Arrival(0, 10, 2000), *(Arrival(1 + n / 100, 40_000, 1) for n in range(4))]
    found = simulate(fleet("auto", 0, 1, speeds=speeds, batch_tokens=batch_tokens), load)
    assert found.reasons["the first token would be late through prefill"] and not found.long_gaps


def test_a_busy_device_sees_a_new_request_one_step_late():
    load = [STREAM, Arrival(0.516, 100, 1)]  # halfway through a step
    found = simulate(fleet("plain"), load)
    assert 2 * found.first_token.p50 - 0.011 == pytest.approx(0.005 + 0.01 + 0.02)


def test_each_stage_takes_the_time_of_its_calls():
    quick, slow = (simulate(fleet("always", 1, 1, call_s=s), [Arrival(0, 800, 1, (200,))]) for s in (0, 0.002))
    assert slow.first_token.p50 - quick.first_token.p50 == pytest.approx(5 * 0.002)


@pytest.mark.parametrize(("rest", "cached"), [(2, 0.49), (20 * BLOCK, 0)])
def test_plain_replicas_get_a_prompt_where_its_prefix_went_if_that_is_much_of_it(rest, cached):
    load = [Arrival(0, 4 * BLOCK + 2, 300, hashes=blocks(4)), Arrival(1, 4 * BLOCK + rest, 2, hashes=blocks(4))]
    assert simulate(fleet("plain", decode=2), load).cached_share == pytest.approx(cached, abs=0.011)


def test_a_popular_prefix_does_not_keep_plain_replicas_far_out_of_balance():
    found = simulate(fleet("plain", decode=2), [Arrival(0, BLOCK + 2, 50, hashes=blocks(1))] * 100)
    assert found.reasons["it had the fewest requests"] == 2  # the first, and the one after the 65th


def test_a_stream_is_not_charged_with_a_stall_from_before_it_began():
    assert simulate(fleet("plain"), [STREAM, Arrival(1, 5000, 1), Arrival(2, 10, 20)]).long_gaps == 1


def test_chunks_leave_room_for_the_images_that_the_engine_encodes():
    assert simulate(fleet("never"), [STREAM, Arrival(1, 2000, 1, (40,) * 10)]).within_targets == 1


def test_skipping_like_steps_changes_nothing(monkeypatch):
    simulation_config = fleet("plain", decode=2, speeds=Speeds(token=1e-4, step=0.01, stream=1e-3))
    load = [Arrival(0.3137 * n, 100 + 37 * n, 40 + 13 * n) for n in range(12)]
    skipping = simulate(simulation_config, load)
    monkeypatch.setattr(Streams, "steps_to_next_end", lambda _: 1)
    one_by_one = simulate(simulation_config, load)
    for figure in ("seconds", "first_token", "longest_gap", "gap"):
        assert getattr(skipping, figure) == pytest.approx(getattr(one_by_one, figure))


@pytest.mark.parametrize("simulation_config", [fleet("plain"), fleet("always", 0, 2, share_prefixes=False)])
def test_a_prefix_is_computed_once(simulation_config):
    found = simulate(simulation_config, [Arrival(at, 4 * BLOCK + 2, 2, hashes=blocks(4)) for at in (0, 1)])
    assert found.cached_share == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(("shared", "cached"), [(False, 0), (True, 1 / 3)])
def test_a_prefix_that_the_engine_has_evicted_comes_from_the_pool(shared, cached):
    load = [Arrival(at, 4 * BLOCK + 2, 2, hashes=blocks(4, name)) for at, name in enumerate("aba")]
    found = simulate(fleet("never", kv_tokens=4 * BLOCK + 10, share_prefixes=shared), load)
    assert found.cached_share == pytest.approx(cached, abs=0.01)


@pytest.mark.parametrize("simulation_config", [fleet("plain", kv_tokens=1000), fleet("always", 0, 1, kv_tokens=1000)])
def test_streams_that_outgrow_the_cache_are_preempted_and_still_answered(simulation_config):
    found = simulate(simulation_config, [Arrival(0, 200, 500)] * 2)
    assert found.preemptions and (found.answered, found.long_gaps) == (2, 1)


@pytest.mark.parametrize("split", ["plain", "auto"])
def test_a_request_that_fits_no_worker_counts_as_a_miss(split):
    found = simulate(fleet(split, kv_tokens=1000), [STREAM, Arrival(0, 2000, 1)])
    assert (found.answered, found.within_targets) == (1, 0.5)


def test_borrowing_saves_a_badly_chosen_ratio():
    load = [Arrival(0.15 * n, 3000, 10) for n in range(40)]
    fixed, ours = (simulate(fleet(split, 0, 1, 3), load) for split in ("always", "auto"))
    assert fixed.within_targets < 0.6 and ours.within_targets == 1


def test_a_burst_is_split_only_as_far_as_decode_will_have_room_for_its_kv():
    found = simulate(fleet("auto", 0, 2, 1, kv_tokens=10_000), [Arrival(0, 2000, 300)] * 8)
    assert found.within_targets == 1
    assert found.reasons["no decode worker has room for another stream"] == 4


def test_under_overload_the_largest_requests_are_the_late_ones():
    load = [Arrival(0, 100, 1), Arrival(0, 5000, 1), Arrival(0, 12_000, 1), *[Arrival(0, 2000, 1)] * 4]
    assert simulate(fleet("always", 0, 1), load).late_first_tokens == 1


def test_on_shared_cores_streams_slow_down_to_the_target_while_an_image_is_encoded():
    simulation_config = fleet("always", 1, 1, machine=Machine(cores=2, speedup=2.0))
    found = simulate(simulation_config, [STREAM, Arrival(1, 10, 2, (1000,))])
    assert found.within_targets == 1 and found.gap.p99 > 0.06
    assert found.gap.p50 == pytest.approx(0.01)


def test_engines_on_shared_cores_take_time_from_each_other():
    apart = fleet("plain", decode=2)
    together = replace(apart, machine=Machine(cores=1, speedup=1.0))
    assert simulate(together, [STREAM] * 2).seconds == pytest.approx(2 * simulate(apart, [STREAM] * 2).seconds)


def test_clients_can_keep_a_fixed_number_of_requests_open():
    found = simulate(fleet("plain"), [Arrival(0, 100, 1)] * 5, at_once=1)
    assert (found.seconds, found.first_token.p99) == pytest.approx((0.1, 0.02))


def test_a_busy_proxy_is_the_bottleneck():
    found = simulate(fleet("auto", proxies=Proxies(request=0.5)), [Arrival(0, 10, 1)] * 10)
    assert found.utilisation["proxy"] > 0.99 > 0.1 > found.busy["decode"] > found.utilisation["decode"]


def test_a_run_repeats_exactly_with_several_proxies_and_nodes():
    simulation_config = fleet("auto", 2, 2, 2, devices_per_node=2, proxies=Proxies(replicas=2))
    load = [Arrival(0.02 * n, 500, 20, (100, 50)) for n in range(20)]
    assert simulate(simulation_config, load) == simulate(simulation_config, load)


def test_a_hopeless_run_is_given_up():
    assert simulate(fleet("auto"), [Arrival(n, 30_000, 1) for n in range(20)], give_up_below=0.9).answered < 5


def test_time_is_scaled_to_a_rate():
    assert [arrival.at for arrival in workload.at_rate([Arrival(1, 7, 3), Arrival(9, 7, 3)], 4)] == [0, 0.5]


@pytest.mark.parametrize("layout", [("plain",), ("never",), ("always", 1, 1), ("auto", 1, 1)])
def test_a_prefix_is_cached_with_the_image_in_it(layout):
    same = Arrival(0, 2600, 2, (300, 200), blocks(6), image_offsets=(100, 700), image_ids=(1, 2))
    found = simulate(fleet(*layout), [same._replace(at=2 * n) for n in range(20)])
    assert found.cached_share > 0.85 and found.first_token.p50 < 0.05


@pytest.mark.parametrize("layout", [("never",), ("always", 1, 1)])
def test_an_image_that_repeats_in_another_prompt_is_encoded_once(layout):
    def first_token(image_id):
        arrivals = [Arrival(2 * n, 100, 2, (500,), image_offsets=(50,), image_ids=(image_id,)) for n in range(5)]
        return simulate(fleet(*layout), arrivals).first_token.p50

    assert first_token(None) - first_token(7) == pytest.approx(500 * SPEEDS.embedding, abs=0.01)


def test_a_prompt_gets_a_head_start_while_its_later_images_are_encoded():
    def first_token(hashes):
        warm_up = [Arrival(10 * n, 100, 2, (2048,) * 4, hashes and blocks(16, n)) for n in range(6)]
        return simulate(fleet("auto", 1, speeds=Speeds(1e-4, 0.01, 0, 0, 0, embedding=1e-4)), warm_up).first_token.p50

    assert first_token(hashes=True) < first_token(hashes=()) - 0.2


def test_under_mps_an_encoder_slows_its_neighbours_streams_less():
    def gap(has_mps):
        roles = {"encoder": Workers(1, SPEEDS, devices=0.2), "decode": Workers(1, SPEEDS, devices=0.8)}
        simulation_config = SimulationConfig(
            roles, TargetsConfig(first_token=60, token_gap=0.02), "always", has_mps=has_mps
        )
        return simulate(simulation_config, [STREAM, Arrival(0.1, 1, 1, (8000,))]).gap.p50

    assert (gap(has_mps=True), gap(has_mps=False)) == pytest.approx((0.015, 0.02))


def test_when_the_kv_cache_is_the_limit_an_overload_leaves_most_requests_in_time():
    """Two requests fit, and each stays for 10 s, so four in five can be served as they come."""
    full = replace(fleet("never", kv_tokens=8400), targets=TargetsConfig(first_token=100, token_gap=0.1))
    assert simulate(full, [Arrival(4 * number, 3000, 1000) for number in range(200)]).within_targets > 0.75
