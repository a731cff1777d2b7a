"""A request is judged by its targets and its waiting is told from its work, in traces, metrics and the status."""

import asyncio
import json
from collections import Counter
from contextlib import ExitStack

import pytest

from ray_epd.app.proxy.observe import status, trace_store, verdict
from ray_epd.app.proxy.observe.trace import RouteTaken, Stage, TargetsMs, Trace
from ray_epd.configs.schema import TargetsConfig
from ray_epd.connectors import messages as m
from ray_epd.connectors.records import Usage
from ray_epd.connectors.rpc.wire import dial, listen
from tests.unit.app.proxy.observe.test_traces import WORKERS, observer, replicas, served

TARGETS = TargetsMs(first_token_ms=1000, token_gap_ms=100)
PREFILL = WORKERS[0].id


def stopped_trace(**fields):
    """A trace whose clock moves only when the test sets `trace.now`, in milliseconds."""

    async def create():
        return Trace(**fields)

    trace = asyncio.run(create())
    trace.now, trace._arrival, trace._clock = 0, 0, lambda: trace.now / 1000
    return trace


@pytest.mark.parametrize(
    ("facts", "within"),
    [
        ({"first_token_ms": 1000, "longest_gap_ms": 100}, True),
        ({"first_token_ms": 10, "now": 9000}, True),
        ({"first_token_ms": 10, "failed_on": ["decode-0"]}, True),
        ({"first_token_ms": 1001}, False),
        ({"first_token_ms": 10, "longest_gap_ms": 101}, False),
        ({"first_token_ms": 10, "error": "It was given up."}, False),
        ({"abandoned": True, "now": 1001}, False),
        ({"abandoned": True, "first_token_ms": 10, "longest_gap_ms": 101}, False),
        ({"abandoned": True, "now": 999}, None),
        ({"abandoned": True, "first_token_ms": 10, "now": 9000}, None),
        ({"error": "Too large.", "refused": True, "now": 9000}, None),
        ({"priority": 1, "first_token_ms": 9000}, None),
        ({"priority": -1, "first_token_ms": 9000}, False),
        ({"targets": None, "first_token_ms": 10}, None),
    ],
)
def test_a_request_is_within_its_targets_if_it_was_answered_and_never_late(facts, within):
    trace = stopped_trace(targets=TARGETS)
    for name, value in facts.items():
        setattr(trace, name, value)
    trace.conclude()
    assert trace.within_targets is within


def test_a_stage_is_waiting_while_its_job_is_queued_and_adds_up_its_waits():
    trace = stopped_trace()
    with trace.stage("prefill", PREFILL) as stage:
        (entry,) = trace.stages
        trace.queued(stage)
        assert entry.waiting
        trace.now = 700
        trace.waited(stage, 0.6)
        assert (entry.waiting, entry.queued_ms) == (False, 600)
        trace.now = 1000
        trace.waited(stage, 0.1)  # in the engine, which does not announce it
    assert (entry.waiting, entry.queued_ms, entry.end_ms) == (False, 700, 1000)


def test_a_job_that_is_cut_off_in_the_queue_has_waited_and_not_worked():
    trace = stopped_trace()
    with pytest.raises(asyncio.CancelledError), trace.stage("encode", "encoder-0") as stage:
        trace.queued(stage)
        trace.now = 70_000
        raise asyncio.CancelledError
    assert trace.stages == [Stage("encode", "encoder-0", 0, 70_000, queued_ms=70_000)]


@pytest.mark.parametrize(("seconds", "counted"), [(5, 50), (-1, 0)])
def test_a_wait_lies_within_its_stage(seconds, counted):
    trace = stopped_trace()
    with trace.stage("decode", "decode-0") as stage:
        trace.now = 50
        trace.waited(stage, seconds)
    assert trace.stages[0].queued_ms == counted


