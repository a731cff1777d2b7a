"""The saved state: who may write it, and that what earlier releases have saved still opens."""

import asyncio
from pathlib import Path

import msgspec
import pytest

from ray_epd.actors.control import store, summary
from ray_epd.actors.control.spec import Version
from ray_epd.actors.control.state import State
from ray_epd.actors.control.store import StateStore, SupersededError
from ray_epd.actors.control.supervisor import chores
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import parse
from ray_epd.connectors import messages as m
from tests.unit.actors.control.running import changed, status, until, workers
from tests.unit.actors.control.states import ADDRESS, at_rest, fleet, version

SAVED = Path(__file__).parent / "saved"


class InMemory(dict):
    async def numbers(self):
        return list(self)

    async def get(self, number):
        return super().get(number)

    async def create(self, number, value):
        return self.setdefault(number, value) is value

    async def delete(self, number):
        del self[number]


@pytest.mark.parametrize("later_saves", [1, 5])
def test_a_fleet_cannot_save_once_another_has(later_saves):
    async def check():
        revisions, other = InMemory(), m.Address("other", 2, "")
        old, new = StateStore(revisions), StateStore(revisions)
        await old.write(ADDRESS, State())
        await new.read()
        await old.confirm()  # reading has ended nobody's lead
        for _ in range(later_saves):
            await new.write(other, State())
        with pytest.raises(SupersededError):
            await old.write(ADDRESS, fleet(version()))
        assert (await new.read(), await new.leader()) == (State(), other)
        await new.write(other, State())
        assert len(revisions) == 1

    asyncio.run(check())


def test_a_config_comes_back_as_it_was_saved():
    args = {"limits": {"media_networks": ["10.0.0.0/8"], "memory": "1GiB"}, "targets": {"token_gap": "50ms"}}
    args |= {"engine": {"additional_config": {"a": [1.5, None]}}, "decode": {"engine": {"additional_config.c": 2}}}
    state = fleet(Version.of(parse({"model": "m", "device": "cuda"} | args), "", {"env_vars": {"A": "1"}}))
    assert store.decode(store.encode(ADDRESS, state)) == state


def test_a_state_of_format_1_opens_whole_and_its_rollout_goes_on():
    """The file has a fleet in the middle of its third update. Never write it again: add a file for a new format."""
    value = (SAVED / "format_1.msgpack").read_bytes()
    state = store.decode(value)

    def has_all(now, then):
        if isinstance(then, dict):
            return all(key in now and has_all(now[key], part) for key, part in then.items())
        if isinstance(then, list):
            return len(now) >= len(then) and all(map(has_all, now, then))
        return now == then

    assert has_all(*(msgspec.msgpack.decode(saved)["state"] for saved in (store.encode(ADDRESS, state), value)))
    assert (state.current.config.model, state.target.number, state.spec.previous.number) == ("model-1", 3, 1)
    assert sum(worker.state == "ready" for worker in summary.members(state).workers) == 3
    assert {chore.kind for chore in chores.due(at_rest(state))} >= {"watch", "watch pool", "step"}


def test_a_fleet_that_cannot_read_the_state_says_why_and_leaves_the_running_one_alone(on_a_running_fleet, monkeypatch):
    async def check(operations, leader):
        before, decode = workers(operations), store.decode

        def as_an_older_release(value):
            return decode(msgspec.msgpack.encode(msgspec.msgpack.decode(value) | {"format": store.FORMAT + 1}))

        monkeypatch.setattr(store, "decode", as_an_older_release)
        good = changed(operations)
        operations.serve.deploy(good | {"model": "other"})
        await until(lambda: "a later release of ray-epd" in (status(operations).error or ""))
        await until(lambda: operations.serve.entry["args"] == good and status(operations).state == "ready")
        assert [replica.fleet for replica in operations.serve.fleets.running()] == [leader]
        assert workers(operations) == before

    on_a_running_fleet(check)


def test_a_state_that_does_not_fit_its_format_is_named():
    saved = msgspec.msgpack.decode(store.encode(ADDRESS, fleet(version())))
    saved["state"]["spec"]["current"]["config"]["args"]["key_of_a_later_release"] = "SECRET"
    with pytest.raises(
        DeploymentError, match=r"(?s)cannot take over .*key_of_a_later_release.*deploy it again"
    ) as raised:
        store.decode(msgspec.msgpack.encode(saved))
    assert "SECRET" not in str(raised.value)
