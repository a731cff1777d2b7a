"""Sessions and disks in the simulator, and so in the production routing, gate, queue and disk tier."""

import json
from dataclasses import replace

import pytest

from ray_epd.app.planner.logs import reader
from ray_epd.app.planner.simulator.simulation_config import Disk
from ray_epd.app.planner.simulator.simulator import simulate
from ray_epd.app.planner.simulator.workload import BLOCK, Arrival
from ray_epd.app.proxy.observe.profile import as_trace
from ray_epd.app.proxy.pipeline import session_gate
from ray_epd.connectors import messages as m
from tests.unit.app.planner.simulator.test_simulator import blocks, fleet


def sessions(count, turns, history=16, pause_s=2.0, answer=20, apart_s=1.0):
    """Each turn adds one block."""
    return sorted(
        Arrival(number * apart_s + turn / 1e6, BLOCK * size + 1, answer, (), blocks(size, f"{number}-"))._replace(
            session=number, delay=pause_s * (1 + number / count)
        )
        for number in range(count)
        for turn, size in enumerate(range(history, history + turns))
    )


def read(tmp_path, lines):
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return reader.read(path).arrivals


@pytest.mark.parametrize("timestamp", [0, 1000, 900_000])
def test_a_turn_is_sent_its_delay_after_the_last_answer_whatever_its_timestamp(tmp_path, timestamp):
    line = {"session_id": "a", "input_length": 100, "output_length": 101, "delay": 5000, "format": 2}
    arrivals = read(tmp_path, [line | {"timestamp": 1000}, line | {"timestamp": timestamp, "output_length": 1}])
    assert simulate(fleet("plain"), arrivals).seconds == pytest.approx(0.02 + 1 + 5 + 0.02, abs=1e-3)


def test_an_exported_trace_has_the_sessions_that_several_proxies_saw_parts_of(tmp_path):
    def sent(at, text, session):
        hashes = b"".join(text[: n + 1].encode().rjust(8) for n in range(len(text)))
        return m.Sent(at, BLOCK * len(text) + 9, 5, (), hashes, seconds=1.0, session=session)

    turns = [sent(0, "abc", "a-0"), sent(3, "abcde", "b-0"), sent(3.5, "abcdefg", "a-0"), sent(4, "xyz", "a-1")]
    arrivals = read(tmp_path, as_trace([*turns, sent(5, "", "named"), sent(7, "", "named")]))
    assert [(a.session, a.delay) for a in arrivals] == [(0, None), (0, 2), (0, None), (None, None), (1, None), (1, 1)]
    assert arrivals[-1].prompt == 9


@pytest.mark.parametrize("prefill", [1, 2])
def test_a_split_costs_sessions_no_hits(prefill):
    load, memory = sessions(9, 12), {"kv_tokens": 100 * BLOCK, "pool_bytes": 1}
    unsplit = simulate(fleet("auto", decode=3, **memory), load)
    split = simulate(fleet("auto", prefill=prefill, decode=3 - prefill, **memory), load)
    assert split.cached_share >= 0.97 * unsplit.cached_share > 0.8
    assert split.reasons["this worker has the session's history"] > 0.75 * len(load)


def test_a_disk_keeps_the_histories_that_memory_cannot():
    load, small = sessions(12, 6, pause_s=30), fleet("auto", kv_tokens=30 * BLOCK, pool_bytes=90 * BLOCK << 16)
    without, with_disk = (simulate(replace(small, disk=disk), load) for disk in (None, Disk(1 << 40)))
    unbounded = simulate(fleet("auto"), load)
    assert without.cached_share < 0.5 < with_disk.cached_share == unbounded.cached_share
    assert with_disk.disk_bytes_written == pytest.approx(12 * 21 * BLOCK << 16, rel=0.01)


def test_a_plain_replica_loads_what_it_has_offloaded():
    load, small = sessions(6, 4, pause_s=30), fleet("plain", kv_tokens=30 * BLOCK)
    shares = [simulate(replace(small, offload_bytes=size), load).cached_share for size in (0, 1 << 40)]
    assert shares[0] < 0.2 and shares[1] == simulate(fleet("plain"), load).cached_share


def test_a_short_turn_does_not_wait_for_a_long_prompt_that_is_late_anyway():
    found = simulate(
        fleet("never", batch_tokens=2048), [Arrival(0, 3000, 1), Arrival(5, 100_000, 1), Arrival(6, 500, 1)]
    )
    assert found.in_time == {0, 2} and found.seconds < 5 + 10.7


def test_short_turns_delay_a_long_prompt_only_so_far():
    short = [Arrival(6 + n * 0.045, 500, 1) for n in range(1500)]  # more than the worker can do
    load = [Arrival(0, 3000, 1), Arrival(5, 40_000, 1, session=0), Arrival(5, 1, 1, session=0, delay=200), *short]
    found = simulate(fleet("never", batch_tokens=2048), load)
    assert 4 < found.seconds - 200 - 5 < 4 + 4 * 4 + 5  # the long prompt's TTFT: itself, four times that, and steps


def test_too_many_sessions_are_held_back_rather_than_all_made_late(monkeypatch):
    load = sessions(24, 15, history=24, pause_s=0.5, answer=200, apart_s=3)
    small = fleet("never", kv_tokens=200 * BLOCK, pool_bytes=1 << 40)
    with_gate = simulate(small, load)
    monkeypatch.setattr(session_gate, "LONGEST_HOLD_S", 0)
    without = simulate(small, load)
    assert with_gate.within_targets > without.within_targets + 0.3 and with_gate.seconds < 1.1 * without.seconds
    assert with_gate.answered == len(load) and with_gate.first_token.p99 < 70
