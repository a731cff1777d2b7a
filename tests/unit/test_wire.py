import asyncio
from contextlib import nullcontext

import pytest
from msgspec.structs import replace

from ray_epd.connectors import messages as m
from ray_epd.connectors import wire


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
