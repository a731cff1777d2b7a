"""A request leaves one trace of a bounded size, whatever it fans out into."""

import asyncio
from collections import Counter
from contextlib import ExitStack

import pytest

from ray_epd.actors.fleet import ended_traces, registry
from ray_epd.app.proxy.observe import status
from ray_epd.app.proxy.observe.metrics import Observer
from ray_epd.app.proxy.observe.trace import Stage, Trace
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import dial, listen

WORKERS = tuple(
    m.Member(id=f"{role}-{n}-abcd", role=role, state="ready") for role in ("prefill", "decode") for n in range(40)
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
        return trace, await seen.own_metrics(), seen.traces.own_recent(m.GetRecent())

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
        fleet, ours, other, trace = registry.Registry(), observer(), observer(), Trace()
        address = await listen("127.0.0.1", fleet.handle)
        ours._membership.fleet, other._membership.fleet = await dial(address), await dial(address)
        for engine_id in engine_ids:
            ours.begin(engine_id, trace, 1)
            trace.end_sequence()
        ours.finish(trace)
        await ours.traces._push
        assert len(ours.traces._recent) == len(fleet._traces.of_tenant(None)) == 1
        return [await replica.traces.find(response_id) for replica in (ours, other)]

    here, there = asyncio.run(main())
    assert here == there and (here["id"], here["sequences"]) == (response_id, len(engine_ids))


def test_the_fleet_keeps_the_newest_traces_that_fit(monkeypatch):
    monkeypatch.setattr(ended_traces, "_TRACE_BYTES_KEPT", 1000)

    async def main():
        fleet = registry.Registry()
        for key in "abcaad":
            await fleet.handle(m.PutTraces({key: bytes(300)}), None)
        return [key for key in "abcd" if (await fleet.handle(m.GetTrace((key,)), None)).traces]

    assert asyncio.run(main()) == ["a", "c", "d"]


def served(replica, request_id, tenant="", **fields):
    (trace := Trace(**fields)).tenant = tenant
    replica.begin(request_id, trace, 1)
    trace.end_sequence()
    replica.finish(trace)


async def replicas(count):
    """Proxy replicas that follow one fleet."""
    address, found = await listen("127.0.0.1", registry.Registry().handle), [observer() for _ in range(count)]
    for replica in found:
        replica._membership.fleet = await dial(address, lambda message, _, replica=replica: replica.answer(message))
        replica.watch = replica._membership.fleet.open(m.Watch())
        await replica.watch.next(timeout=5)
    return found


def test_a_flood_of_refusals_pushes_no_other_trace_out():
    async def main():
        ours, other = await replicas(2)
        for n in range(300):
            served(ours, f"chatcmpl-{n}")
        for n in range(11_000):
            (late := Trace()).refuse("Too large.")  # as a check of a sequence does
            ours.begin(f"chatcmpl-late-{n}", late, 1)
            ours.finish(late)
            (early := Trace()).refuse("Too many.")
            other.turn_away(f"early-{n}", early)
        await ours.traces._push
        assert len(ours.traces._turned_away) == len(other.traces._turned_away) == 1000
        assert (await other.traces.find("chatcmpl-0"))["outcome"] == "answered"
        assert (await ours.traces.find("early-10999"))["outcome"] == "refused"
        assert len((await ours.traces.recent(outcome="refused")).traces) == 200
        return Counter(trace.outcome for trace in (await ours.traces.recent()).traces)

    assert asyncio.run(main()) == {"answered": 150, "refused": 50}


def test_a_refused_request_cannot_take_the_place_of_a_responses_trace():
    async def main():
        (ours,) = await replicas(1)
        served(ours, "chatcmpl-a")
        (refused := Trace()).refuse("Too many.")
        ours.turn_away("chatcmpl-a", refused)
        return await ours.traces.find("chatcmpl-a")

    assert asyncio.run(main())["outcome"] == "answered"


@pytest.mark.parametrize("replica_has_left", [False, True])
@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({"text": "needle"}, ['cmpl-"needle"é']),
        ({"text": '"needle"é'}, ['cmpl-"needle"é']),
        ({"text": "decode-7"}, ["cmpl-moved"]),
        ({"outcome": "resumed"}, ["cmpl-moved"]),
        ({"text": "given up", "outcome": "failed"}, ["cmpl-lost"]),
        ({"text": "given up", "outcome": "resumed"}, []),
        ({"text": "x" * 300}, ["cmpl-" + "x" * 95]),
        ({"text": "prompt_tokens"}, []),
    ],
)
def test_a_search_covers_all_that_any_replica_or_the_fleet_keeps(query, expected, replica_has_left):
    async def main():
        ours, other = await replicas(2)
        served(other, 'cmpl-"needle"é')
        served(other, "cmpl-moved", failed_on=["decode-7-abcd"])
        served(other, "cmpl-lost", error="It was given up.")
        served(other, "cmpl-" + "x" * 300)
        for n in range(600):
            served(other, f"cmpl-{n}")
        await other.traces._push
        if replica_has_left:
            other.watch.close()
            await other._membership.tell_fleet(m.PutTraces({}))  # by its reply, the fleet has seen the close
        return await ours.traces.recent(**query)

    listing = asyncio.run(main())
    assert [trace.id for trace in listing.traces] == expected and not listing.partial


