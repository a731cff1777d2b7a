"""Builds a fleet on the virtual clock, sends it the requests, and sums up their latencies and the fleet's usage."""

import asyncio
import gc
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import inf
from typing import NamedTuple

from ray_epd.actors.autoscale.policy import Decision
from ray_epd.app.planner.simulator import loading, workload
from ray_epd.app.planner.simulator.autoscaler import SimulatedAutoscaler
from ray_epd.app.planner.simulator.prediction import Prediction, Resize
from ray_epd.app.planner.simulator.simulated_workers import SimulatedWorkers
from ray_epd.app.planner.simulator.simulation_config import SimulationConfig
from ray_epd.app.planner.simulator.timed.links import Network
from ray_epd.app.planner.simulator.timed.proxy import Chat, ProxyCores, UnreadTrace
from ray_epd.app.planner.simulator.timed.router import CacheAwareRouter, OffloadedBlocks, vllm_load
from ray_epd.app.planner.simulator.timed.streams import EngineRequest
from ray_epd.app.planner.simulator.workload import BLOCK, Arrival
from ray_epd.app.proxy.observe.percentiles import percentiles
from ray_epd.app.proxy.observe.trace import Trace
from ray_epd.app.proxy.pipeline.retry import Pipeline
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.app.proxy.routing.policy import UnschedulableError
from ray_epd.app.proxy.routing.traffic import TrafficMeter
from ray_epd.connectors.rpc.background import Background

_SETTLE_S = 1.0  # the wait before the first request, so that the proxies have learnt each worker's speeds


class _Unmetered(TrafficMeter):
    """A traffic meter that skips routed requests, for runs without an autoscaler to read it."""

    def routed(self, *_: object) -> None:
        pass


class _Answered(NamedTuple):
    arrival: Arrival
    first_token: float
    longest_gap: float
    mean_gap: float
    was_late: bool


def simulate(
    fleet: SimulationConfig,
    arrivals: Sequence[Arrival],
    *,
    at_once: int | None = None,
    give_up_below: float = 0.0,
    on_request: Callable[[], object] = lambda: None,
) -> Prediction:
    """Simulates the fleet serving the arrivals. The result is deterministic. Call it where no event loop runs.

    With `at_once`, at most that many requests are open, and a request's latency counts from when it is sent.
    The run ends early once the share within targets can no longer reach `give_up_below`.
    `on_request` is called as each request ends.
    """
    if not arrivals:
        raise ValueError("there are no requests to simulate")
    network = Network()

    async def run() -> Prediction:
        return await _Simulation(network, fleet).run(arrivals, at_once or len(arrivals), give_up_below, on_request)

    with _repeatable_and_quick():
        try:
            return network.run_until_complete(run())
        finally:
            network.finish()


@contextmanager
def _repeatable_and_quick() -> Iterator[None]:
    """Seeds `random`, which routing uses to break ties, and makes garbage collection rarer, which saves much time."""
    state, thresholds = random.getstate(), gc.get_threshold()
    random.seed(0)
    gc.set_threshold(20_000, 1000, 1000)
    try:
        yield
    finally:
        random.setstate(state)
        gc.set_threshold(*thresholds)


