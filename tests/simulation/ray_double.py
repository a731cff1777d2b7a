"""A small model of Ray: nodes with a few devices each, a key-value store, and a `Launcher` on top of them."""

import asyncio
import contextvars
from dataclasses import dataclass, field

from ray_epd.actors.control import store
from ray_epd.actors.control.status import Survey
from ray_epd.actors.transport_choice import Choice
from ray_epd.actors.weights.model_files import ModelFiles
from ray_epd.actors.worker.spec import Configured, Started, Whereabouts
from ray_epd.configs import digests
from ray_epd.configs.errors import DeploymentError
from ray_epd.connectors.messages.engine_limits import EngineLimits

# Values of `max_num_seqs` that stand for configs which cannot work
REFUSED, DIES_LOADING = 1001, 1002


@dataclass(eq=False)
class Actor:
    id: str
    role: str  # or "connector"
    version: object
    born: float
    placed: asyncio.Future
    process: object = None  # once it is placed
    address: object = None  # once it has started
    harmed: bool = False  # a fault has killed it, or hung it for long
    once: dict = field(default_factory=dict)  # the tasks of the calls that it does not repeat

    alive = property(lambda self: self.process is not None and not self.process.dead)
    devices = property(lambda self: 0 if self.role == "connector" else self.version.config.ranks(self.role))


class Ray:
    """A worker keeps its devices until it is removed, even if it has died."""

    def __init__(self, cluster):
        self.cluster, self.world, self.rng = cluster, cluster.world, cluster.rng
        self.on_remove = lambda actor: None  # sees each actor before it is killed
        self.nodes, self.draining = {}, {}  # the devices of each node that lives, and when each that drains will go
        self.actors, self.all_actors = {}, {}  # by id; the second has the removed ones too
        self.revisions, self.down_until = {}, 0.0  # the key-value store, and when the head node answers again
        self.failing_starts = 0  # so many of the next engines or connectors fail by bad luck

    saved = property(lambda self: store.decode(self.revisions[max(self.revisions)]))

    def ask(self, function, *args):
        """A call to the head node. It waits while that is down, and takes effect even if the caller has gone."""
        answer = self.world.create_future()

        def obey():
            if self.world.now < self.down_until:
                self.world.call_at(self.down_until + self.world.latency(), obey, context=contextvars.Context())
                return
            result = function(*args)
            if not answer.done():
                answer.set_result(result)

        self.world.call_at(self.world.now + self.world.latency(), obey, context=contextvars.Context())
        return answer

    def add_node(self, devices):
        self.nodes[node := f"n{next(self.cluster.serials)}"] = devices
        self.cluster.note(f"node {node} joins with {devices} devices")
        self._place()

    def leave_spare(self, spare):
        """Takes away every free device, and puts so many on one node, old or new."""
        self.failing_starts = 0
        self.nodes = {node: used for node in self.nodes if (used := sum(actor.devices for actor in self.on(node)))}
        self.draining = {node: end for node, end in self.draining.items() if node in self.nodes}
        if self.rng.random() < 0.6:
            self.nodes[self.rng.choice([*self.nodes])] += spare
        elif spare:
            self.add_node(spare)

    def lose_node(self, node, *, silently=False):
        self.cluster.note(f"node {node} is gone")
        self.nodes.pop(node, None)
        self.draining.pop(node, None)
        for actor in self.on(node):
            actor.harmed = True
            actor.process.kill(silently)

    def on(self, node):
        return [actor for actor in self.actors.values() if actor.process and actor.process.node == node]

    def create(self, name, role, version, node=None):
        if name in self.actors:
            return self.actors[name]
        actor = Actor(name, role, version, self.world.now, self.world.create_future())
        self.actors[name] = self.all_actors[name] = actor
        if node:
            self._start(actor, node)
        self._place()
        return actor

    def remove(self, name):
        if actor := self.actors.get(name):
            self.on_remove(actor)
            del self.actors[name]
            actor.process.kill() if actor.process else actor.placed.set_result(None)
            self._place()

    def _place(self):
        for actor in self.actors.values():
            if actor.process is None:
                free = {node: has - sum(a.devices for a in self.on(node)) for node, has in self.nodes.items()}
                if nodes := [node for node in free if free[node] >= actor.devices and node not in self.draining]:
                    self._start(actor, self.rng.choice(nodes))

    def _start(self, actor, node):
        actor.process = self.cluster.process(actor.id, node, numbered=False)
        actor.placed.set_result(None)
        if node not in self.nodes:
            actor.process.kill()


