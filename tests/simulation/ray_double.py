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
    gang: list = field(default_factory=list)  # the actors of its placement group, itself too

    alive = property(lambda self: self.process is not None and not self.process.dead)
    devices = property(lambda self: 0 if self.role == "connector" else self.version.config.engine_ranks(self.role))

    def waits_for_its_gang(self, now):
        """As in a collective: another rank is dead, frozen or not loading yet."""
        return any(not a.alive or a.process.frozen_until > now or "_load" not in a.once for a in self.gang)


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

    def create(self, names, role, version, node=None):
        """Creates the actors of one placement group, and returns the first."""
        if names[0] in self.actors:
            return self.actors[names[0]]
        gang = []
        gang += [Actor(name, role, version, self.world.now, self.world.create_future(), gang=gang) for name in names]
        for actor in gang:
            self.actors[actor.id] = self.all_actors[actor.id] = actor
        if node:
            self._start(gang[0], node)
        self._place()
        return gang[0]

    def remove(self, name):
        """The first actor's placement group goes with it, and so do the other actors in that."""
        if actor := self.actors.get(name):
            leaving = [one for one in actor.gang if one.id in self.actors] if actor is actor.gang[0] else [actor]
            for one in leaving:
                self.on_remove(one)
            for one in leaving:
                del self.actors[one.id]
                one.process.kill() if one.process else one.placed.set_result(None)
            self._place()

    def _place(self):
        for actor in self.actors.values():
            if actor.process is None and all(one.id in self.actors for one in actor.gang):
                for one, node in zip(actor.gang, self._room_for(actor), strict=False):
                    self._start(one, node)

    def _room_for(self, actor):
        """A node for each actor of its group, or none at all."""
        free = {node: has - sum(a.devices for a in self.on(node)) for node, has in self.nodes.items()}
        together = 1 if actor.version.config.replica_spans_nodes(actor.role) else len(actor.gang)
        chosen = []
        while len(chosen) < len(actor.gang):
            nodes = [node for node in free if free[node] >= together * actor.devices and node not in self.draining]
            if not nodes:
                return []
            chosen += [self.rng.choice(nodes)] * together
            free[chosen[-1]] -= together * actor.devices
        return chosen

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

    async def reserve(self, workers, role, version, commit):
        actor = await self._ray.ask(self._ray.create, workers, role, version)
        await asyncio.shield(actor.placed)

    async def locate(self, worker):
        actor = await self._call(worker, self._pause())
        return Whereabouts(actor.process.node, 1, ("cuda",), (worker, 1))

    async def choose_transport(self, version, workers):
        for worker in workers:
            await self._call(worker.id, self._pause())
        return Choice("mooncake", "rdma")

    async def configure(self, worker, choice, rendezvous):
        actor = await self._call(worker, self._pause(0.3))
        assert rendezvous == (actor.gang[0].id, 1)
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
        is_rank = actor.role != "encoder" and has_experts(config.model)
        assert len(actor.gang) == (config.parallel_size(actor.role, "data") if is_rank else 1), "half a gang loads"
        while actor.waits_for_its_gang(self._world.now):
            await asyncio.sleep(0.25)
        values = digests.kv_values(config, actor.role) + weights
        member = await self._cluster.start_worker(actor.process, actor.role, config.model, values)
        actor.address = member.address
        self._cluster.servers[actor.process].embeddings.weights = weights
        if len(actor.gang) > 1:
            self._cluster.servers[actor.process].engine.is_held_up = lambda: actor.waits_for_its_gang(self._world.now)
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
        actor = await self._ray.ask(self._ray.create, [connector], "connector", version, node)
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


def has_experts(model):
    return int(model.rpartition("-")[2]) % 4 != 0 if model[-1].isdigit() else True


def _configured(who, role, version):
    if version.config.engine_of(role).get("max_num_seqs") == REFUSED:
        raise DeploymentError(f"{who}: vLLM refuses the config")
    files = ModelFiles("the same for every model")
    return Configured("bfloat16", b"front end", files=files, is_moe=has_experts(version.config.model))
