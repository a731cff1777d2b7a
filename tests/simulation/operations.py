"""An application's life: an operator changes it and faults strike it, while requests flow."""

import asyncio
import json
from collections import Counter

from ray_epd.actors.fleet import serve_config
from ray_epd.app.proxy.observe.trace import Trace
from ray_epd.app.proxy.pipeline.errors import UnservableError
from ray_epd.configs.schema import ROLES
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import CallError, dial
from tests.simulation import model, wishes
from tests.simulation.judge import Judge
from tests.simulation.ray_double import Ray
from tests.simulation.serve_double import Serve
from tests.simulation.wishes import BAD, GOOD, Wish

CHANGES = (*GOOD, "one role", "all roles", "model", *BAD, "resize", "resize", "undo")
HARMLESS = ("stall", "reset", "reset", "fleet crash", "fleet crash", "hiccup")  # must cost no worker and no update
HARMFUL = ("worker death", "worker death", "connector death", "hang", "drain", "drain", "power cut", "bad start")
FAULTS = (*HARMLESS, *HARMFUL, "proxy death")


class Operations:
    """An application lives through several schedules, each of which begins where the one before has come to rest."""

    def __init__(self, cluster, patch):
        self.cluster, self.world, self.rng = cluster, cluster.world, (rng := cluster.rng)
        self.ray = Ray(cluster)
        self.serve = Serve(self.ray, patch)
        self.judge = Judge(cluster, self.ray, self.serve)
        self.ray.on_remove, self.serve.on_members = self.judge.removing, self.judge.heard
        self.serve.on_repeat = self.judge.repeated
        self.operator = cluster.process("operator", "outside")
        self.documents = [(list(rng.randbytes(12)), rng.sample("wx", rng.randrange(2))) for _ in range(2)]
        self.clients = []

    async def run(self, schedules, steps=None, spare=None):
        """The seed picks each schedule's steps and its number of spare devices, unless they are given."""
        rng = self.rng
        await self._start()
        for _ in range(schedules):
            picked = rng.choices(CHANGES, k=rng.choice([1, 1, 1, 2, 2, 3]))
            picked += rng.choices(FAULTS, k=rng.choice([0, 0, 1, 1, 2]))
            rng.shuffle(picked)
            await self._schedule(steps or picked, rng.choice([0, 1, 6, 6]) if spare is None else spare)

    async def _start(self):
        args = wishes.first_args(self.rng, self.cluster.split)
        self.splits = args["prefill"]["replicas"] > 0
        first = Wish(args, "first", True, self.splits)
        self.judge.wishes.append(first)
        devices = sum(first.replicas.values())
        on_first = self.rng.randint(1, devices)
        for count in filter(None, (on_first, devices - on_first)):
            self.ray.add_node(count)
        self.serve.deploy(first.args)
        self.world.started.append(asyncio.create_task(self.serve.run()))
        await self.judge.eventually(self.judge.difference)
        self._send(0)  # so that the caches have something of the first model

    async def _schedule(self, steps, spare):
        judge = self.judge
        self.cluster.note(f"=== a schedule with {spare} spare devices")
        self.ray.leave_spare(spare)
        self.latest = judge.begin(spare).args  # the last good config, which the operator edits
        for index, step in enumerate(steps):
            await asyncio.sleep(index and self.rng.choice([0.1, 1, 3, 8]) * self.rng.random())
            self.cluster.note(f"--- {step}")
            self.cluster.seen[step] += 1
            self._send(self.rng.choice([2, 4, 8]))
            await self.operator.start(self._change(step)) if step in CHANGES else self._fault(step)
        await self._settle()
        await judge.eventually(lambda: None if all(map(self._has_ended, self.clients)) else "a request hangs")
        await self.cluster.check_nothing_is_left()
        await self._settle()
        judge.end()

    async def _settle(self):
        """If more workers are wanted than the cluster can take, the status must say so, and then a node is added."""
        judge = self.judge
        await judge.eventually(lambda: None if judge.says_too_small() else judge.difference())
        if judge.says_too_small():
            self.cluster.seen["too small"] += 1
            self.ray.add_node(5)
            await judge.eventually(judge.difference)

    # The operator

    async def _change(self, kind):
        judge, rng = self.judge, self.rng
        good = [wish for wish in judge.wishes if wish.kind not in BAD]
        if kind == "resize":
            await judge.eventually(judge.unheard)
            replicas = wishes.numbers(rng, self.splits)
            for wish in judge.wishes[-3:]:  # a config would work after all if it lost the role that it breaks
                if wish.kind in BAD:
                    replicas = {role: count or wish.replicas[role] for role, count in replicas.items()}
            judge.resized(replicas)
            await self._tell_fleet(m.Scale(replicas), m.Scaled)
            return
        if kind == "undo":
            args = good[-1 if judge.wishes[-1].kind in BAD else max(-2, -len(good))].args
        else:
            args = wishes.changed(rng, self.latest, kind, len(judge.wishes) + 1, self.splits)
        wish = Wish(args, kind, rng.random() < 0.5, self.splits)
        self.latest = self.latest if kind in BAD else args
        self.cluster.note(
            f"config {wish.number} by {'serve deploy' if wish.by_serve else 'epd apply'}: {wish.replicas}"
        )
        if not wish.by_serve:
            await judge.eventually(judge.unheard)
            judge.wished(wish)
            await self._tell_fleet(m.Apply(json.dumps({"args": args}).encode(), False), m.Applied)
        elif serve_config.args_of(self.serve.entry) != args:  # the config that Serve has is no change
            judge.wished(wish)
            self.serve.deploy(args)

    async def _tell_fleet(self, message, expected):
        """Asks again until there is an answer, as an operator would."""
        while True:
            try:
                link = await dial(self.ray.notes["address"], watched=False)
                answer = await link.call(message, timeout=None)
                break
            except CallError:
                await asyncio.sleep(0.5)
        link.close()
        assert isinstance(answer, expected), answer

    # Faults

    def _fault(self, kind):
        ray, rng, world = self.ray, self.rng, self.world
        self.judge.struck(kind)
        alive = [actor for actor in ray.actors.values() if actor.alive]
        workers = [actor for actor in alive if actor.role in ROLES]
        fleets, proxies = self.serve.fleets.running(), self.serve.proxies.running()
        nodes = [node for node in ray.nodes if node not in ray.draining]
        match kind:
            case "stall" if fleets:
                world.freeze(fleets[-1].process, rng.choice([11, 11, 12, 17, 50]))
            case "fleet crash" if fleets:
                fleets[-1].process.kill()
            case "reset" if fleets and (ends := [end for end in fleets[-1].process.ends if not end.closing]):
                for end in ends if rng.random() < 0.5 else [rng.choice(ends)]:
                    end.abort()
            case "hiccup" if alive:
                world.freeze(rng.choice(alive).process, 2)
            case "proxy death" if proxies:
                rng.choice(proxies).process.kill()
            case "worker death" if workers:
                self._harm(rng.choice(workers)).kill()
            case "connector death" if connectors := [actor for actor in alive if actor not in workers]:
                self._harm(rng.choice(connectors)).kill()
            case "hang" if started := [actor for actor in alive if actor.address]:
                world.freeze(self._harm(rng.choice(started)), 30)
            case "bad start":
                ray.failing_starts += 1
            case "drain" | "power cut" if nodes:
                node = rng.choice(nodes)
                world.call_later(rng.random() * 3, ray.add_node, ray.nodes[node])
                if kind == "power cut":
                    ray.lose_node(node, silently=True)
                else:
                    ray.draining.add(node)
                    self.cluster.note(f"node {node} drains")
                    world.call_later(rng.choice([3, 1000]), ray.lose_node, node)

    def _harm(self, actor):
        self.cluster.note(f"it strikes {actor.id}")
        actor.harmed = True
        return actor.process

    # Requests

    def _send(self, within):
        self.clients.append(asyncio.create_task(self._client(within)))
        self.world.started.append(self.clients[-1])

    @staticmethod
    def _has_ended(client):
        return client.done() and not client.result()

    async def _client(self, within):
        """Sends a request to a proxy that Serve routes to. Its media keys cover the model, as the real ones do."""
        rng = self.rng
        await asyncio.sleep(rng.random() * within)
        if not (proxies := self.serve.proxies.running()):
            assert "proxy death" in self.judge.faults, "no proxy takes requests"
            return
        proxy = rng.choice(proxies)
        text, media = rng.choice(self.documents)
        keys = [self.media_key(proxy, item) for item in media]
        request = model.Request(text[: rng.choice([0, 12, 12])] + list(rng.randbytes(2)), keys, rng.randint(1, 3))
        task = proxy.process.start(self._ask(proxy, request))
        proxy.requests.add(task)
        await asyncio.wait([task, proxy.process.ended], return_when=asyncio.FIRST_COMPLETED)
        self.judge.answered(proxy, request, task.result() if task.done() else "its proxy has ended")

    @staticmethod
    def media_key(proxy, item):
        return f"{proxy.membership.model}-{item}"

    async def _ask(self, proxy, request):
        """Returns why the request failed, if it did."""
        trace = Trace()
        try:
            await proxy.pipeline.run(request, trace)
        except UnservableError as error:
            return str(error)
        found = {"transferred": trace.kv_bytes, "reused": trace.media_reused, "loaded a prefix": trace.pool_tokens}
        self.cluster.seen.update(Counter(name for name, amount in found.items() if amount))
        return None
