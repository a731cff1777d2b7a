import asyncio
from contextlib import nullcontext
from unittest.mock import AsyncMock

import numpy as np
import pytest
from msgspec.structs import replace

from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc import wire


class Holder:
    def __init__(self):
        self.held = asyncio.Queue()

    async def handle(self, message, caller):
        match message:
            case m.Blob():
                return message
            case m.Commit():
                raise wire.CallError("no such ticket")
            case m.Read():
                return m.Blob(object())
        try:
            caller.reply(m.Claimed(None))
            await wire.until_closed()
        finally:
            self.held.put_nowait("released")


def linked(test):
    async def main():
        holder = Holder()
        address = await wire.listen("127.0.0.1", holder.handle)
        await asyncio.wait_for(test(holder, address, await wire.dial(address)), 10)

    def run():
        asyncio.run(main())

    return run


@linked
async def test_large_and_small_replies_find_their_callers(holder, address, link):
    blobs = [m.Blob(bytes([n]) * size) for n, size in enumerate((5 << 20, 0, 1, 70_000))]
    assert await asyncio.gather(*map(link.call, blobs)) == blobs


@linked
async def test_closing_a_call_releases_what_it_holds_once(holder, address, link):
    with link.open(m.Claim("k")) as call:
        assert await call.next() == m.Claimed(None)
        assert holder.held.empty()
    call.close()
    assert await holder.held.get() == "released"
    await link.call(m.Blob(b""))
    assert holder.held.empty()


@linked
async def test_a_broken_link_releases_what_it_held_and_fails_its_calls(holder, address, link):
    call = link.open(m.Claim("k"))
    await call.next()
    link.close()
    assert await holder.held.get() == "released"
    for attempt in (call.next(), link.call(m.GetStatus())):
        with pytest.raises(wire.LinkError):
            await attempt


@linked
async def test_a_failing_handler_fails_only_its_own_call(holder, address, link):
    calls = map(link.call, (m.Commit("t"), m.Read("cannot be encoded"), m.Blob(b"fine")))
    refused, unencodable, fine = await asyncio.gather(*calls, return_exceptions=True)
    assert "no such ticket" in str(refused) and isinstance(unencodable, wire.CallError) and fine == m.Blob(b"fine")


@linked
async def test_a_wrong_token_is_turned_away(holder, address, link):
    stranger = await wire.dial(replace(address, token="0" * 32))
    with pytest.raises(wire.LinkError):
        await stranger.call(m.Blob(b""))


@linked
async def test_peers_share_one_link_and_dial_again_after_it_breaks(holder, address, link):
    peers = wire.Peers()
    first, second = await asyncio.gather(peers.link(address), peers.link(address))
    assert first is second
    first.close()
    await first.closed.wait()
    assert await peers.call(address, m.Blob(b"x")) == m.Blob(b"x")


@pytest.mark.parametrize(
    ("items", "taken", "error"),
    [
        (["a", "b", "last", "c"], ["a", "b", "last"], None),
        (["a", "bad", "c"], ["a", "bad"], ValueError),
        (["a", "b", None], ["a", "b"], wire.CallError),
        (["a", wire.LinkError()], ["a"], wire.LinkError),
    ],
)
@pytest.mark.parametrize("waiting", range(5))
def test_draining_keeps_the_order_and_ends_with_the_first_reason(items, taken, error, waiting):
    items, seen = [m.Confirm(item) if isinstance(item, str) else item for item in items], []

    def take(message):
        seen.append(message.job)
        if message.job == "bad":
            raise ValueError
        return message.job == "last"

    async def main():
        inbox = wire.Inbox()
        for item in items[:waiting]:
            inbox.put(item)
        for item in items[waiting:]:
            asyncio.get_running_loop().call_soon(inbox.put, item)
        await inbox.drain(take)

    with pytest.raises(error) if error else nullcontext():
        asyncio.run(main())
    assert seen == taken


MIB = m.Blob(bytes(1 << 20))


def backlog(link):
    return link._backlog.size + link._transport.get_write_buffer_size()


async def turns(count=50):
    for _ in range(count):
        await asyncio.sleep(0)


async def deaf_pair(handler, *, watched=True):
    """Returns our end and theirs. Theirs does not read until its transport is told to."""
    theirs = asyncio.get_running_loop().create_future()

    async def handle(message, caller):
        if theirs.done():
            return await handler(message, caller)
        theirs.set_result(caller.link)
        return None

    ours = await wire.dial(await wire.listen("127.0.0.1", handle), handler, watched=watched)
    await ours.call(m.GetStatus())
    theirs.result()._transport.pause_reading()
    return ours, theirs.result()


@pytest.mark.parametrize("watched", [True, False])
def test_calls_wait_for_a_peer_that_does_not_read_and_those_given_up_are_never_sent(watched):
    seen = []

    async def handle(message, _):
        seen.append(len(message.data))

    async def main():
        ours, theirs = await deaf_pair(handle, watched=watched)
        calls = [ours.open(MIB) for _ in range(5000)]
        await turns()
        assert backlog(ours) < 20 << 20 and not ours.closed.is_set()
        for call in calls[100:]:
            call.close()
        unencodable = ours.open(m.Blob(object()))
        theirs._transport.resume_reading()
        assert await ours.call(m.Blob(b"last")) is None
        assert seen == [len(MIB.data)] * 100 + [4]
        with pytest.raises(TypeError):
            await unencodable.next()

    asyncio.run(main())