class _Simulation:
    def __init__(self, network: Network, fleet: SimulationConfig) -> None:
        self._network, self._fleet = network, fleet
        self._memberships = [Membership() for _ in range(fleet.proxies.replicas) if fleet.split != "plain"]
        if not fleet.elasticity:
            for membership in self._memberships:
                membership.traffic = _Unmetered()
        self._simulated_workers = SimulatedWorkers(network, fleet, self._memberships)
        self._proxies = [
            ProxyCores(fleet.api_layer, self._simulated_workers.cores) for _ in range(fleet.proxies.replicas)
        ]
        self._router = CacheAwareRouter(fleet.count("decode"))
        blocks = fleet.offload_bytes // (BLOCK * fleet.token_bytes)
        self._offloaded = [OffloadedBlocks(blocks) for _ in self._simulated_workers.generators]
        self._answered: list[_Answered] = []
        self._reasons: Counter[str] = Counter()
        self._resizes: list[Resize] = []
        self._good: set[int] = set()
        self._bad = 0

    async def run(
        self, arrivals: Sequence[Arrival], at_once: int, give_up_below: float, on_request: Callable[[], object]
    ) -> Prediction:
        fleet, clients, places = self._fleet, Background(), asyncio.Semaphore(at_once)
        next_turns = workload.next_turns(arrivals)
        over: asyncio.Future[None] = self._network.create_future()

        def ended(client: asyncio.Task[None]) -> None:
            places.release()
            if over.done() or client.cancelled():
                return
            on_request()
            if error := client.exception():
                over.set_exception(error)
            elif (at_best := len(arrivals) - self._bad) == len(self._good) or at_best < give_up_below * len(arrivals):
                over.set_result(None)

        async def send(serial: int, after_s: float) -> None:
            await asyncio.sleep(after_s)
            await places.acquire()
            chat = Chat(serial, arrivals[serial], fleet.embedding_bytes, sends_files=fleet.sends_files)
            (client := clients.start(self._ask(chat, serial % len(self._proxies)))).add_done_callback(ended)
            if (turn := next_turns.get(serial)) is not None:
                client.add_done_callback(lambda _: over.done() or clients.start(send(turn, arrivals[turn].delay or 0)))

        async def send_all() -> None:
            later_turns = set(next_turns.values())
            for serial, arrival in enumerate(arrivals):
                if serial not in later_turns:
                    await send(serial, _SETTLE_S + arrival.at - arrivals[0].at - self._network.now)

        self._pipelines = [self._pipeline(membership) for membership in self._memberships]
        await asyncio.sleep(_SETTLE_S)
        self._simulated_workers.count_from_now()
        if fleet.elasticity:
            autoscaler = SimulatedAutoscaler(fleet, self._simulated_workers, self._memberships, self._record_resize)
            clients.start(autoscaler.run()).add_done_callback(ended)
        clients.start(send_all())
        await over
        self._simulated_workers.count_time()
        return self._prediction(len(arrivals))

    def _pipeline(self, membership: Membership) -> Pipeline:
        pipeline = Pipeline(membership, self._fleet.supply.split)
        pipeline.targets = self._fleet.targets
        return pipeline

    def _record_resize(self, decision: Decision) -> None:
        self._resizes.append(Resize(self._network.now - _SETTLE_S, decision.replicas, decision.reason))

    async def _ask(self, chat: Chat, proxy: int) -> None:
        trace, targets = UnreadTrace(), self._fleet.targets_of(chat.arrival)
        await self._proxies[proxy].prepare(chat.arrival)
        try:
            await (self._pipelines[proxy].run(chat, trace) if self._pipelines else self._on_replica(chat, trace))
        except UnschedulableError:
            self._bad += 1
            return
        self._reasons[trace.reason] += 1
        assert chat.first_token is not None
        mean_gap = (chat.age - chat.first_token) / max(1, chat.arrival.answer - 1)
        await self._proxies[proxy].send(chat.arrival)
        is_late = chat.first_token > targets.first_token
        self._answered.append(_Answered(chat.arrival, chat.first_token, chat.longest_gap, mean_gap, is_late))
        is_good = not is_late and chat.longest_gap <= targets.token_gap
        if is_good:
            self._good.add(chat.serial)
        else:
            self._bad += 1
        if self._memberships:
            self._memberships[proxy].traffic.judged(within=is_good)

    async def _on_replica(self, chat: Chat, trace: Trace) -> None:
        """Serves a request on one plain vLLM replica, which is the baseline without disaggregation."""
        arrival, done = chat.arrival, asyncio.Event()
        if chat.demand.sequence > self._fleet.roles["decode"].sequence:
            raise UnschedulableError
        pixels = list(chat.demand.items)
        request = EngineRequest(arrival.prompt, arrival.answer, arrival.hashes, pixels, chat.answer_begins, done.set)
        with self._router.routed(arrival) as (replica, trace.reason):
            await asyncio.sleep(self._fleet.call_s)
            number = self._least_loaded_rank(replica, chat.serial)
            if self._fleet.offload_bytes:
                self._use_offloading(request, number)
            self._simulated_workers.generators[number].add(request)
            await done.wait()
        chat.longest_gap = request.longest_gap

    def _least_loaded_rank(self, replica: int, serial: int) -> int:
        """Returns the number of the engine that vLLM would choose in a plain replica. Ties go to each rank in turn."""
        engines, size = self._simulated_workers.generators, self._fleet.kind("decode").per_replica
        numbers = (replica * size + (serial + rank) % size for rank in range(size))
        return min(numbers, key=lambda n: vllm_load(*engines[n].requests, engines[n].cache.share_used))

    def _use_offloading(self, request: EngineRequest, number: int) -> None:
        """Has a plain engine load what its host memory has of the prompt, and save the prompt there at no cost."""
        offloaded, engine, fleet = self._offloaded[number], self._simulated_workers.generators[number], self._fleet

        def load() -> bool:
            tokens = BLOCK * offloaded.prefix(request.hashes[request.computed // BLOCK : (request.length - 1) // BLOCK])
            if tokens:
                request.computed += tokens
                seconds = tokens * fleet.token_bytes * fleet.roles["decode"].speeds.copy
                self._network.call_later(seconds, engine.loaded, request)
            return tokens > 0

        def first(on_first: Callable[[], object] = request.on_first) -> None:
            offloaded.save(request.hashes)
            on_first()

        request.load, request.on_first = load, first

    def _prediction(self, requests: int) -> Prediction:
        fleet, simulated_workers, answered = self._fleet, self._simulated_workers, self._answered
        seconds, served = (self._network.now - _SETTLE_S) or inf, [one.arrival for one in answered]
        gaps = [gap for engine in simulated_workers.generators for gap in engine.streams.gaps]
        computed = sum(engine.computed_tokens for engine in simulated_workers.generators)
        cached_share = max(0.0, 1 - computed / (sum(arrival.prompt for arrival in served) or 1))
        traffic = loading.traffic_of(served, cached_share)
        # The work of a role that the autoscaler has mostly left empty counts for the role that took it over.
        workers = {
            role: max(1, ready / seconds)
            for role, ready in simulated_workers.ready_seconds.items()
            if ready > seconds / 2
        }
        used = loading.by_role(fleet, workers, traffic, seconds) if workers else {}
        proxy = {"proxy": loading.proxy_seconds(fleet, served) / seconds / len(self._proxies) / fleet.proxies.cores}
        return Prediction(
            requests=requests,
            answered=len(answered),
            within_targets=len(self._good) / requests,
            in_time=frozenset(self._good),
            late_first_tokens=sum(one.was_late for one in answered),
            long_gaps=sum(one.longest_gap > fleet.gap for one in answered),
            first_token=percentiles([one.first_token for one in answered]),
            gap=percentiles([gap for gap, _ in gaps], [tokens for _, tokens in gaps]),
            longest_gap=percentiles([one.longest_gap for one in answered]),
            mean_gap=percentiles([one.mean_gap for one in answered]),
            seconds=self._network.now - _SETTLE_S,
            tokens_per_s=traffic.generated / seconds,
            busy={
                role: simulated_workers.busy_seconds[role] / ready
                for role, ready in simulated_workers.ready_seconds.items()
            }
            | proxy,
            utilisation={str(role): share for role, share in used.items()} | proxy,
            device_seconds=simulated_workers.device_seconds,
            most_devices=simulated_workers.most_devices,
            cached_share=cached_share,
            disk_bytes_written=sum(pool.disk.bytes_written for pool in simulated_workers.pools if pool.disk),
            preemptions=sum(engine.preemptions for engine in simulated_workers.generators),
            reasons=dict(self._reasons),
            resizes=tuple(self._resizes),
        )
