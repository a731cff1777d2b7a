"""A request leaves one trace of a bounded size, whatever it fans out into."""

import asyncio
from collections import Counter
from contextlib import ExitStack

import pytest

from ray_epd.actors.fleet import registry
from ray_epd.app.observe.metrics import Observer
from ray_epd.app.observe.trace import Stage, Trace
from ray_epd.app.routing.membership import Membership
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import dial, listen

WORKERS = tuple(
    m.Member(id=f"{role}-{n}-abcd", role=role, state="ready", actor="")
    for role in ("prefill", "decode")
    for n in range(40)
)


def observer():
    membership = Membership()
    membership.members = m.Members(workers=WORKERS)
    return Observer(membership, "replica")


def test_sums_and_metrics_cover_the_stages_that_a_long_trace_does_not_list():
    async def main():
        seen, trace = observer(), Trace()
        with ExitStack() as running:
            for n in range(1000):
                seen.begin(f"cmpl-a-{n}", trace, 7)
                with trace.stage("prefill", WORKERS[n % 40].id) as stage:
                    stage.bytes = 1
                running.enter_context(trace.stage("decode", WORKERS[-1].id))
                trace.add_stage(Stage("transfer", WORKERS[-1].id, 0, trace.now_ms(), n))
            assert {stage.name for stage in trace.stages if stage.end_ms is None} == {"decode"}
        trace.error = "x" * 100_000
        seen.finish(trace)
        return trace, await seen.own_metrics(), seen.traces.own_recent()

    trace, families, recent = asyncio.run(main())
    assert len(recent.traces) == 1 and len(recent.traces[0]) < 6000
    assert (trace.sequences, trace.prompt_tokens) == (1000, 7000)
    assert all(stage.end_ms >= stage.start_ms for stage in trace.stages)
    assert {stage.worker for stage in trace.stages if stage.count > 1} == {"several", WORKERS[-1].id}
    metrics = Counter()
    for sample in (sample for family in families for sample in family.samples):
        metrics[sample.name, sample.labels.get("stage")] += sample.value
    for name, moved in {"prefill": 1000, "transfer": sum(range(1000)), "decode": 0}.items():
        stages = [stage for stage in trace.stages if stage.name == name]
        assert sum(stage.count for stage in stages) == metrics["epd:stage_seconds_count", name] == 1000
        assert sum(stage.bytes for stage in stages) == metrics["epd:moved_bytes_total", name] == moved


def beams(request_id):
    return [f"{request_id}-{step:016x}-beam-{beam}" for step in range(3) for beam in range(2)]


@pytest.mark.parametrize(
    ("response_id", "engine_ids"),
    [
        ("chatcmpl-a", ["chatcmpl-a"] * 3),
        ("chatcmpl-a", ["chatcmpl-a_0", "chatcmpl-a_1"]),
        ("cmpl-a", ["cmpl-a-2", "cmpl-a-0", "cmpl-a-10"]),
        ("transcribe-a", ["transcribe-a-lang_detect", "transcribe-a"]),
        ("chatcmpl-a", beams("chatcmpl-a")),
        ("cmpl-a", beams("cmpl-a-0") + beams("cmpl-a-1")),
        (beams("chatcmpl-a")[0], beams("chatcmpl-a")[:1]),
    ],
)
def test_a_trace_is_stored_once_and_found_by_its_responses_id_on_any_replica(response_id, engine_ids):
    async def main():
        fleet, ours, other, trace = registry.Roster(), observer(), observer(), Trace()
        address = await listen("127.0.0.1", fleet.handle)
        ours._membership.fleet, other._membership.fleet = await dial(address), await dial(address)
        for engine_id in engine_ids:
            ours.begin(engine_id, trace, 1)
            trace.end_sequence()
        ours.finish(trace)
        await ours.traces._push
        assert len(ours.traces._recent) == len(fleet._traces) == 1
        return [await replica.traces.find(response_id) for replica in (ours, other)]

    here, there = asyncio.run(main())
    assert here == there and (here["id"], here["sequences"]) == (response_id, len(engine_ids))


def test_the_fleet_keeps_the_newest_traces_that_fit(monkeypatch):
    monkeypatch.setattr(registry, "_TRACE_BYTES_KEPT", 1000)

    async def main():
        fleet = registry.Roster()
        for key in "abcaad":
            await fleet.handle(m.PutTraces({key: bytes(300)}), None)
        return [key for key in "abcd" if await fleet.handle(m.GetTrace((key,)), None)]

    assert asyncio.run(main()) == ["a", "c", "d"]
