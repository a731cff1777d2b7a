"""A small model of Serve, which runs the real `Fleet` and the proxies' real links to it.

New `args` replace the replicas of both deployments, new before old. A new `user_config` reconfigures the fleet in
place. A deployment whose new replicas keep failing to start is given up, and none of its replicas is replaced then.
"""

import asyncio
import json
from functools import lru_cache
from types import SimpleNamespace

from ray_epd.actors.control.launcher import SupersededError
from ray_epd.actors.fleet import deployment, serve_config
from ray_epd.app.proxy.http.heartbeat import Heartbeat
from ray_epd.app.proxy.http.proxy import Proxy
from ray_epd.app.proxy.observe.metrics import Observer
from ray_epd.app.proxy.pipeline.retry import Pipeline
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.configs import digests, schema
from ray_epd.configs.errors import DeploymentError
from ray_epd.connectors import messages as m
from tests.simulation.ray_double import Launcher
from tests.simulation.world import current

BROKEN_TEMPLATE = "broken"  # as `api.chat_template`, it keeps a proxy from starting
_PERIOD_S = 0.5
_TRIES = 3  # of a deployment's constructor, for each replica
_HUNG_S = 45  # three health checks in a row have timed out


def parse(args):
    return _parsed(json.dumps(args))


@lru_cache(64)
def _parsed(text):
    return schema.parse(json.loads(text))


class Replica:
    """Its `state` goes from "starting" to "running" or "failed", and then to "stopping"."""

    def __init__(self, serve, kind):
        self.serve, self.cluster, self.world = serve, serve.cluster, serve.world
        self.args, self.config, self.state = serve.entry["args"], serve.config, "starting"
        self.process = self.cluster.process(kind, kind)
        self.process.start(self._construct())

    async def _construct(self):
        await asyncio.sleep(self.world.rng.random())
        try:
            await self.start()
            state = "running"
        except DeploymentError:
            state = "failed"
        if self.state == "starting":
            self.state = state
            self.cluster.note(f"{self.process.name} is {state}")

    def retire(self):
        self.cluster.note(f"{self.process.name} is stopped")
        was_running, self.state = self.state == "running", "stopping"
        self.process.start(self._leave()) if was_running else self.process.kill()

    async def _leave(self):
        await self.finish()
        self.process.kill()


class FleetReplica(Replica):
    fleet = None

    async def start(self):
        self.fleet = deployment.Fleet.__new__(deployment.Fleet)
        await self.fleet.__init__(self.config, "")
        await self.reconfigure()

    async def reconfigure(self):
        self.user_config = self.serve.override(serve_config.FLEET).get("user_config", serve_config.NO_USER_CONFIG)
        await self.fleet.reconfigure(self.user_config)

    async def finish(self):
        await asyncio.sleep(self.world.rng.random())

    async def is_healthy(self):
        """Anything but being superseded is a bug, and fails the schedule."""
        try:
            await self.fleet.check_health()
        except SupersededError:
            return False
        return self.process.frozen_until < self.world.now + _HUNG_S


class ProxyReplica(Replica):
    """What `app/proxy/http/proxy.py` does, with a pause in place of vLLM's API layer."""

    def __init__(self, serve, kind):
        super().__init__(serve, kind)
        self.membership = self._membership = Membership(self.config)
        self.pipeline = Pipeline(self.membership, self.config.routing.split)
        self._observer = Observer(self.membership, self.process.name)
        self.requests = set()
        self.membership.subscribe(serve.on_members)
        self.cluster.proxies.append(self)

    async def start(self):
        membership, config = self.membership, self.config
        self.process.start(membership.follow(self._find_fleet, lambda *call: Proxy._answer_fleet(self, *call)))
        await membership.changed()
        identity = m.ProxyReport(
            id=self.process.name, version=digests.whole(config, ""), api=digests.api(config, ""), model=membership.model
        )
        self._heartbeat = Heartbeat(membership, identity, self.process.start(self._build(identity.api)))
        await self._heartbeat.admitted()

    async def _find_fleet(self):
        await asyncio.sleep(self.world.latency())
        return self.serve.ray.notes.get("address")

    async def _build(self, api):
        """The API layer needs a worker that has loaded with its config."""
        membership = self.membership
        while not any(
            worker.address and worker.role != "encoder" and worker.settings in membership.members.apis.get(api, ())
            for worker in membership.members.workers
        ):
            await membership.changed()
        await asyncio.sleep(self.world.rng.random())
        if self.config.api.get("chat_template") == BROKEN_TEMPLATE:
            self.membership.own_problem = lambda: "its chat template is broken"
        self.membership.subscribe(self._follow_config)

    def _follow_config(self, members):
        if members.live:
            self.pipeline.split = members.live.split

    async def finish(self):
        if self.requests:
            await asyncio.wait(self.requests, timeout=300)
        await self._heartbeat.leave()

    async def is_healthy(self):
        return not (self.membership.members.started and self.membership.own_problem())


