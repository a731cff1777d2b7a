"""A simplified model of vLLM's scheduler, whose steps take the time that `Speeds` predicts.

    waiting --pages--> [loading] --> prompts --computed--> streams --> done
       ^----------------- preempted, when the streams have no room to grow

On a device, each step is scheduled while the one before it runs. So a busy engine sees a new request, or a load that
has ended, one step late.

Each step first serves all *streams*, which are the requests that are decoding. It then computes prompts in the order of
their arrival, until its token budget is spent. With an ITL target (`gap`), the engine puts the shortest prompt first,
sizes prefill chunks and delays decode steps, like `connectors/plugins/scheduler_plugin.py`.
`lockstep.py` runs the steps of an engine that has its devices to itself.
"""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable
from functools import partial
from math import inf

from ray_epd.app.planner.simulator.simulation_config import Workers
from ray_epd.app.planner.simulator.timed.cache import BlockCache
from ray_epd.app.planner.simulator.timed.cores import MpsDevice, SharedCores
from ray_epd.app.planner.simulator.timed.lockstep import LONGEST_RUN, Lockstep, PlannedSteps
from ray_epd.app.planner.simulator.timed.streams import EngineRequest, Streams
from ray_epd.app.planner.simulator.workload import BLOCK
from ray_epd.connectors.step_time import (
    LONGEST_DELAY_S,
    TOKENS_AFTER_A_DELAY,
    Work,
    attention_pairs,
    chunk_in_order,
    gap_beside_a_neighbour,
    is_worth_passing,
    puts_shortest_first,
)