def test_an_entry_of_several_stages_is_waiting_only_while_all_of_them_are():
    trace = stopped_trace()
    with ExitStack() as running:
        *_, second_last, last = [running.enter_context(trace.stage("encode", "encoder-0")) for _ in range(34)]
        entry = trace.stages[-1]
        trace.queued(last)
        assert not entry.waiting
        trace.queued(second_last)
        assert entry.waiting
        trace.now = 100
        trace.waited(last, 0.1)
        assert not entry.waiting
        trace.now = 300
    assert (entry.count, entry.queued_ms, entry.waiting) == (2, 400, False)
    assert trace.longest_waits_ms() == {"encode": 200}


def test_metrics_count_verdicts_and_predictions_and_part_waiting_from_work():
    trace = stopped_trace(targets=TARGETS, first_token_ms=3000, predicted_first_token_ms=2000)

    async def main():
        (seen := observer()).begin("cmpl-late", trace, 1)
        with trace.stage("prefill", PREFILL) as stage:
            trace.now = 3000
            trace.waited(stage, 2)
            trace.add_stage(Stage("load", PREFILL, 2000, 2100))
        seen.finish(trace)
        for n in range(2):
            served(seen, f"cmpl-{n}", targets=TARGETS, first_token_ms=100, predicted_first_token_ms=200)
        served(seen, "cmpl-unjudged")
        return await seen.own_metrics()

    found = Counter()
    for sample in (sample for family in asyncio.run(main()) for sample in family.samples):
        found[sample.name, sample.labels.get("stage") or sample.labels.get("result")] += sample.value
    assert [found["epd:request_targets_total", result] for result in ("within", "missed")] == [2, 1]
    assert [found[f"epd:first_token_ratio_{part}", None] for part in ("count", "sum")] == [3, 2.5]
    assert [found[f"epd:stage_{part}seconds_sum", "prefill"] for part in ("", "queued_", "work_")] == [3, 2, 1]
    assert ("epd:stage_work_seconds_count", "load") not in found


async def status_of(replica):
    return await status.status(replica._membership, replica)


def test_the_status_sums_up_the_last_requests_of_all_replicas_and_names_none():
    async def main():
        ours, other = await replicas(2)
        for n in range(300):
            served(other, f"cmpl-old-{n}", targets=TARGETS, first_token_ms=9000, predicted_first_token_ms=9000)
        await other.traces._push
        for n in range(200):
            replica, real = (ours, 2000) if n < 50 else (other, 300)
            served(replica, f"cmpl-{n}", targets=TARGETS, first_token_ms=real, predicted_first_token_ms=250)
        await asyncio.gather(ours.traces._push, other.traces._push)
        for n in range(300):  # an overload must not push the verdicts out
            ours.begin(f"cmpl-running-{n}", Trace(targets=TARGETS), 1)
        return await status_of(ours)

    answer = asyncio.run(main())
    expected = {"requests": 200, "share_within": 0.75, "first_token_ms": 300, "predicted_first_token_ms": 250}
    assert answer["targets"].items() >= (expected | {"partial": False}).items()
    assert "cmpl" not in json.dumps(answer)


def test_the_status_says_why_requests_missed_and_leaves_out_those_of_low_priority():
    async def main():
        stages = [Stage("encode", "e", 10, 500), Stage("prefill", "p", 400, 1900), Stage("decode", "d", 450, 9000)]
        timed = {"targets": TARGETS, "predicted_first_token_ms": 100}
        ours = observer()
        served(ours, "cmpl-late", first_token_ms=2000, stages=stages, **timed)
        served(ours, "cmpl-slow", first_token_ms=100, longest_gap_ms=300, **timed)
        served(ours, "cmpl-lost", first_token_ms=100, error="It was given up.", **timed)
        for n in range(5):
            served(ours, f"cmpl-batch-{n}", first_token_ms=60_000, priority=1, **timed)
        return (await status_of(ours))["targets"]

    found = asyncio.run(main())
    assert (found["requests"], found["first_token_ms"]) == (3, 100)
    assert found["why_missed"].split("; ") == [
        "1 missed the TTFT target, with most time in prefill",
        "1 missed the ITL target",
        "1 failed",
    ]


