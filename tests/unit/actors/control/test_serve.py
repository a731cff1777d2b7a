"""The fleet and Serve's config, in cases that the seeded schedules do not have."""

import asyncio

from ray.serve.schema import ServeDeploySchema

from ray_epd.actors.fleet.serve_link import RayServeLink
from ray_epd.configs.file import FLEET, PROXY
from ray_epd.connectors import messages as m
from tests.simulation import wishes
from tests.simulation.cluster import simulate
from tests.simulation.operations import Operations
from tests.simulation.serve_double import BROKEN_TEMPLATE, ProxyReplica
from tests.unit.actors.control.running import THREE_ROLES, apply, changed, outcome, status, until


def deploy(serve, **entry):
    serve.apply_config(ServeDeploySchema(applications=[serve.entry | entry]), serve.world.now + 1)


def test_a_write_neither_overwrites_a_deploy_nor_drops_an_application_that_came_after_its_reading(on_a_running_fleet):
    async def check(operations, _):
        serve, link = operations.serve, RayServeLink("app")
        reading = await link.read()
        serve.deploy(serve.entry["args"], {"number": 1})
        await link.write(entry := reading.entry | {"route_prefix": "/ours"}, instead_of=reading)
        assert "route_prefix" not in serve.entry
        await link.write(entry, instead_of=await link.read())
        assert (serve.entry["route_prefix"], serve.other) == ("/ours", {"number": 1})

    on_a_running_fleet(check)


def test_an_apply_whose_entry_serve_would_refuse_is_refused(on_a_running_fleet):
    async def check(operations, _):
        deploy(operations.serve, deployments=[{"name": PROXY, "autoscaling_config": {"max_replicas": 2}}])
        await asyncio.sleep(10)
        answer = await apply(operations, proxy={"replicas": 2})
        assert isinstance(answer, m.Refused) and "num_replicas" in answer.reason

    on_a_running_fleet(check)


def test_a_new_fleet_takes_over_though_serve_answers_more_slowly_than_the_old_one_saves(
    on_a_running_fleet, monkeypatch
):
    async def slowly(link, read=RayServeLink.read):
        await asyncio.sleep(2.5)
        return await read(link)

    async def check(operations, _):
        monkeypatch.setattr(RayServeLink, "read", slowly)
        update = (await apply(operations, api={"response_role": "other"})).update
        assert (await outcome(operations, update, within=60)).state == "done"

    on_a_running_fleet(check)


def test_a_deploy_that_has_failed_is_tried_again_by_an_apply(on_a_running_fleet, monkeypatch):
    async def check(operations, _):
        broken = changed(operations, api={"chat_template": BROKEN_TEMPLATE})
        operations.serve.deploy(broken)
        await until(lambda: operations.serve.proxies.error)
        monkeypatch.setattr(ProxyReplica, "breaks", False)
        operations.serve.deploy(broken)
        await until(lambda: "use `epd apply`" in status(operations).events[-1].message)
        assert (await outcome(operations, (await apply(operations)).update)).error is None

    on_a_running_fleet(check)


def test_a_config_that_was_exported_after_an_apply_starts_on_a_new_cluster(monkeypatch):
    async def schedule(operations):
        serve, args = operations.serve, wishes.first_args(operations.rng, "auto") | THREE_ROLES | {"autoscale": None}
        operations.ray.add_node(3)
        serve.deploy(args)
        deploy(serve, deployments=[{"name": FLEET, "user_config": {"args": args | {"limits": {"requests": 2}}}}])
        operations.world.started.append(asyncio.create_task(serve.run()))
        await until(serve.fleets.running, within=30)
        assert operations.ray.saved.current.config.limits.requests == 2

    simulate([0], lambda cluster: schedule(Operations(cluster, monkeypatch)))