class TimedEngine:
    def __init__(
        self,
        kind: Workers,
        *,
        gap: float = inf,
        encodes_only: bool = False,
        schedules_ahead: bool = False,
        cores: SharedCores | None = None,
        threads: int = 1,
        niceness: int = 0,
        gang: Lockstep | None = None,
    ) -> None:
        """`threads` and `niceness` apply to the engine's work on `cores` while other engines have work too."""
        self._kind, self._speeds, self._gap, self._encodes_only = kind, kind.speeds, gap, encodes_only
        self._cores, self._threads, self._niceness = cores, threads, niceness
        self._loop = asyncio.get_running_loop()
        self.cache, self.streams = BlockCache(kind.kv_tokens), Streams()
        self.on_steps: Callable[[Work, float], None] = lambda work, seconds: None  # gets one step, or a run's mean step
        self.believed = kind.speeds  # the speeds as the worker has measured them, which size chunks and pace streams
        self.busy_seconds = 0.0
        self.preemptions = self.computed_tokens = 0
        self._schedules_ahead = schedules_ahead
        self._unseen: list[Callable[[], None]] = []  # callbacks that enqueue what arrived since the last schedule
        self._waiting: deque[EngineRequest] = deque()
        self._loading = 0
        self._numbers, self._orderings = itertools.count(), itertools.count()
        self._prompts: list[EngineRequest] = []
        self._chunks: list[tuple[EngineRequest, int]] = []  # the prompts in the present step, and their tokens in it
        self._active = self._was_delayed = False
        self._began = 0.0  # when its last step on `cores` did
        self._lockstep = gang or Lockstep(kind)
        self._lockstep.engines.append(self)

    @property
    def has_neighbours(self) -> bool:
        return self._cores is not None

    @property
    def requests(self) -> tuple[int, int]:
        """How many wait and how many run, as vLLM counts them."""
        return len(self._unseen) + len(self._waiting) + self._loading, len(self._prompts) + len(self.streams.members)

    def add(self, request: EngineRequest) -> None:
        request.number = next(self._numbers)
        self._unseen.append(partial(self._waiting.append, request))
        self._wake()

    def loaded(self, request: EngineRequest) -> None:
        """Tells the engine that the KV copy which `request.load` started has finished."""
        self._unseen.append(partial(self._resume, request))
        self._wake()

    def _resume(self, request: EngineRequest) -> None:
        self._loading -= 1
        self._prompts.insert(0, request)

    def _take_inputs(self) -> bool:
        """Enqueues the new requests and finished KV loads, and returns whether there were any."""
        unseen, self._unseen = self._unseen, []
        for take_in in unseen:
            take_in()
        return bool(unseen)

    def release(self, request: EngineRequest) -> None:
        """Frees the pages of a request that is neither waiting nor running, such as those that prefill holds."""
        if request.named is not None:
            self.cache.release(request.hashes[: request.named], request.length)
            request.named = None
            if self._waiting:
                self._wake()

    def _wake(self) -> None:
        if not self._cores:
            self._lockstep.wake()
        elif not self._active:
            self._active = True
            self._loop.call_soon(self._begin, self._cores)

    def plan(self) -> PlannedSteps:
        members = self.streams.members
        while self.cache.free < len(members):
            self._preempt(self._prompts[-1] if self._prompts else next(reversed(members)))
        self.cache.grow(len(members))
        if not (self._schedules_ahead and (members or self._prompts)):
            self._take_inputs()
        work, self._was_delayed = self._schedule(), False
        has_inputs = self._take_inputs()
        if not (members or self._chunks):
            return PlannedSteps(None, 1 if has_inputs else LONGEST_RUN)
        if self._chunks or has_inputs:
            return PlannedSteps(work, 1)
        return PlannedSteps(work, min(self.streams.steps_to_next_end(), 1 + self.cache.free // len(members)))

    def _schedule(self) -> Work:
        """Fills `_chunks`, and returns all that the step does."""
        streams, context = len(self.streams.members), self.streams.context
        if not (self._prompts or self._waiting):
            return Work(streams, context)
        may_overtake = self._gap < inf and self._kind.cuts_prompts and self._prompts and not self._encodes_only
        if may_overtake:
            self._order_prompts()
        budget = self._budget()
        if may_overtake and is_worth_passing(self._prompts[0].length - self._prompts[0].computed, budget):
            self._admit()  # the prompt that this lets in runs from the next step
        new = self._fill(budget)
        if self._encodes_only:
            return Work(embeddings=new.embeddings)
        return Work(streams + new.streams, context + new.context, new.tokens, new.pairs, new.embeddings)

    def _order_prompts(self) -> None:
        """As `connectors/plugins/scheduler/overtaking.py`."""
        if len(self._prompts) > 1:
            shortest_first = puts_shortest_first(next(self._orderings))
            self._prompts.sort(key=lambda one: one.length - one.computed if shortest_first else one.number)

    def _fill(self, budget: int) -> Work:
        """Schedules the prefill chunks, and returns their work."""
        encoder_budget, most = self._kind.batch_tokens, len(self._prompts) + len(self._waiting)
        streams = context = tokens = pairs = embeddings = 0
        while budget > 0 and len(self._chunks) < most and (len(self._chunks) < len(self._prompts) or self._admit()):
            request = self._prompts[len(self._chunks)]
            start = request.computed
            if not self._kind.cuts_prompts and request.length - start > budget and self._chunks:
                break
            is_whole = self._encodes_only or not self._kind.cuts_prompts
            end = request.length if is_whole else min(request.length, start + budget)
            while request.pixels and (item := request.pixels[0]).start < end:
                if item.stop > start:
                    if embeddings and embeddings + item.embeddings > encoder_budget and self._kind.cuts_prompts:
                        end, budget = max(start, item.start), 0
                        break
                    embeddings += item.embeddings
                del request.pixels[0]
            self._chunks.append((request, count := end - start))
            budget -= count
            if count == 1:  # such as the last token of a prompt whose KV was loaded
                streams, context = streams + 1, context + end
            else:
                tokens, pairs = tokens + count, pairs + attention_pairs(count, end)
        return Work(streams, context, tokens, pairs, embeddings)

    def _budget(self) -> int:
        """Returns the next step's budget of prompt tokens."""
        streams = len(self.streams.members)
        budget = self._kind.batch_tokens - streams
        gap = self._gap if streams else min(request.gang_gap for request in (*self._prompts, *self._waiting))
        if gap == inf or not self._kind.cuts_prompts:
            return budget
        if self._was_delayed:
            return min(budget, TOKENS_AFTER_A_DELAY)
        gap = gap_beside_a_neighbour(gap) if self._cores and self._cores.with_prompts - {self} else gap
        begun = [request.computed for request in self._prompts if request.length - request.computed > 1]
        depth = max(begun or [request.length for request in self._waiting], default=0)
        pixels = [item.embeddings for request in (*self._prompts, *self._waiting) for item in request.pixels]
        chunk_at = partial(self.believed.chunk, gap, streams, self.streams.context, pixels=pixels)
        if not self._kind.is_gang:
            return min(budget, chunk_at(depth))
        prompts = [(one.computed, left) for one in self._prompts if (left := one.length - one.computed) > 1]
        return min(budget, chunk_in_order(prompts + [(one.length, 0) for one in self._waiting], chunk_at))

    def _admit(self) -> bool:
        """Allocates KV pages to waiting requests in order, until it finds one that needs no KV load first.

        Returns whether it found such a request, which can be computed in this step.
        """
        while self._waiting and len(self.streams.members) + len(self._prompts) + self._loading < self._kind.streams:
            request = self._waiting[0]
            if not self._encodes_only:
                request.named = self.cache.take(request.hashes, request.length)
                if request.named is None:
                    break
                request.computed = request.named * BLOCK
            self._waiting.popleft()
            if not request.load():
                self._prompts.append(request)
                return True
            self._loading += 1
        return False

    def _preempt(self, request: EngineRequest) -> None:
        """Requeues a request for recomputation, with its answer so far as part of its prompt.

        The simulation does not repeat its encoding or its KV load.
        """
        if request in self.streams.members:
            self.streams.leave(request)
        else:
            self._prompts.remove(request)
        self.release(request)
        request.load = lambda: False
        self._waiting.appendleft(request)
        self.preemptions += 1

    def finish(self, work: Work, steps: int, began: float) -> None:
        now = self._loop.time()
        self.busy_seconds += now - began
        self.cache.grow((steps - 1) * len(self.streams.members))
        for stream in self.streams.advance(steps, now):
            self.release(stream)
            stream.on_last()
        chunks, self._chunks = self._chunks, []
        for request, count in chunks:
            request.computed += count
            self.computed_tokens += count
            if request.computed < request.length:
                request.on_chunk()
            else:
                self._prompts.remove(request)
                self._prompt_computed(request, now)
        self.on_steps(work, (now - began) / steps)

    def _prompt_computed(self, request: EngineRequest, now: float) -> None:
        if request.named is not None:
            whole = request.hashes[: request.length // BLOCK]
            self.cache.name(whole[request.named :])
            request.named = len(whole)
        if request.token_at is None:
            request.on_first()
        else:
            request.longest_gap = max(request.longest_gap, now - request.token_at)
            self.streams.gaps.append((now - request.token_at, 1))
        if request.left > 1:
            request.left -= 1
            self.streams.join(request)
        elif request.left:
            self.release(request)
            request.on_last()

    # Steps on shared cores, or on a shared device

    def _begin(self, cores: SharedCores) -> None:
        work, steps = self.plan()
        self._tell_neighbours(cores, work or Work())
        if work is not None:
            self._run_on_cores(cores, work)
            return
        self._active = False
        if steps == 1:
            self._wake()

    def _end(self, cores: SharedCores, work: Work) -> None:
        self.finish(work, 1, self._began)
        self._pause_or_begin(cores)

    def _pause_or_begin(self, cores: SharedCores) -> None:
        """Starts the next step, unless it should wait for a *neighbour*: another engine on the same device or cores.

        While a neighbour computes a prompt, a decode-only step is delayed as far as the ITL target allows.
        """
        streams = len(self.streams.members)
        if streams and self._gap < inf and not (self._prompts or self._waiting or self._unseen):
            wait = self._began + self.believed.pace(self._gap, streams, self.streams.context) - self._loop.time()
            if wait > 1e-6 and self not in cores.with_prompts and cores.with_prompts:
                self._was_delayed = True
                self._loop.call_later(min(wait, LONGEST_DELAY_S), self._pause_or_begin, cores)
                return
        self._begin(cores)

    def _tell_neighbours(self, cores: SharedCores, work: Work) -> None:
        for engines, active in (
            (cores.with_prompts, work.tokens or work.embeddings),
            (cores.with_streams, work.streams),
        ):
            (engines.add if active else engines.discard)(self)

    def _run_on_cores(self, cores: SharedCores, work: Work) -> None:
        """Runs a step on shared cores or a shared device.

        The engine uses all cores while no neighbour has work. A neighbour that only decodes does not reduce the
        threads of a step that has a prompt.
        """
        shared = cores.with_prompts - {self} or (self not in cores.with_prompts and cores.with_streams - {self})
        threads = self._threads if shared or self._gap == inf else cores.machine.cores
        self._began = self._loop.time()
        seconds, machine = max(self._speeds.seconds(work), self._kind.launches.seconds(work)), cores.machine
        end = partial(self._end, cores, work)
        for_prompts = self._speeds.token * work.tokens + self._speeds.pair * work.pairs
        for_prompts += self._speeds.embedding * work.embeddings
        on_one = for_prompts * machine.speedup + (seconds - for_prompts) * machine.stream_speedup
        if isinstance(cores, MpsDevice):
            for_streams = self._speeds.seconds(work) - for_prompts
            cores.run_step(seconds, end, computing=for_prompts / seconds, reading=for_streams / seconds)
        else:
            cores.run(on_one, end, threads, on_one / seconds, self._niceness)
