import asyncio
from types import SimpleNamespace

from ray_epd.actors.fleet.registry import Registry
from ray_epd.app.media import cache
from ray_epd.app.media.cache import Aliases
from ray_epd.app.routing.membership import Membership
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import dial, listen


def replica():
    membership = Membership()
    return SimpleNamespace(membership=membership, aliases=Aliases(membership))


async def start_fleet(replicas, address=None):
    address = address or await listen("127.0.0.1", Registry(m.Members).handle)
    for one in replicas:

        async def learn(message, _, one=one):
            one.aliases.hear(message.items)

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
        first.aliases.learn({"camera": "old"})
        await second.aliases.assign({"camera": "older"})
        await second.aliases.assign({"camera": "new"})
        await start_fleet(replicas)
        await until_all_recall(replicas, "camera", "new")

    asyncio.run(check())


def test_a_replica_that_finds_the_fleet_late_hears_what_it_has_missed():
    async def check():
        early, late = replicas = [replica(), replica()]
        for one in replicas:
            one.aliases.learn({"camera": "old", "door": "old"})
        address = await start_fleet([early])
        await early.aliases.assign({"camera": "new", "door": "new"})
        await late.aliases.assign({"door": "newest"})
        await start_fleet([late], address)
        await until_all_recall(replicas, "camera", "new")
        await until_all_recall(replicas, "door", "newest")

    asyncio.run(check())


def test_the_least_recently_used_alias_goes_first_and_a_lent_one_replaces_none(monkeypatch):
    monkeypatch.setattr(cache, "_ALIASES_KEPT", 2)
    known = replica().aliases
    known.learn({"a": "1", "b": "2"})
    known.recall("a")
    known.learn_if_unknown("c", "3")
    known.learn_if_unknown("c", "older")
    assert [known.recall(alias) for alias in "abc"] == ["1", None, "3"]