class Deployment:
    def __init__(self, serve, kind, replica):
        self._serve, self._kind, self._replica = serve, kind, replica
        self.replicas, self.failures = [], 0

    def running(self):
        return [replica for replica in self.replicas if replica.state == "running" and not replica.process.dead]

    async def keep(self, wanted):
        args = self._serve.entry["args"]
        for replica in self.replicas:
            self.failures += replica.state == "failed" and replica.args == args
            outdated_start = replica.state == "starting" and replica.args != args
            sick = replica.state == "running" and not await replica.is_healthy()
            if replica.state == "failed" or outdated_start or sick:
                replica.process.kill()
        self.replicas = [replica for replica in self.replicas if not replica.process.dead]
        new = [replica for replica in self.replicas if replica.args == args and replica.state != "stopping"]
        if self.failures < _TRIES * wanted:
            self.replicas += [self._replica(self._serve, self._kind) for _ in range(wanted - len(new))]
        oldest_first = sorted(self.running(), key=lambda replica: replica.args == args)
        for replica in [*oldest_first[:-wanted], *(r for r in new[wanted:] if r.state == "starting")]:
            replica.retire()


class Serve:
    def __init__(self, ray, patch):
        self.ray, self.cluster, self.world = ray, ray.cluster, ray.world
        self.entry, self._deploys, self._read = None, 0, {}
        self.on_members = lambda members: None  # sees each list of members that a proxy gets
        self.on_repeat = lambda args: None  # sees each config that the fleet declares when Serve has it already
        self.fleets, self.proxies = Deployment(self, "fleet", FleetReplica), Deployment(self, "proxy", ProxyReplica)
        context = SimpleNamespace(app_name="app", runtime_env={})
        util = SimpleNamespace(get_node_ip_address=lambda: "fleet")
        patch.setattr(deployment, "ray", SimpleNamespace(get_runtime_context=lambda: context, util=util))
        patch.setattr(deployment, "serve", SimpleNamespace(get_replica_context=lambda: context))
        patch.setattr(deployment, "RayLauncher", lambda _: Launcher(ray, self))
        patch.setattr(deployment.metrics, "export_to_ray", lambda _: asyncio.sleep(0))
        patch.setattr(deployment, "parse", parse)
        patch.setattr(serve_config, "get", self._get)

    def _get(self, _):
        self._read[current.get()] = self._deploys
        return self.entry

    def deploy(self, args):
        self._deploys += 1
        self._put({"args": args})

    def declare(self, entry):
        """Serve cannot compare and set. A `serve deploy` between a fleet's read and write counts as the later."""
        if self._read.get(current.get()) == self._deploys:
            if entry["args"] == self.entry["args"]:
                self.on_repeat(serve_config.args_of(entry))
            self._put(entry)

    def _put(self, entry):
        if self.entry is None or entry["args"] != self.entry["args"]:
            self.config, self.proxies.failures = parse(entry["args"]), 0
        self.entry = entry
        self.cluster.note(f"Serve has config {serve_config.args_of(entry)['limits']['requests']}")

    def override(self, name):
        return next((given for given in self.entry.get("deployments", ()) if given["name"] == name), {})

    async def run(self):
        reconfiguring = {}
        while True:
            await self.fleets.keep(1)
            await self.proxies.keep(self.override(serve_config.PROXY).get("num_replicas", self.config.proxy.replicas))
            user_config = self.override(serve_config.FLEET).get("user_config", serve_config.NO_USER_CONFIG)
            for replica in self.fleets.running():
                idle = replica not in reconfiguring or reconfiguring[replica].done()
                if idle and replica.args == self.entry["args"] and replica.user_config != user_config:
                    reconfiguring[replica] = replica.process.start(replica.reconfigure())
            await asyncio.sleep(_PERIOD_S)
