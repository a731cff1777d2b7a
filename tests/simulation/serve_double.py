"""A small model of Serve, which runs the real `Fleet` and the proxies' real links to it.

New `args` replace the replicas of both deployments, new before old. A new `user_config` reconfigures the fleet in
place. A deployment whose new replicas keep failing is given up, and none of its replicas is replaced then. The fleet
reads and writes the config through the real `RayServeLink`, so this also has the few methods of Serve's controller that
it calls.
"""

import asyncio
import json
from functools import lru_cache
from types import SimpleNamespace

from ray.serve._private.deploy_utils import get_app_code_version
from ray.serve.schema import ServeApplicationSchema, ServeDeploySchema

from ray_epd.actors.control import serve_sync
from ray_epd.actors.control.store import StateStore
from ray_epd.actors.control.supervisor import writer
from ray_epd.actors.fleet import deployment, serve_link
from ray_epd.app.proxy.http.heartbeat import Heartbeat
from ray_epd.app.proxy.http.proxy import Proxy
from ray_epd.app.proxy.observe.metrics import Observer
from ray_epd.app.proxy.pipeline.retry import Pipeline
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.configs import digests, schema
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.file import FLEET, IMPORT_PATH, PROXY
from ray_epd.connectors import messages as m
from tests.simulation.ray_double import Launcher, Revisions
from tests.simulation.world import current

# Values of `api.chat_template` that keep a proxy from starting, and a fleet before or after it has taken over
BROKEN_TEMPLATE, FLEET_FAILS_EARLY, FLEET_FAILS_LATE = "broken", "early", "late"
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

    error = "its process has died"

    def __init__(self, serve, kind):
        self.serve, self.cluster, self.world = serve, serve.cluster, serve.world
        self.code_version, self.config, self.state = serve.code_version, serve.config, "starting"
        self.process = self.cluster.process(kind, kind)
        self.process.context_of_serve = SimpleNamespace(app_name="app", code_version=serve.code_version)
        self.process.start(self._construct())

    async def _construct(self):
        await asyncio.sleep(self.world.rng.random())
        try:
            await self.start()
            state = "running"
        except DeploymentError as error:
            state, self.error = "failed", str(error)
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
        self.fleet, flaw = deployment.Fleet.__new__(deployment.Fleet), self.config.api.get("chat_template")
        if flaw != FLEET_FAILS_EARLY:
            await self.fleet.__init__(self.config, "")
        if flaw in (FLEET_FAILS_EARLY, FLEET_FAILS_LATE):
            await asyncio.sleep(self.world.rng.random())
            raise DeploymentError("the fleet is broken")
        await self.reconfigure()

    async def reconfigure(self):
        self.user_config = self.serve.user_config
        await self.fleet.reconfigure(self.user_config)

    async def finish(self):
        await asyncio.sleep(self.world.rng.random())

    async def is_healthy(self):
        """An error is a bug, and fails the schedule."""
        await self.fleet.check_health()
        return self.process.frozen_until < self.world.now + _HUNG_S


class ProxyReplica(Replica):
    """What `app/proxy/http/proxy.py` does, with a pause in place of vLLM's API layer."""

    breaks = property(lambda self: self.config.api.get("chat_template") == BROKEN_TEMPLATE)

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
        self.process.start(
            membership.follow(
                StateStore(Revisions(self.serve.ray)).leader, lambda *call: Proxy._answer_fleet(self, *call)
            )
        )
        await membership.changed()
        identity = m.ProxyReport(
            id=self.process.name, version=digests.whole(config, ""), api=digests.api(config, ""), model=membership.model
        )
        self._heartbeat = Heartbeat(membership, identity, self.process.start(self._build(identity.api)))
        await self._heartbeat.admitted()

    async def _build(self, api):
        """The API layer needs a worker that has loaded with its config."""
        membership = self.membership
        while not any(
            worker.address and worker.role != "encoder" and worker.settings in membership.members.apis.get(api, ())
            for worker in membership.members.workers
        ):
            await membership.changed()
        await asyncio.sleep(self.world.rng.random())
        if self.breaks:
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
        self.replicas, self.failures, self.error = [], 0, None  # the error is set once Serve has given up
        self._is_rolling = True

    def running(self):
        return [replica for replica in self.replicas if replica.state == "running" and not replica.process.dead]

    status = property(lambda self: "DEPLOY_FAILED" if self.error else "UPDATING" if self._is_rolling else "HEALTHY")

    def roll(self):
        self.failures, self.error, self._is_rolling = 0, None, True

    async def keep(self, wanted):
        wanted_code = self._serve.code_version
        for replica in self.replicas:
            outdated_start = replica.state == "starting" and replica.code_version != wanted_code
            sick = replica.state == "running" and not await replica.is_healthy()
            if replica.state == "failed" or outdated_start or sick:
                replica.process.kill()
            if (
                replica.process.dead
                and replica.code_version == wanted_code
                and replica.state != "stopping"
                and self._is_rolling
            ):
                self.failures += 1
                self.error = replica.error if self.failures >= _TRIES * wanted else None
        self.replicas = [replica for replica in self.replicas if not replica.process.dead]
        new = [
            replica for replica in self.replicas if replica.code_version == wanted_code and replica.state != "stopping"
        ]
        self._is_rolling &= not len(self.replicas) == len(new) == len(self.running()) == wanted
        if not self.error:
            self.replicas += [self._replica(self._serve, self._kind) for _ in range(wanted - len(new))]
        oldest_first = sorted(self.running(), key=lambda replica: replica.code_version == wanted_code)
        for replica in [*oldest_first[:-wanted], *(r for r in new[wanted:] if r.state == "starting")]:
            replica.retire()