@pytest.mark.parametrize("pause", [False, True], ids=["at once", "after a wait"])
def test_results_wait_for_a_caller_that_does_not_read(pause):
    async def handle(*_):
        await turns(pause)
        return MIB

    async def main():
        ours, theirs = await deaf_pair(handle)
        calls = [theirs.open(m.GetStatus()) for _ in range(100)]
        await turns()
        assert 0 < backlog(ours) < 20 << 20
        theirs._transport.resume_reading()
        assert [await call.next() for call in calls] == [MIB] * 100

    asyncio.run(main())


@pytest.mark.parametrize("watched", [True, False])
def test_replies_that_pile_up_break_the_link_and_release_what_it_held(watched, monkeypatch):
    monkeypatch.setattr(wire, "_BACKLOG_LIMIT_BYTES", 32 << 20)
    sizes = []

    async def handle(_, caller):
        while True:
            caller.reply(MIB)
            sizes.append(backlog(caller.link))
            await asyncio.sleep(0)

    async def main():
        ours, theirs = await deaf_pair(handle, watched=watched)
        theirs.open(m.Follow())
        await asyncio.wait_for(ours.closed.wait(), 5)
        await turns()
        assert not ours._running and not ours._backlog.size and max(sizes) < 35 << 20

    asyncio.run(main())


def test_a_peer_that_reads_gets_messages_and_bursts_of_any_size(monkeypatch):
    monkeypatch.setattr(wire, "_BACKLOG_LIMIT_BYTES", 32 << 20)

    async def main():
        link = await wire.dial(await wire.listen("127.0.0.1", Holder().handle))
        blobs = [*[MIB] * 40, m.Blob(bytes(range(256)) * (200 << 10)), *[MIB] * 40]
        assert await asyncio.gather(*(link.call(blob, None) for blob in blobs)) == blobs

    asyncio.run(main())


@pytest.mark.parametrize(("reads", "watched"), [(False, True), (True, True), (False, False)])
def test_a_watched_peer_that_beats_is_given_up_only_if_it_reads_nothing(reads, watched):
    async def main():
        ours, theirs = await deaf_pair(Holder().handle, watched=watched)
        ours.open(m.Blob(bytes(64 << 20)))
        for _ in range(wire.SILENCE_LIMIT_S + 2):
            await turns()
            before = ours._backlog.size
            while reads and ours._backlog.size == before:
                theirs._transport.resume_reading()
                await turns(2)
                theirs._transport.pause_reading()
            theirs._send(wire._Op.BEAT)
            ours._tick()
        await turns()
        assert ours.closed.is_set() == (watched and not reads)

    asyncio.run(main())


def test_a_stall_of_our_own_does_not_time_a_call_out():
    async def main():
        loop, inbox = asyncio.get_running_loop(), wire.Inbox()
        waiting = asyncio.create_task(inbox.next(timeout=10))
        await turns()
        loop.time = lambda clock=loop.time: clock() + 60
        await turns()
        inbox.put(MIB)
        assert await waiting is MIB
        with pytest.raises(wire.CallError, match="no reply"):
            await inbox.next(timeout=0.01)

    asyncio.run(main())


def test_a_burst_of_callers_dials_once_even_if_the_first_leaves(monkeypatch):
    async def main():
        peers, address = wire.Peers(), await wire.listen("127.0.0.1", Holder().handle)
        monkeypatch.setattr(wire, "dial", dial := AsyncMock(side_effect=wire.dial))
        first, *others = (asyncio.create_task(peers.call(address, m.Blob(b"x"))) for _ in range(300))
        await turns(1)
        first.cancel()
        assert await asyncio.gather(*others) == [m.Blob(b"x")] * 299 and dial.call_count == 1

    asyncio.run(main())


def test_a_steps_plain_outputs_are_one_frame_and_nothing_overtakes_them(monkeypatch):
    frames, take_frame = [], wire.Link._take_frame
    monkeypatch.setattr(wire.Link, "_take_frame", lambda *given: frames.append(given) or take_frame(*given))
    callers, last = [], m.Output([bytearray(b"all fields")], 2.0, True)

    async def handle(_, caller):
        callers.append(caller)
        if len(callers) == 50:
            frames.clear()
            for number, each in enumerate(callers):
                each.reply(m.Output([], 1.0, False, tokens=[number]))
            callers[0].reply(last)
        await wire.until_closed()

    async def main():
        link = await wire.dial(await wire.listen("127.0.0.1", handle), watched=False)
        calls = [link.open(m.Follow()) for _ in range(50)]
        assert [(await call.next()).tokens for call in calls] == [[number] for number in range(50)]
        assert await calls[0].next() == last and len(frames) == 2

    asyncio.run(main())


@pytest.mark.parametrize("nbytes", [100, 40 << 20])
def test_a_jobs_request_arrives_writable_and_whole(nbytes):
    pixels = np.random.default_rng(0).integers(0, 256, (2, nbytes // 4), np.uint16)
    request = [b"head", pixels.data, b""]

    async def handle(job, _):
        assert not any(memoryview(part).readonly for part in job.request)  # torch warns of a tensor that is
        return m.Claimed(None) if [*map(bytes, job.request)] == [*map(bytes, request)] and job.id == "j" else None

    async def main():
        link = await wire.dial(await wire.listen("127.0.0.1", handle))
        assert await link.call(m.Job(id="j", stage="encoder", request=request)) == m.Claimed(None)

    asyncio.run(main())
