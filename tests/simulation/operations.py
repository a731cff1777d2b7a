"""An application's life: an operator changes it and faults strike it, while requests flow."""

import asyncio
import json
from collections import Counter
from contextlib import closing
from math import inf

from ray_epd.actors.autoscale import policy
from ray_epd.actors.control.store import StateStore
from ray_epd.app.proxy.observe.trace import Trace
from ray_epd.app.proxy.pipeline.errors import UnservableError
from ray_epd.configs.schema import ROLES
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import CallError, dial
from tests.simulation import model, wishes
from tests.simulation.judge import Judge
from tests.simulation.ray_double import Ray, Revisions
from tests.simulation.serve_double import Serve
from tests.simulation.wishes import BAD, GOOD, Wish

CHANGES = (*GOOD, "one role", "all roles", "model", *BAD, "resize", "resize", "undo", "rollback", "other application")
# These must cost no worker and no update.
HARMLESS = (
    "stall",
    "reset",
    "reset",
    "fleet crash",
    "fleet crash",
    "hiccup",
    "controller crash",
    "GCS crash",
    "head lost",
)
HARMFUL = ("worker death", "worker death", "connector death", "hang", "drain", "drain", "power cut", "bad start")
FAULTS = (*HARMLESS, *HARMFUL, "proxy death")


