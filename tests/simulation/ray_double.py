"""A small model of Ray: nodes with a few devices each, the owner of the actors, and a `Launcher` on top of them."""

import asyncio
import contextvars
from dataclasses import dataclass

from ray_epd.actors.control.launcher import SupersededError
from ray_epd.actors.control.state import Survey
from ray_epd.actors.transport_choice import Choice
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

    alive = property(lambda self: self.process is not None and not self.process.dead)
    devices = property(lambda self: 0 if self.role == "connector" else self.version.config.ranks(self.role))


class Ray:
    """A worker keeps its devices until it is removed, even if it has died."""

    def __init__(self, cluster):
        self.cluster, self.world, self.rng = cluster, cluster.world, cluster.rng
        self.on_remove = lambda actor: None  # sees each actor before it is killed
        self.nodes, self.draining = {}, set()  # the number of devices of each node that lives
        self.actors, self.all_actors = {}, {}  # by id; the second has the removed ones too
        self.term, self.notes = 0, {}
        self.failing_starts = 0  # so many of the next engines or connectors fail by bad luck

    def add_node(self, devices):
        self.nodes[node := f"n{next(self.cluster.serials)}"] = devices
        self.cluster.note(f"node {node} joins with {devices} devices")
        self._place()

    def leave_spare(self, spare):
        """Takes away every free device, and puts so many on one node, old or new."""
        self.failing_starts = 0
        self.nodes = {node: used for node in self.nodes if (used := sum(actor.devices for actor in self.on(node)))}
        self.draining &= self.nodes.keys()
        if self.rng.random() < 0.6:
            self.nodes[self.rng.choice([*self.nodes])] += spare
        elif spare:
            self.add_node(spare)

    def lose_node(self, node, *, silently=False):
        self.cluster.note(f"node {node} is gone")
        self.nodes.pop(node, None)
        self.draining.discard(node)
        for actor in self.on(node):
            actor.harmed = True
            actor.process.kill(silently)

    def on(self, node):
        return [actor for actor in self.actors.values() if actor.process and actor.process.node == node]

    def create(self, name, role, version, node=None):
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


class Launcher:
    """One fleet's. As in Ray, its calls reach the owner in order, and take effect even if the caller has gone."""

    def __init__(self, ray, serve):
        self._ray, self._serve, self._cluster, self._world = ray, serve, ray.cluster, ray.world
        self._term, self._last_call = None, 0.0

    async def take_over(self, address):
        ray = self._ray
        await self._pause()
        self._term = ray.term = ray.term + 1
        self._cluster.note(f"a fleet takes over, in term {ray.term}")
        await self._ask_owner(ray.notes.update, {"address": address})
        return ray.notes.get("roster")

    async def survey(self):
        def look():
            nodes = {node: {"CPU": 64, "GPU": devices} for node, devices in self._ray.nodes.items()}
            return Survey(nodes, frozenset(self._ray.draining))

        return await self._ask_owner(look)

    async def save(self, roster, front_ends):
        await self._ask_owner(self._ray.notes.update, {"roster": roster})

    async def declare(self, entry):
        await self._pause()
        self._serve.declare(entry)

    async def reserve(self, worker, role, version):
        actor = await self._ask_owner(self._ray.create, worker, role, version)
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

    async def check(self, role, version, node):
        await self._pause(1)
        return _configured(role, role, version)

    async def load(self, worker, weights):
        actor = await self._call(worker, self._pause(1))
        config = actor.version.config
        if config.engine_of(actor.role).get("max_num_seqs") == DIES_LOADING or self._is_unlucky():
            actor.process.kill()
            raise DeploymentError(f"{worker}: the engine did not start")
        values = digests.kv_values(config, actor.role) + weights
        member = await self._result(actor, self._cluster.start_worker(actor.process, actor.role, config.model, values))
        actor.address = member.address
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
        actor = await self._ask_owner(self._ray.create, connector, "connector", version, node)
        if self._is_unlucky():
            raise DeploymentError(f"{connector}: it did not start")
        info = await self._result(actor, self._cluster.start_pool(actor.process))
        actor.address = info.address
        return info

    async def cause_of_death(self, actor):
        await self._pause()

    async def remove(self, actor):
        await self._ask_owner(self._ray.remove, actor)

    async def adopt(self, known):
        for actor in await self._ask_owner(list, self._ray.actors):
            if actor not in known:
                await self.remove(actor)

    def _is_unlucky(self):
        unlucky = self._ray.failing_starts > 0
        self._ray.failing_starts -= unlucky
        return unlucky

    async def _pause(self, longest=0):
        await asyncio.sleep(self._world.latency() + longest * self._world.rng.random())

    async def _ask_owner(self, function, *args):
        world, answer = self._world, self._world.create_future()

        def obey():
            result = function(*args) if self._term == self._ray.term else SupersededError()
            if not answer.done():
                answer.set_result(result)

        self._last_call = max(self._last_call, world.now + world.latency())
        world.call_at(self._last_call, obey, context=contextvars.Context())
        if isinstance(result := await answer, SupersededError):
            raise result
        return result

    async def _call(self, name, work):
        """Has the actor of this name do the work, and returns the actor."""
        await self._result(actor := self._ray.all_actors[name], work)
        return actor

    async def _result(self, actor, work):
        if not actor.alive:
            work.close()
        else:
            task = actor.process.start(work)
            await asyncio.wait([task, actor.process.ended], return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                return task.result()
        raise DeploymentError(f"{actor.id}: its process was killed or has crashed")


def _configured(who, role, version):
    if version.config.engine_of(role).get("max_num_seqs") == REFUSED:
        raise DeploymentError(f"{who}: vLLM refuses the config")
    return Configured("bfloat16", b"front end")