@pytest.mark.parametrize("places", ["000", "011", "101", "110"])
def test_requests_that_repeat_an_id_keep_a_trace_each_and_the_id_finds_the_latest_on_any_replica(places):
    async def main():
        both = await replicas(2)
        for n, place in enumerate(places):
            served(both[int(place)], "chatcmpl-same", output_tokens=n)
            (refused := Trace(output_tokens=n)).refuse("Too many.")
            both[int(place)].turn_away("again", refused)
            for replica in both:
                assert [(await replica.traces.find(i))["output_tokens"] for i in ("chatcmpl-same", "again")] == [n, n]
            await both[int(place)].traces._push
        return [await both[0].traces.recent(text) for text in ("", "same", "again")], await both[0].traces.ended()

    (listed, same, again), ended = asyncio.run(main())
    assert len(listed.traces) == 6
    for listing in (same, again, ended):
        assert [trace.output_tokens for trace in listing.traces] == [2, 1, 0]


def test_a_completion_is_not_taken_for_one_whose_id_ends_like_a_prompts_number():
    async def main():
        (ours,) = await replicas(1)
        served(ours, "cmpl-job-0-0", output_tokens=1)
        served(ours, "cmpl-job-0", output_tokens=2)
        return [(await ours.traces.find(i))["output_tokens"] for i in ("cmpl-job-0", "cmpl-job")]

    assert asyncio.run(main()) == [1, 2]


@pytest.mark.parametrize("replica_has_left", [False, True])
def test_a_key_finds_only_its_own_traces_however_many_another_has(replica_has_left):
    async def main():
        ours, other = await replicas(2)
        served(other, "chatcmpl-same", "one", output_tokens=1)
        served(other, "chatcmpl-same", "two", output_tokens=2)
        for n in range(600):
            served(other, f"chatcmpl-same-{n}", "two")
        await other.traces._push
        if replica_has_left:
            other.watch.close()
            await other._membership.tell_fleet(m.PutTraces({}))
        find = ours.traces.find
        for own_only in (True, False):
            found = [await find("chatcmpl-same", tenant, own_only=own_only) for tenant in ("one", "two")]
            assert [trace["output_tokens"] for trace in found] == [1, 2] and "key" not in found[0]
        assert await find("chatcmpl-same-0", "one") and not await find("chatcmpl-same-0", "one", own_only=True)
        searches = [{"text": "same"}, {"outcome": "answered"}, *([] if replica_has_left else [{}])]
        for search in searches:
            assert [t.output_tokens for t in (await ours.traces.recent(**search, tenant="one")).traces] == [1]
            assert not (await ours.traces.recent(**search, tenant="three")).traces

    asyncio.run(main())


def test_a_list_without_the_fleet_says_so_and_requests_cut_short_are_not_in_its_total_times():
    async def main():
        served(alone := observer(), "cmpl-a", first_token_ms=1, error="It was given up.")
        listing = await alone.traces.recent()
        listing.traces[0].end_ms = 2
        return status.requests(listing.traces, listing.partial)

    answer = asyncio.run(main())
    assert answer["partial"] and answer["latency"]["first_token_ms"] and answer["latency"]["total_ms"] is None