class Serve:
    def __init__(self, ray, patch):
        self.ray, self.cluster, self.world = ray, ray.cluster, ray.world
        self.entry, self.other = None, None  # our application's, and the `args` of a second one if there is one
        self.deployed_at, self.down_until = 0.0, 0.0
        self.on_members = lambda members: None  # sees each list of members that a proxy gets
        self.fleets, self.proxies = Deployment(self, "fleet", FleetReplica), Deployment(self, "proxy", ProxyReplica)
        self.application_state_manager = self
        util, context = SimpleNamespace(get_node_ip_address=lambda: "fleet"), SimpleNamespace(runtime_env={})
        patch.setattr(deployment, "ray", SimpleNamespace(get_runtime_context=lambda: context, util=util))
        patch.setattr(deployment, "serve", SimpleNamespace(get_replica_context=lambda: current.get().context_of_serve))
        patch.setattr(deployment, "RayLauncher", lambda _: Launcher(ray))
        patch.setattr(deployment, "RayRevisions", lambda _: Revisions(ray))
        patch.setattr(deployment.metrics, "export_to_ray", lambda *_: asyncio.sleep(0))
        patch.setattr(serve_link, "_in_controller", self._in_controller)
        patch.setattr(writer, "time", self.world.time)

    is_down = property(lambda self: self.world.now < max(self.down_until, self.ray.down_until))
    user_config = property(lambda self: self.override(FLEET).get("user_config", serve_sync.NO_USER_CONFIG))

    def deploy(self, args, other=None):
        """`serve deploy` of a file with our application, and with another if its `args` are given."""
        applications = [{"name": "app", "import_path": IMPORT_PATH, "args": args}]
        applications += [{"name": "other", "import_path": "other:app", "args": other, "route_prefix": "/o"}] * bool(
            other
        )
        self.apply_config(ServeDeploySchema(applications=applications), self.world.now + 1)

    def restart_controller(self, seconds):
        """The next controller stops the replicas whose constructor has not returned."""
        self.down_until = self.world.now + seconds
        for replica in self.proxies.replicas:
            if replica.state == "starting":
                self.world.call_later(seconds, lambda r=replica: r.state == "starting" and r.retire())

    def override(self, name):
        return next((given for given in self.entry.get("deployments", ()) if given["name"] == name), {})

    async def run(self):
        reconfiguring = {}
        while True:
            if not self.is_down:
                await self.fleets.keep(1)
                await self.proxies.keep(self.override(PROXY).get("num_replicas", self.config.proxy.replicas))
                for replica in self.fleets.running():
                    idle = replica not in reconfiguring or reconfiguring[replica].done()
                    if idle and replica.code_version == self.code_version and replica.user_config != self.user_config:
                        reconfiguring[replica] = replica.process.start(replica.reconfigure())
            await asyncio.sleep(_PERIOD_S)

    # The controller

    async def _in_controller(self, function):
        await asyncio.sleep(self.world.latency())
        while self.is_down:
            await asyncio.sleep(_PERIOD_S)
        result = function(self)
        await asyncio.sleep(self.world.latency())
        return result

    def apply_config(self, config, deployment_time):
        self._checkpoint, self.deployed_at = config, deployment_time
        entries = {app.name: app.model_dump(exclude_unset=True) for app in config.applications}
        code_version = get_app_code_version(ServeApplicationSchema.model_validate(entries["app"]))
        if self.entry is None or code_version != self.code_version:
            self.config, self.code_version = parse(entries["app"]["args"]), code_version
            self.fleets.roll()
            self.proxies.roll()
        self.entry, self.other = entries["app"], entries.get("other", {}).get("args")
        self.cluster.note(f"Serve has config {serve_sync.args_of(self.entry)['limits']['requests']}")

    def _read_config_checkpoint(self):
        return self.deployed_at, self._checkpoint.model_copy(), None

    def list_app_statuses(self, _):
        ours = "DEPLOY_FAILED" if self.fleets.error or self.proxies.error else "RUNNING"
        statuses = {"app": ours} | ({"other": "RUNNING"} if self.other else {})
        return {name: SimpleNamespace(status=status, message="") for name, status in statuses.items()}

    def get_deployments_statuses(self, _):
        both = {FLEET: self.fleets, PROXY: self.proxies}
        return [SimpleNamespace(name=name, status=found.status, message=found.error) for name, found in both.items()]
