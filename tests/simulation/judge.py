"""What must hold in a schedule of `operations.py`. It goes by what was asked for and what runs, not by the state."""

import asyncio
import json
from collections import Counter
from math import inf

from ray_epd.actors.control.serve_sync import args_of
from ray_epd.configs import digests
from ray_epd.configs.schema import ROLES
from tests.simulation import model
from tests.simulation.wishes import BAD

_PATIENCE_S = 200
_REACTION_S = 1.5
_COST_A_WORKER = {"worker death", "hang", "drain", "power cut", "bad start"}
_MAY_FAIL_AN_UPDATE = {*_COST_A_WORKER, "connector death"}
_CAUSES = {"refused": "vLLM refuses", "dies loading": "did not start", "proxy fails": "template is broken"}
_CAUSES["fleet fails"] = "fleet is broken"


class Judge:
    def __init__(self, cluster, ray, serve):
        self.cluster, self.world, self.ray, self.serve = cluster, cluster.world, ray, serve
        self.wishes, self.faults = [], []  # all so far, and those of this schedule
        self._began, self._devices, self._spare, self._explained, self._struck = 0.0, 0, 0, None, 0.0
        self.autoscales = False  # if so, the numbers of workers that the status says are wanted count as wished
        self.other_application = None  # its `args`
        self._served = {}  # the number of each config that the status has listed as a version, by its update
        self._events = set()  # all that a proxy has heard of
        self._draining = set()  # the ids of the workers that have been listed so
        self._ready_at = {}  # when each worker was first listed so
        self._listed = {}  # the roles in which each actor has been listed as ready

    async def eventually(self, problem):
        """Waits until `problem()` names none."""
        deadline = self.world.now + _PATIENCE_S
        while found := problem():
            assert not self.world.errors, self.world.errors
            for task in self.world.started:
                if task.done() and not task.cancelled():
                    task.result()
            self.world.started = [task for task in self.world.started if not task.done()]
            assert self.world.now < deadline, found
            await asyncio.sleep(0.5)

    def begin(self, spare):
        """Begins a schedule, for which nothing that happened before is an excuse. Returns the wish in force."""
        wish = self._forget_others()
        wish.counts = {role: {count} for role, count in wish.replicas.items()}
        self._began, self._devices, self._spare = self.world.now, sum(self.ray.nodes.values()), spare
        self.faults, self._explained = [], self.wishes[-1]
        return wish

    def end(self):
        self.cluster.seen[f"ended {self._status().state}"] += 1

    def struck(self, fault):
        self.faults.append(fault)
        self._struck = self.world.now

    # What is asked for

    def _forget_others(self):
        wish = self._in_force()
        for other in self._possible():
            other.until = other.until if other is wish else self.world.now
        return wish

    def wished(self, wish):
        """If the wish before has come true, those before it are out of force."""
        if self._status() and self._status().state == "ready" and not self.difference():
            self._forget_others()
        self.wishes.append(wish)

    def served_before(self):
        """The wish that `epd rollback` must bring back, if there is one. Ask only when all has settled."""
        in_force = self._in_force()
        if args_of(self.serve.entry) != in_force.args:  # Serve still has a config that has failed
            return in_force
        numbers = [number for _, number in sorted(self._served.items())]
        return next((wish for wish in reversed(self.wishes) if [wish.number] == numbers[-2:-1]), None)

    def resized(self, replicas):
        self.cluster.note(f"wanted: {replicas}")
        for wish in self._possible():
            wish.resize(replicas)

    def unheard(self):
        """A `serve deploy` takes a moment to reach the fleet, so a command that follows at once would come first."""
        leaders = [replica.fleet for replica in self.serve.fleets.running() if replica.fleet._requests]
        if not any(fleet._writer.state.spec.deploy == repr(self.serve.deployed_at) for fleet in leaders):
            return "no fleet has heard of the last deploy"
        return None

    def _possible(self, since=None):
        return [wish for wish in self.wishes if wish.until > (self.world.now if since is None else since)]

    def _in_force(self):
        """The wish that the status names, by its number in `limits`. An undo repeats a config, but not its resizes."""
        status = self._status()
        named = [wish for wish in self._possible() if wish.number == json.loads(status.live.limits)["requests"]]
        return max(reversed(named), key=lambda wish: wish.replicas == status.wanted, default=None)

    def _is_crowded(self):
        """Whether the workers may not fit: they are too many, or one needs two devices on the same node."""
        recent = self._possible(since=self._began)
        if not all(map(self.may_span_nodes, recent)):
            return True
        most = (max(max(wish.counts[role]) * wish.config.ranks(role) for wish in recent) for role in ROLES)
        return sum(most) > self._devices

    @staticmethod
    def may_span_nodes(wish):
        return all(wish.config.ranks(role) == 1 or wish.config.replica_spans_nodes(role) for role in ROLES)

    # The wanted state

    def _status(self):
        """What `/epd/status` would show, if a proxy that has a link to the fleet can be asked."""
        fleets, proxies = self.serve.fleets.running(), self.serve.proxies.running()
        if not (fleets and proxies and proxies[0].membership.members.live):
            return None
        return proxies[0].membership.members

    def says_too_small(self):
        status = self._status()
        if not (status and status.error and "too small" in status.error and self._is_crowded()):
            return False
        generates = any(worker.state == "ready" and worker.role != "encoder" for worker in status.workers)
        return status.state == ("degraded" if generates else "failed")

    def difference(self):
        """How the application differs from what is wanted, or None."""
        if (status := self._status()) is None:
            return "no proxy or no fleet runs"
        thawed = max(fleet.process.frozen_until for fleet in self.serve.fleets.replicas)
        if self.serve.is_down or self.world.now < max(thawed, self._struck) + _REACTION_S:
            return "the fleet has had no time to go wrong"
        if status.update.state == "running" or (wish := self._in_force()) is None:
            return f"the update does not end: {status.update}"
        return self._wrong_config(status, wish) or self._wrong_actors(status, wish) or self._wrong_serve(status, wish)

    def _wrong_config(self, status, wish):
        last, error = self.wishes[-1], status.update.error
        if wish.kind in BAD:
            return f"config {wish.number} cannot work, and is in force"
        if wish is last or (last.by_serve and wish.args == last.args):  # such a deploy undoes no resize
            return None
        excused = last is self._explained or self._is_crowded() or not _MAY_FAIL_AN_UPDATE.isdisjoint(self.faults)
        if not error or error not in status.error:
            return f"config {last.number} is not in force, and the status does not say why"
        if not excused and _CAUSES.get(last.kind, "no cause") not in error:
            return f"the update to config {last.number} failed for no good reason: {error}"
        return None

    def _wrong_actors(self, status, wish):
        actors, members = self.ray.actors, status.workers
        have = Counter((member.role, member.settings, member.state) for member in members)
        if have != Counter({(role, wish.settings[role], "ready"): wish.workers(role) for role in ROLES}):
            return f"wrong workers: {wish.replicas} are wanted, and there are {have}"
        if actors.keys() != {member.id for member in (*members, *status.connectors)}:
            return f"left behind: Ray has {[*actors]}"
        if not all(actor.alive and actor.process.frozen_until <= self.world.now for actor in actors.values()):
            return "a dead or hung actor is listed"
        if any(actors[w.id].version.settings[actors[w.id].role] != w.settings for w in members):
            return "a worker runs with other settings than it is listed with"
        nodes = {member.node for member in members}
        if sorted(connector.node for connector in status.connectors) != sorted(nodes):
            return f"left behind: the connectors {status.connectors} for workers on {nodes}"
        if any(actors[c.id].version.config.transfer != wish.config.transfer for c in status.connectors):
            return "a pool has another size"
        return "a worker stays on a node that drains" if nodes & self.ray.draining.keys() else None

    def _wrong_serve(self, status, wish):
        serve = self.serve
        declared = args_of(serve.entry)
        assert serve.other == self.other_application, "a deploy of the other application was lost"
        shows_failure = declared != wish.args and any(w.by_serve and w.args == declared for w in self.wishes)
        if status.state != ("degraded" if shows_failure else "ready") or not (shows_failure or declared == wish.args):
            return f"the state is {status.state} ({status.error}), and Serve has config {declared['limits']}"
        proxies = serve.proxies.running()
        wanted = len(proxies) if shows_failure else wish.config.proxy.replicas  # Serve keeps to the failed config's
        if not len(serve.proxies.replicas) == len(proxies) == wanted:
            return "the number of proxies is wrong"
        if any(digests.api(proxy.config, "") != digests.api(wish.config, "") for proxy in proxies):
            return "a proxy has another config"
        fleet = serve.fleets.replicas[0]
        if len(serve.fleets.replicas) > 1 or any(
            p.membership.members != fleet.fleet._registry.members for p in proxies
        ):
            return "a proxy does not follow the fleet"
        if (rollout := fleet.fleet._writer.state.status.rollout) is not None:
            return f"the rollout does not end: {rollout}"
        return self.unheard()

    # What may be ended

    def removing(self, actor):
        """Only an actor that is dead, hung, not yet serving or unwanted may be killed, and a worker must be idle."""
        self.cluster.note(f"{actor.id} is removed")
        if any(one.harmed or not one.alive for one in actor.gang) or not self._has_served(actor):
            return
        assert self._is_unwanted(actor), f"a healthy actor was killed: {actor.id}"
        self.cluster.seen["unwanted"] += 1
        if actor.role in ROLES and not self.faults:  # a proxy that is cut off from the fleet may still send it jobs
            assert not self.cluster.servers[actor.process]._open, f"{actor.id} was killed before it had drained"

    def _has_served(self, actor):
        return actor.id in self._listed

    def _has_drained(self, worker):
        return worker.id in self._draining and not self.cluster.servers[worker.process]._open

    def _is_unwanted(self, actor):
        node, role, since = actor.process.node, actor.role, self._possible(since=max(actor.born, self._began))
        if role == "connector":
            # A worker may have come after the decision if it is still starting, or was when the next pool was born.
            later = [other.born for other in self.ray.on(node) if other.role == role and other.born > actor.born]
            alone = not any(
                self._ready_at.get(other.id, inf) < min(later, default=inf) and not self._has_drained(other)
                for other in self.ray.on(node)
                if other.role in ROLES and other.alive
            )
            return alone or any(wish.config.transfer != actor.version.config.transfer for wish in since)
        if any(one.process.node in self.ray.draining for one in actor.gang):
            return True
        # A prefill worker may have been relabelled as decode, and the reverse.
        roles = self._listed[actor.id]
        # A config that the check refuses touches no worker.
        since = [wish for wish in since if wish.kind != "refused"]
        outdated = any(wish.settings[r] != actor.version.settings[role] for wish in since for r in roles)
        return outdated or any(len(set().union(*(wish.counts[r] for wish in since))) > 1 for r in roles)

    def heard(self, members):
        """Sees each list of members that a proxy gets."""
        self._served |= {version.update: version.config["limits"]["requests"] for version in members.versions}
        if self.autoscales and members.wanted:
            for wish in self._possible():
                wish.resize(members.wanted)
        self._check_gangs(members)
        for member in members.workers:
            if member.state == "ready":
                self._listed.setdefault(member.id, set()).add(member.role)
                self._ready_at.setdefault(member.id, self.world.now)
            elif member.state == "draining":
                self._draining.add(member.id)
        for connector in members.connectors:
            self._listed.setdefault(connector.id, set())
        for event in members.events:
            if event not in self._events:
                self._events.add(event)
                self._check_event(event)

    def _check_gangs(self, members):
        """A gang is listed whole, and its ranks differ only in who and where they are."""
        for gang in {member.gang for member in members.workers} - {""}:
            ranks = [member for member in members.workers if member.gang == gang]
            assert len({(w.role, w.state, w.settings, w.weights, bool(w.node)) for w in ranks}) == 1, "half a gang"
            if first := self.ray.all_actors.get(gang):
                assert [(w.id, w.rank) for w in ranks] == [(a.id, n) for n, a in enumerate(first.gang)], "half a gang"
            self.cluster.seen["a gang on several nodes"] += len({w.node for w in ranks}) > 1
        unplaced = {w.gang for w in members.workers if w.gang and w.state == "placing" and not w.node}
        self.cluster.seen["gangs competed"] += len(unplaced) > 1
        self.cluster.seen["independent ranks"] += any(w.rank and not w.gang for w in members.workers)

    def _check_event(self, event):
        self.cluster.note(f"    event: {event.message}")
        if event.kind == "death" and event.worker:
            assert any(a.harmed for a in self.ray.all_actors[event.worker].gang), (
                f"a healthy actor was killed: {event.message}"
            )
        self.cluster.seen["autoscaled"] += "Autoscale wants" in event.message
        self.cluster.seen["canary passed"] += "as a canary" in event.message
        self.cluster.seen["made room"] += "needs its devices" in event.message
        self.cluster.seen["overtaken"] += "took its place" in event.message

    # Requests

    def answered(self, proxy, request, failure):
        """Every token must be that of the proxy's model, whatever workers, KV and embeddings went into it."""
        right = model.answer(request.prompt, request.media, [proxy.config.model] * request.sent)
        assert request.tokens == right, "a wrong token"
        for source, worker in request.handoffs:
            prefill = next(actor for actor in self.ray.all_actors.values() if actor.address == source)
            assert prefill.version.handoff == self.ray.all_actors[worker].version.handoff, "unfit workers were paired"
        self.cluster.seen["failed" if failure else "answered"] += 1
        assert failure or request.sent == request.length
        assert not failure or self._may_fail(failure), f"a request failed on {proxy.process.name}: {failure}"

    def _may_fail(self, failure):
        """The limits that docs/updates.md names, and a request whose own proxy was killed."""
        if failure == "its proxy has ended" and "proxy death" in self.faults:
            return True
        recent = self._possible(since=self._began)
        if len({wish.config.model for wish in recent}) == 1:
            return False
        one_generator = any(min(wish.counts["prefill"]) + min(wish.counts["decode"]) == 1 for wish in recent)
        has_budget = any(wish.config.device_budget for wish in recent)
        largest = max(wish.config.ranks(role) for wish in recent for role in ROLES)
        no_free_device = self._spare < largest or self._is_crowded() or has_budget
        takes_devices = not {"drain", "power cut"}.isdisjoint(self.faults)
        loses_a_worker = not _COST_A_WORKER.isdisjoint(self.faults)
        new_workers_take_the_spare = any(self._spare < sum(map(wish.workers, ROLES)) for wish in recent)
        if loses_a_worker and new_workers_take_the_spare:
            return True
        return (no_free_device and (one_generator or loses_a_worker)) or takes_devices