class Revisions:
    def __init__(self, ray):
        self._ask, self._values = ray.ask, ray.revisions

    async def numbers(self):
        return await self._ask(list, self._values)

    async def get(self, number):
        return await self._ask(self._values.get, number)

    async def create(self, number, value):
        return await self._ask(self._values.setdefault, number, value) is value

    async def delete(self, number):
        await self._ask(self._values.pop, number, None)


class Launcher:
    """One fleet's."""

    def __init__(self, ray):
        self._ray, self._cluster, self._world = ray, ray.cluster, ray.world

    async def prepare(self):
        await self._pause()

    async def survey(self):
        def look():
            nodes = {node: {"CPU": 64, "GPU": devices} for node, devices in self._ray.nodes.items()}
            return Survey(nodes, dict(self._ray.draining))

        return await self._ray.ask(look)

    async def actors(self):
        return await self._ray.ask(list, self._ray.actors)

    async def reserve(self, worker, role, version, commit):
        actor = await self._ray.ask(self._ray.create, worker, role, version)
        await asyncio.shield(actor.placed)

    async def locate(self, worker):
        actor = await self._call(worker, self._pause())
        return Whereabouts(actor.process.node, 1, ("cuda",))

    async def choose_transport(self, version, workers):
        for worker in workers:
            await self._call(worker.id, self._pause())
        return Choice("mooncake", "rdma")

    async def configure(self, worker, choice):
        actor = await self._call(worker, self._pause(0.3))
        return _configured(worker, actor.role, actor.version)

    async def check(self, role, version, commit, node):
        await self._ray.ask(int)
        await self._pause(1)
        return _configured(role, role, version)

    async def load(self, worker, weights):
        return await self._once(self._ray.all_actors[worker], self._load, weights)

    async def _load(self, actor, weights):
        await self._pause(1)
        config = actor.version.config
        if config.engine_of(actor.role).get("max_num_seqs") == DIES_LOADING or self._is_unlucky():
            return DeploymentError(f"{actor.id}: the engine did not start")
        values = digests.kv_values(config, actor.role) + weights
        member = await self._cluster.start_worker(actor.process, actor.role, config.model, values)
        actor.address = member.address
        self._cluster.servers[actor.process].embeddings.weights = weights
        return Started(
            address=member.address,
            kv_tokens=member.kv_tokens,
            cache=member.cache,
            tasks=(),
            takes_media=True,
            limits=EngineLimits(),
        )

    async def probe_kv(self, prefill, decode):
        for member in (decode, prefill):
            await self._call(member.id, self._pause())

    async def probe_media(self, worker, sample):
        await self._call(worker, self._pause())

    async def relabel(self, worker, role):
        await self._call(worker, self._pause())
        self._cluster.seen["relabelled"] += 1

    async def start_connector(self, connector, node, version):
        actor = await self._ray.ask(self._ray.create, connector, "connector", version, node)
        return await self._once(actor, self._start_pool)

    async def _start_pool(self, actor):
        if self._is_unlucky():
            return DeploymentError(f"{actor.id}: it did not start")
        info = await self._cluster.start_pool(actor.process)
        actor.address = info.address
        return info

    async def cause_of_death(self, actor):
        await self._pause()

    async def remove(self, actor):
        await self._ray.ask(self._ray.remove, actor)

    def _is_unlucky(self):
        unlucky = self._ray.failing_starts > 0
        self._ray.failing_starts -= unlucky
        return unlucky

    async def _pause(self, longest=0):
        await asyncio.sleep(self._world.latency() + longest * self._world.rng.random())

    async def _call(self, name, work):
        """Has the actor of this name do the work, and returns the actor."""
        if (actor := self._ray.all_actors[name]).alive:
            await self._result(actor, actor.process.start(work))
            return actor
        work.close()
        return await self._result(actor, None)

    async def _once(self, actor, method, *args):
        """A second call, from any fleet, gets the result of the first. `method` returns its error."""
        if method.__name__ in actor.once:
            self._cluster.seen["adopted"] += 1
        elif actor.alive:
            actor.once[method.__name__] = actor.process.start(method(actor, *args))
        if isinstance(result := await self._result(actor, actor.once.get(method.__name__)), DeploymentError):
            raise result
        return result

    async def _result(self, actor, task):
        if actor.alive:
            await asyncio.wait([task, actor.process.ended], return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                return task.result()
        raise DeploymentError(f"{actor.id}: its process was killed or has crashed")


def _configured(who, role, version):
    if version.config.engine_of(role).get("max_num_seqs") == REFUSED:
        raise DeploymentError(f"{who}: vLLM refuses the config")
    return Configured("bfloat16", b"front end", files=ModelFiles("the same for every model"))