class Operations:
    """An application lives through several schedules, each of which begins where the one before has come to rest."""

    def __init__(self, cluster, patch, gangs=False):
        self.has_gangs = gangs
        self.changes = ("gangs", "gangs", *(kind for kind in CHANGES if kind != "ranks")) if gangs else CHANGES
        self.cluster, self.world, self.rng = cluster, cluster.world, (rng := cluster.rng)
        self.ray = Ray(cluster)
        self.serve = Serve(self.ray, patch)
        self.judge = Judge(cluster, self.ray, self.serve)
        self.ray.on_remove, self.serve.on_members = self.judge.removing, self.judge.heard
        self.autoscaler_wants, self.is_applying = None, False
        patch.setattr(policy, "decide", self._autoscale)
        self.operator = cluster.process("operator", "outside")
        self.documents = [(list(rng.randbytes(12)), rng.sample("wx", rng.randrange(2))) for _ in range(2)]
        self.clients = []

    async def run(self, schedules, steps=None, spare=None):
        """The seed picks each schedule's steps and its number of spare devices, unless they are given."""
        rng = self.rng
        await self.start()
        for _ in range(schedules):
            picked = rng.choices(self.changes, k=rng.choice([1, 1, 1, 2, 2, 3]))
            picked += rng.choices(FAULTS, k=rng.choice([0, 0, 1, 1, 2]))
            rng.shuffle(picked)
            await self._schedule(
                steps or picked, rng.choice([0, 1, 6, 12 if self.has_gangs else 6]) if spare is None else spare
            )

    async def start(self, **given):
        """The seed picks the keys of the first config that are not `given`."""
        args = wishes.first_args(self.rng, self.cluster.split) | given
        if self.has_gangs:
            args = wishes.with_gangs(self.rng, args)
        self.splits = args["prefill"]["replicas"] > 0
        first = Wish(args, "first", True, self.splits)
        self.judge.wishes.append(first)
        self.judge.autoscales = bool(args.get("autoscale"))
        devices = sum(map(first.workers, ROLES))
        on_first = self.rng.randint(1, devices) if self.judge.may_span_nodes(first) else devices
        for count in filter(None, (on_first, devices - on_first)):
            self.ray.add_node(count)
        self.serve.deploy(first.args)
        self.world.started.append(asyncio.create_task(self.serve.run()))
        self.world.started.append(asyncio.create_task(self._watch_serve_status()))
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
            await self.operator.start(self._change(step)) if step in self.changes else self._fault(step)
        await self._settle()
        await judge.eventually(lambda: None if all(map(self._has_ended, self.clients)) else "a request hangs")
        await self.cluster.check_nothing_is_left()
        await self._settle()
        self.autoscaler_wants = None
        judge.end()

    async def _settle(self):
        """If more workers are wanted than the cluster can take, the status must say so, and then a node is added."""
        judge = self.judge
        await judge.eventually(lambda: None if judge.says_too_small() else judge.difference())
        if judge.says_too_small():
            self.cluster.seen["too small"] += 1
            self.ray.add_node(12 if self.has_gangs else 5)
            await judge.eventually(judge.difference)

    # The operator

    async def _change(self, kind):
        judge, rng = self.judge, self.rng
        await judge.eventually(lambda: "Serve is down" if self.serve.is_down else None)
        if kind == "resize":
            return await self._resize()
        if kind == "rollback":
            return await self._roll_back()
        if kind == "undo":
            good = [wish for wish in judge.wishes if wish.kind not in BAD]
            args = good[-1 if judge.wishes[-1].kind in BAD else max(-2, -len(good))].args
        elif kind == "other application":
            args = self.latest
        else:
            args = wishes.changed(rng, self.latest, kind, len(judge.wishes) + 1, self.splits)
        wish = Wish(args, kind, kind == "other application" or rng.random() < 0.5, self.splits)
        self.latest = self.latest if kind in BAD else args
        self.cluster.note(
            f"config {wish.number} by {'serve deploy' if wish.by_serve else 'epd apply'}: {wish.replicas}"
        )
        judge.wished(wish)
        if wish.by_serve:
            judge.other_application = rng.choice([None, {"number": len(judge.wishes)}])
            return self.serve.deploy(args, judge.other_application)
        self.is_applying = True
        answer = await self.tell_fleet(m.Apply(json.dumps({"args": args}).encode(), False, str(len(judge.wishes))))
        self.is_applying = False
        assert isinstance(answer, m.Applied), answer
        return None

    async def _watch_serve_status(self):
        """Serve starts only the last config's fleet. If that fails and the old one has died, a person must act."""
        judge, fleets = self.judge, self.serve.fleets
        while True:
            await asyncio.sleep(2)
            if fleets.error and not fleets.replicas and not self.serve.is_down:
                assert not {"fleet crash", "head lost", "stall"}.isdisjoint(judge.faults), "no fleet is left"
                self.cluster.note("the operator deploys the last good config")
                judge.wishes.insert(len(judge.wishes) - self.is_applying, Wish(self.latest, "undo", True, self.splits))
                self.serve.deploy(self.latest, judge.other_application)

    async def _resize(self):
        judge = self.judge
        await judge.eventually(judge.unheard)
        replicas = wishes.numbers(self.rng, self.splits)
        if judge.autoscales and self.rng.random() < 0.7:
            self.autoscaler_wants = replicas
            await asyncio.sleep(policy.PERIOD_S)
            return
        for wish in judge.wishes[-3:]:  # a config would work after all if it lost the role that it breaks
            if wish.kind in BAD:
                replicas = {role: count or wish.replicas[role] for role, count in replicas.items()}
        judge.resized(replicas)
        answer = await self.tell_fleet(m.Scale(replicas))
        assert isinstance(answer, m.Scaled) or (judge.autoscales and "autoscale." in answer.reason), answer

    def _autoscale(self, _, memory):
        """Takes the place of the policy, whose decisions would need hours of traffic."""
        wanted, self.autoscaler_wants = self.autoscaler_wants, None
        return wanted and policy.Decision(wanted, "the schedule says so"), memory

    async def _roll_back(self):
        """Once all has settled, so that the judge knows which config served before."""
        await self._settle()
        if before := self.judge.served_before():
            self.latest = before.args
            self.cluster.note(f"back to config {before.number}")
            self.judge.wishes.append(Wish(before.args, "rollback", False, self.splits))
            spec = self.ray.saved.spec  # the workers are as many as when that config last served
            served = next(v for v in (spec.current, spec.previous) if v.config.limits.requests == before.number)
            self.judge.wishes[-1].resize(served.replicas)
        answer = await self.tell_fleet(m.Rollback(False, str(self.world.now)))
        assert isinstance(answer, m.Refused) == (before is None), answer

    async def tell_fleet(self, message):
        """Asks again until there is an answer, as a proxy does."""
        while True:
            try:
                with closing(await dial(await StateStore(Revisions(self.ray)).leader(), watched=False)) as link:
                    return await link.call(message)
            except CallError:
                await asyncio.sleep(0.5)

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
            case "fleet crash" if self.serve.fleets.replicas:
                rng.choice(self.serve.fleets.replicas).process.kill()
            case "controller crash":
                self.serve.restart_controller(rng.choice([2, 10]))
            case "GCS crash":
                ray.down_until = world.now + rng.choice([2, 12, 30])
            case "head lost":  # with the fleet, but no proxy or worker
                ray.down_until = world.now + rng.choice([12, 30])
                self.serve.restart_controller(ray.down_until - world.now + 2)
                for fleet in fleets:
                    fleet.process.kill(silently=True)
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
                    notice_s = rng.choice([3, 30, 1000])
                    ray.draining[node] = world.now + notice_s if notice_s == 30 else inf
                    self.cluster.note(f"node {node} drains")
                    world.call_later(notice_s, ray.lose_node, node)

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
        task = proxy.process.start(self.ask(proxy, request))
        proxy.requests.add(task)
        await asyncio.wait([task, proxy.process.ended], return_when=asyncio.FIRST_COMPLETED)
        self.judge.answered(proxy, request, task.result() if task.done() else "its proxy has ended")

    @staticmethod
    def media_key(proxy, item):
        return f"{proxy.membership.model}-{item}"

    async def ask(self, proxy, request):
        """Returns why the request failed, if it did."""
        trace = Trace()
        try:
            await proxy.pipeline.run(request, trace)
        except UnservableError as error:
            return str(error)
        found = {"transferred": trace.kv_bytes, "reused": trace.media_reused, "loaded a prefix": trace.pool_tokens}
        self.cluster.seen.update(Counter(name for name, amount in found.items() if amount))
        return None