def test_a_request_that_no_worker_had_counts_as_neither_failed_nor_computed():
    async def main():
        seen = observer()
        served(seen, "cmpl-whole", route=RouteTaken(decode="d"), first_token_ms=1)
        served(seen, "cmpl-lost", error="It was given up.")
        refused, left = Trace(), Trace()
        refused.refuse("Too large.")
        left.abandoned = True
        for trace in (refused, left):
            seen.begin("cmpl-other", trace, 1000)
            seen.finish(trace)
        return [sample for family in await seen.own_metrics() for sample in family.samples if sample.value]

    samples = asyncio.run(main())
    routes = {s.labels["route"]: s.value for s in samples if s.name == "epd:requests_total"}
    assert routes == {"whole": 1, "failed": 1}
    assert [s.value for s in samples if s.name == "epd:prompt_tokens_total"] == [1]


@pytest.mark.parametrize("fleet", ["absent", "stalled"])
def test_without_the_fleet_the_status_is_quick_and_has_this_replicas_requests(fleet, monkeypatch):
    monkeypatch.setattr(trace_store, "_ENDED_WAIT_S", 0.01)
    monkeypatch.setattr(verdict, "_FLEET_WAIT_S", 0.01)

    async def main():
        ours = observer()
        if fleet == "stalled":
            ours._membership.fleet = await dial(await listen("127.0.0.1", lambda *_: asyncio.Event().wait()))
        served(ours, "cmpl-a", targets=TARGETS, first_token_ms=10)
        return await asyncio.wait_for(status_of(ours), 2)

    found = asyncio.run(main())["targets"]
    assert (found["partial"], found["share_within"], found["first_token_ms"]) == (True, 1, None)


def test_targets_that_are_left_out_follow_from_the_speeds_of_ready_workers():
    live = m.Live("{}", "auto", TargetsConfig(first_token=2.5).model_dump_json())

    async def main(state):
        ours = observer()
        decode = m.Member(id="decode-0", role="decode", state=state)
        ours._membership.update(m.Members(workers=(decode,), live=live))
        for worker in ours._membership.view.workers.values():
            worker.speeds = m.Speeds(step=0.04, stream=0)
        return json.loads(json.dumps(await status_of(ours)))

    loading, ready = asyncio.run(main("loading")), asyncio.run(main("ready"))
    configured = {"first_token_ms": 2500, "token_gap_ms": None}
    assert loading["targets"]["in_effect"] == ready["targets"]["configured"] == configured
    assert ready["targets"]["in_effect"] == {"first_token_ms": 2500, "token_gap_ms": 200}
    assert (loading["workers"][0]["speeds"], ready["workers"][0]["speeds"]["step"]) == (None, 0.04)
    assert (ready["targets"]["requests"], ready["targets"]["share_within"]) == (0, None)


@pytest.mark.parametrize(("step", "bottleneck"), [(0.02, None), (0.9, "decode")])
def test_decode_beside_a_busy_prefill_is_the_bottleneck_only_if_its_steps_leave_no_slack(step, bottleneck):
    usage = {"prefill": Usage(1), "decode": Usage(1, 0, 20)}

    async def ask(address, _):
        return m.WorkerStatus(running=1, waiting=0, kv_blocks_held=0, usage=usage[address.host])

    async def main():
        ours, place = observer(), {"state": "ready", "node": "n", "devices": ("cpu",)}
        workers = tuple(m.Member(id=role, role=role, address=m.Address(role, 1, ""), **place) for role in usage)
        membership, live = ours._membership, m.Live("{}", "auto", TargetsConfig(token_gap=1).model_dump_json())
        membership.members, membership.peers.ask = m.Members(workers=workers, live=live), ask
        membership.view.update(membership.members)
        membership.view.workers["decode"].speeds = m.Speeds(step=step)
        return (await status_of(ours))["bottleneck"]

    found = asyncio.run(main())
    assert (found and found["role"]) == bottleneck
