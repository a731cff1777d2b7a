"""`epd rollback`, and the versions that the status lists."""

import asyncio

import msgspec

from ray_epd.actors.control import events as e
from ray_epd.actors.control import preview
from ray_epd.actors.control.serve_sync import args_of
from ray_epd.actors.control.spec import Version
from ray_epd.actors.control.supervisor.requests import _version_to_return_to
from ray_epd.connectors import messages as m
from tests.simulation.ray_double import REFUSED
from tests.unit.actors.control.running import THREE_ROLES, apply, changed, outcome, roll_back, status, until, workers
from tests.unit.actors.control.states import after, fleet, version


def test_it_returns_to_the_config_before_and_a_second_one_undoes_it(on_a_running_fleet):
    async def check(operations, _):
        operations.ray.add_node(3)
        assert await roll_back(operations) == m.Refused("no other config has served since the application was deployed")
        await outcome(operations, (await apply(operations, model="second")).update)
        for model in ("model-1", "second"):
            assert (await outcome(operations, (await roll_back(operations)).update)).state == "done"
            assert [proxy.config.model for proxy in operations.serve.proxies.running()] == [model]
            assert {operations.ray.actors[w.id].version.config.model for w in status(operations).workers} == {model}
            assert operations.serve.entry["args"]["model"] == model

    on_a_running_fleet(check, **THREE_ROLES)


def test_during_an_update_or_after_a_failed_deploy_it_returns_to_the_last_good_config(on_a_running_fleet):
    async def check(operations, _):
        operations.ray.add_node(3)
        await outcome(operations, (await apply(operations, limits={"requests": 2})).update)
        await asyncio.sleep(2)
        good, before = changed(operations), workers(operations)
        await apply(operations, model="unwanted")
        await outcome(operations, (await roll_back(operations)).update)
        await until(lambda: args_of(operations.serve.entry) == good)
        operations.serve.deploy(good | {"engine": {"max_num_seqs": REFUSED}})
        await until(lambda: "epd rollback" in (status(operations).error or ""))
        await outcome(operations, (await roll_back(operations)).update)
        await until(lambda: args_of(operations.serve.entry) == good and status(operations).state == "ready")
        assert workers(operations) == before

    on_a_running_fleet(check, **THREE_ROLES)


def test_it_waits_for_the_old_proxies_if_new_ones_serve_already(on_a_running_fleet):
    async def check(operations, _):
        proxies = operations.serve.proxies
        (old,) = proxies.running()
        old.requests.add(stream := asyncio.Future())  # which keeps the update from ending
        await apply(operations, api={"response_role": "other"})
        await until(lambda: old not in proxies.running())
        update = (await roll_back(operations)).update
        stream.set_result(None)
        assert (await outcome(operations, update)).state == "done"
        assert [proxy.config.api for proxy in proxies.running()] == [{}]

    on_a_running_fleet(check)


def test_while_an_update_is_undone_it_returns_to_the_last_good_config_and_no_further():
    state = fleet(version(model="second"), to=version(model="third")).with_spec(previous=version(model="first"))
    assert _version_to_return_to(after(state, e.EndUpdate("it crashed"))).config.model == "second"


def test_it_brings_back_a_runtime_env_but_not_the_packages_of_the_nodes():
    old = version()
    old.config._release = "0.0.1"
    upgraded = fleet(version(limits={"requests": 2})).with_spec(previous=Version.of(old.config, "", {}))
    assert _version_to_return_to(upgraded).model == upgraded.current.model
    new = Version.of(old.config, "other", {"env_vars": {"TOKEN": "SECRET"}})
    target = _version_to_return_to(fleet(new).with_spec(previous=old))
    assert preview.differences(new, target) == [m.Difference("runtime_env.env_vars.TOKEN", "(set)", "(not set)")]


def test_the_status_lists_the_last_five_versions_without_their_secrets(on_a_running_fleet):
    async def check(operations, _):
        for number in range(2, 9):
            answer = await apply(operations, limits={"requests": number}, api={"api_key": f"SECRET-{number}"})
            await outcome(operations, answer.update)
        versions = status(operations).versions
        assert [(v.update, v.config["limits"]["requests"]) for v in versions] == [(n, n) for n in range(4, 9)]
        assert [change.key for change in versions[-1].changes] == ["api.api_key", "limits.requests"]
        assert b"SECRET" not in msgspec.json.encode(versions)

    on_a_running_fleet(check)
