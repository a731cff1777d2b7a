import asyncio
import time
from types import SimpleNamespace

import pytest

from ray_epd.actors.fleet.registry import Registry
from ray_epd.app.proxy.media import cache
from ray_epd.app.proxy.media.cache import Aliases
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.media import AliasMeaning
from ray_epd.connectors.rpc.wire import dial, listen


def replica():
    membership = Membership()
    return SimpleNamespace(membership=membership, aliases=Aliases(membership))


async def start_fleet(replicas, address=None):
    address = address or await listen("127.0.0.1", Registry().handle)
    for one in replicas:

        async def learn(message, _, one=one):
            one.aliases.learn(message.items)

        one.membership.fleet = await dial(address, learn)
        one.watch = one.membership.fleet.open(m.Watch())
        await one.watch.next()
    return address


async def until_all_recall(replicas, alias, item):
    async with asyncio.timeout(30):
        while any(one.aliases.recall(alias) != item for one in replicas):
            await asyncio.sleep(0.001)


def test_no_replica_has_the_old_meaning_once_a_new_one_is_assigned():
    async def check():
        await start_fleet(replicas := [replica(), replica()])
        await replicas[0].aliases.assign({"camera": "first"})
        await until_all_recall(replicas, "camera", "first")
        for index, item in enumerate(["second", "third", "first"], 1):
            await replicas[index % 2].aliases.assign({"camera": item})
            assert [one.aliases.recall("camera") for one in replicas] == [item, item]

    asyncio.run(check())


def test_what_is_assigned_while_the_fleet_is_away_is_told_once_it_is_back(monkeypatch):
    monkeypatch.setattr(cache, "_RETRY_S", 0.05)

    async def check():
        first, second = replicas = [replica(), replica()]
        first.aliases.learn({"camera": AliasMeaning(1, "old")})
        await second.aliases.assign({"camera": "older"})
        await second.aliases.assign({"camera": "new"})
        await start_fleet(replicas)
        await until_all_recall(replicas, "camera", "new")

    asyncio.run(check())


def test_a_replica_that_finds_the_fleet_late_hears_what_it_has_missed():
    async def check():
        early, late = replicas = [replica(), replica()]
        for one in replicas:
            one.aliases.learn(dict.fromkeys(("camera", "door"), AliasMeaning(1, "old")))
        address = await start_fleet([early])
        await early.aliases.assign({"camera": "new", "door": "new"})
        await late.aliases.assign({"door": "newest"})
        await start_fleet([late], address)
        await until_all_recall(replicas, "camera", "new")
        await until_all_recall(replicas, "door", "newest")

    asyncio.run(check())


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("sent", [["new", "old"], ["old", "new"]])
def test_the_data_that_was_sent_last_stands_even_if_its_replica_knew_it_before(order, sent, monkeypatch):
    monkeypatch.setattr(cache, "_RETRY_S", 0.01)

    async def check():
        replicas = [replica(), replica()]
        for one, item in zip(replicas, sent, strict=True):
            one.aliases.learn({"camera": AliasMeaning(1, "old")})
            await one.aliases.assign({"camera": item})
        address = await start_fleet([replicas[order[0]]])
        await asyncio.sleep(0.03)
        await start_fleet([replicas[order[1]]], address)
        await asyncio.sleep(0.03)
        await until_all_recall(replicas, "camera", sent[-1])

    asyncio.run(check())


def test_a_repeat_just_after_the_fleets_return_beats_earlier_data_that_is_told_later(monkeypatch):
    monkeypatch.setattr(cache, "_RETRY_S", 0.01)

    async def check():
        early, late = replicas = [replica(), replica()]
        for one in replicas:
            one.aliases.learn({"camera": AliasMeaning(1, "usual")})
        await late.aliases.assign({"camera": "other"})
        address = await start_fleet([early])
        await early.aliases.assign({"camera": "usual"})
        await start_fleet([late], address)
        await asyncio.sleep(0.03)
        await until_all_recall(replicas, "camera", "usual")

    asyncio.run(check())


def test_new_data_replaces_that_from_a_node_whose_clock_is_ahead():
    async def check():
        await start_fleet(replicas := [replica(), replica()])
        ahead = AliasMeaning(time.time() + 3600, "old")
        for one in replicas:
            one.aliases.learn({"camera": ahead})
        await replicas[0].aliases.assign({"camera": "new"})
        assert replicas[1].aliases.recall("camera") == "new"

    asyncio.run(check())


def test_the_least_recently_used_alias_goes_first_and_an_earlier_meaning_replaces_none(monkeypatch):
    monkeypatch.setattr(cache, "_ALIASES_KEPT", 2)
    known = replica().aliases
    known.learn({"a": AliasMeaning(1, "1"), "b": AliasMeaning(1, "2")})
    known.recall("a")
    known.learn({"c": AliasMeaning(3, "3")})
    known.learn({"c": AliasMeaning(2, "older")})
    assert [known.recall(alias) for alias in "abc"] == ["1", None, "3"]
