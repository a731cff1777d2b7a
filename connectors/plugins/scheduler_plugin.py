"""Stands around the engine's scheduler, which still decides what runs. It times the steps, and spends their slack.

- While streams run, a prompt is cut into chunks that keep their gaps within the target.
- While an engine on the same device or cores has a prompt or media to compute, streams step only as often as the target
  needs. A step costs nearly the same for one stream as for many, so fewer steps leave most of the time to the others.
- On a CPU, an engine takes the spare cores while no other has work.
- With speculative decoding, a request's first step is not padded with drafts where that would change its first token.
"""

import asyncio
import logging
import time
from collections import deque
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.sampling_params import SamplingType
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import PriorityRequestQueue
from vllm.v1.request import Request, RequestStatus

from ray_epd.connectors import messages as m
from ray_epd.connectors import vllm_version
from ray_epd.connectors.device.neighbours import Neighbours, SpareCores
from ray_epd.connectors.messages.engine_limits import EngineLimits, Item
from ray_epd.connectors.messages.plugin_params import ECParams, Timing
from ray_epd.connectors.rpc.rank_link import RankLink
from ray_epd.connectors.rpc.wire import expect
from ray_epd.connectors.step_clock import StepClock
from ray_epd.connectors.step_time import Work

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler
else:
    Scheduler = object  # the real base is known only in the engine, since vllm-ascend swaps the class

logger = logging.getLogger(__name__)

_REPORT_S = 0.1
_TIMED_EVERY_S = 0.05  # of steps that have only streams, since looking at one takes a pass over its requests
_DELAY_S = 0.03  # between looks for new requests and finished loads, while the streams wait
_TOKENS_AFTER_A_DELAY = 4  # tokens of a prompt, in the step for which the streams have waited already
_PAUSE_S = 0.1  # between two steps, after which the engine counts as having been idle
_WORTH_THREADS_S = 0.01  # a quicker step gains nothing from more threads
# If the wait for a step's output is under this share of the next step's launch, the step had ended during that launch.
_BRIEF_WAIT = 0.25


class _Scheduled(NamedTuple):
    """A step that has been scheduled, and whose output has not come."""

    scheduled_at: float
    work: Work  # if it is not timed, that of a recent step like it
    is_timed: bool
    launch_s: float = 0.0  # for which the engine's loop was busy with starting it


def install(config: VllmConfig, timing: Timing) -> None:
    """Has the engine wrap whichever scheduler it would use. `scheduler_cls` would not do: vllm-ascend overwrites it."""
    config.scheduler_config.get_scheduler_cls = partial(_wrapped, config.scheduler_config, timing)


def _wrapped(config: Any, timing: Timing) -> type:
    base: type = type(config).get_scheduler_cls(config)
    if not hasattr(base, "_update_after_schedule"):
        logger.warning("%s does not extend vLLM's Scheduler, so steps are neither timed nor paced", base.__name__)
        return base
    return type(base.__name__, (_Timed, base), {"_timing": timing})


def _unencoded(request: Request) -> list[int]:
    """The embeddings of each item that came as pixels, and that no step has reached yet."""
    exports = ECParams.load(request.ec_transfer_params).exports if request.mm_features else ()
    return [
        int(request.get_num_encoder_embeds(index))
        for index, item in enumerate(request.mm_features)
        if item.identifier in exports and item.mm_position.offset >= request.num_computed_tokens
    ]


class _Timed(Scheduler):  # type: ignore[misc]
    max_num_scheduled_tokens: int
    max_num_encoder_input_tokens: int
    waiting: Any
    dynamic_sd_lookup: list[int] | None
    _timing: Timing

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config, timing = self.scheduler_config, self._timing
        self._encodes_only = self.vllm_config.is_mm_encoder_only
        if self.ec_connector is not None:
            self.ec_connector.replay_tokens = getattr(self, "prefix_replay_tokens", 0)
        # Under vLLM's `priority` policy, a prompt that is preempted in the step that scheduled it leaves blocks in the
        # cache that were never computed. So we order only the waiting requests, and keep out of that policy's way.
        in_order = config.policy == "fcfs"
        if in_order and type(self.waiting).__module__.startswith("vllm."):  # vllm-ascend has queues of its own
            self.waiting = PriorityRequestQueue()
        self._cuts_prompts = in_order and config.enable_chunked_prefill and not config.disable_chunked_mm_input
        self._may_pace = timing.may_pace and not self.vllm_config.speculative_config  # an empty step loses the drafts
        self._neighbours = Neighbours(timing.neighbours) if timing.neighbours else None
        self._threads = self._fair_threads = torch.get_num_threads()
        self._spare_cores = SpareCores()
        self._kinds_run: set[bool] = set()  # of steps, by whether they had a single token
        self._pace = m.Pace(m.Speeds(), 0.0)
        self._stream_tokens = 1 + self.vllm_config.num_speculative_tokens  # that one stream may take in a step
        # vLLM pads no step while it has a table of drafts by batch size. Ours gives every size the configured number.
        pads = self.num_spec_tokens and self.dynamic_sd_lookup is None
        self._same_drafts = [self.num_spec_tokens] * (config.max_num_seqs + 1) if pads else None
        self._has_v2_runner = vllm_version.uses_v2_runner(self.vllm_config)
        self._last = Work()  # the last step that was looked at
        self._has_prompts = self._was_delayed = False
        self._has_newcomer = False  # since the last step
        self._idle_stats: Any = None  # of the last step, if it was empty
        self._stepped_at = self._looked_at = self._ended_at = 0.0
        self._under_way: dict[int, _Scheduled] = {}  # by the id of the scheduler's output
        self._stages = self.vllm_config.parallel_config.pipeline_parallel_size
        self._clock = StepClock(self._stages)
        self._launched_at = 0.0
        self._timed: deque[tuple[Work, float]] = deque(maxlen=1024)
        self._link = RankLink(timing.worker, None)
        self._reporting = self._link.start(self._report())

    def add_request(self, request: Request) -> None:
        self._has_newcomer |= not request.abort_immediately
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        budget, threshold = self.max_num_scheduled_tokens, self.scheduler_config.long_prefill_token_threshold
        encoder_budget, is_delayed = self.max_num_encoder_input_tokens, self._delay_decode_step()
        if is_delayed:
            self.max_num_scheduled_tokens = 0
        elif self._has_prompts or len(self.requests) > len(self.running):
            self._size_chunks()
        if self._same_drafts:
            self.dynamic_sd_lookup = None if self._may_pad() else self._same_drafts
        began = time.monotonic()
        try:
            output = super().schedule(*args, **kwargs)
        finally:
            self.max_num_scheduled_tokens, self.scheduler_config.long_prefill_token_threshold = budget, threshold
            self.max_num_encoder_input_tokens = encoder_budget
        self._was_delayed = is_delayed
        if not is_delayed:
            self._note(output, began)
        return output

    def get_grammar_bitmask(self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        """The engine calls this as soon as it has launched a step, unless a grammar must wait for the step before."""
        self._launched_at = now = time.monotonic()
        step = self._under_way.get(id(scheduler_output))
        if step and not scheduler_output.pending_structured_output_tokens:
            self._under_way[id(scheduler_output)] = step._replace(launch_s=now - step.scheduled_at)
        return super().get_grammar_bitmask(scheduler_output, *args, **kwargs)

    def update_from_output(self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        now = time.monotonic()
        if step := self._under_way.pop(id(scheduler_output), None):
            self._time(step, now)
        self._ended_at = now
        outputs = super().update_from_output(scheduler_output, *args, **kwargs)
        if scheduler_output.total_num_scheduled_tokens:
            self._idle_stats = None
        elif self._is_old_news(outputs):
            return {}
        return outputs

    def _time(self, step: _Scheduled, now: float) -> None:
        """A step that ended while the engine was launching a prompt's kernels cannot be timed.

        It counts as predicted. Otherwise the launch would be charged to it, and be missing from the prompt's time.
        No step counts as quicker than its own launch. Where the host is slower than the device, two outputs come
        together, and the second step would seem to take no time.
        """
        stages, launch_s = self._stages, self._launched_at - self._stepped_at
        if self._under_way and self._has_prompts and now - self._launched_at < _BRIEF_WAIT * launch_s:
            predicted = self._pace.speeds.seconds(step.work.times(stages)) / stages
            self._clock.stage_seconds(step.scheduled_at, now, at_most=predicted)
            return
        seconds = max(self._clock.stage_seconds(step.scheduled_at, now), step.launch_s)
        if step.is_timed:
            self._timed.append((step.work.times(stages), seconds * stages))
            if self._reporting.done():
                self._reporting = self._link.start(self._report())

    def _may_pad(self) -> bool:
        """Whether vLLM may add drafts of -1 to a request that begins with a single token, as all do after a hand-off.

        That keeps the step within a full CUDA graph, but the token then comes from the rejection sampler. The V1
        runner's takes -1 for a token. The V2 runner's samples rightly, but each platform has kernels of its own for it,
        and none promises a `seed` the same draw as the plain sampler's.
        """
        if not self._has_v2_runner:
            return False
        return len(self.requests) == len(self.running) or not any(
            request.status != RequestStatus.RUNNING
            and request.sampling_params.sampling_type == SamplingType.RANDOM_SEED
            for request in self.requests.values()
        )

    def _is_old_news(self, outputs: dict[int, Any]) -> bool:
        """Whether an empty step has nothing for the worker but the same statistics as the one before it.

        While it waits for a copy, vLLM takes such a step every millisecond, and each would wake the worker.
        """
        if len(outputs) != 1:
            return False
        (step,) = outputs.values()
        before, stats = self._idle_stats, step.scheduler_stats
        self._idle_stats = stats
        if step.outputs or step.finished_requests or stats is None:
            return False
        lookups = any(of and of.requests for of in (stats.prefix_cache_stats, stats.connector_prefix_cache_stats))
        if lookups or stats.kv_connector_stats or stats.ec_connector_stats:  # counts, which may repeat and be news
            return False
        return bool(stats == before)

    def _delay_decode_step(self) -> bool:
        """Sleeps a little and returns True, if the streams can wait and a neighbour has better use for the time."""
        due = self._has_prompts or self._has_newcomer or self.finished_recving_kv_req_ids or not self.running
        if due or not (self._neighbours and self._may_pace):
            return False
        speeds, gap = self._pace.speeds, self._pace.gap
        wait = self._stepped_at + speeds.pace(gap, len(self.running), self._last.context) - time.monotonic()
        if wait <= 0 or not self._neighbours.have("prompts"):
            return False
        if not self._under_way:  # or that step's tokens would be late, and the step would seem slow
            time.sleep(min(wait, _DELAY_S, gap / 8))
        return True

    def _size_chunks(self) -> None:
        """Lowers this step's limits. Streams go first, and each waiting request has a token, to begin after a load."""
        if not (self._cuts_prompts and self._pace.gap):
            return
        streams = [request for request in self.running if not request.is_prefill_chunk]
        if not any(request.num_output_tokens for request in streams):  # a finished prefill job is no stream
            return
        prompts = [request for request in self.running if request.is_prefill_chunk]
        self.running[:] = streams + prompts
        waiting = [request for request in self.requests.values() if request.status.name.startswith("WAITING")]
        depth = max((request.num_computed_tokens for request in prompts), default=0)
        if not prompts:  # a waiting prompt may be cached nearly to its end
            depth = max((request.num_tokens for request in waiting), default=0)
        context = sum(request.num_computed_tokens for request in streams)
        gap = self._pace.gap
        if self._neighbours and self._neighbours.have("prompts"):  # the step may take twice as long as it does alone
            gap /= 2
        pixels = [size for request in prompts + waiting for size in _unencoded(request)]
        chunk = (
            _TOKENS_AFTER_A_DELAY
            if self._was_delayed
            else self._pace.speeds.chunk(gap, len(streams), context, depth, pixels)
        )
        if pixels and self._pace.speeds.embedding:
            room = self._pace.speeds.embeddings_beside(chunk, gap, len(streams), context, depth)
            self._limit_encoding(room // self._stages, prompts)
        chunk //= self._stages  # a stream waits for a chunk in each of the batches that are under way
        chunk = max(chunk, self._stream_tokens)  # vLLM pads a newcomer's first step with drafts
        config, others = self.scheduler_config, (len(streams) + len(waiting)) * self._stream_tokens
        config.long_prefill_token_threshold = min(chunk, config.long_prefill_token_threshold or chunk)
        self.max_num_scheduled_tokens = min(self.max_num_scheduled_tokens, chunk + others)

    def _limit_encoding(self, embeddings: int, prompts: list[Request]) -> None:
        """Without this, the few tokens that a chunk leaves to another prompt could bring a whole image into the step.

        What any request needs at one time must still fit, even if it is only loaded. Or that request, perhaps one that
        was preempted, would block the queue.
        """
        limits = EngineLimits(gap=2 * int(self.vllm_config.num_prefill_lookahead_tokens))
        queued = [request for request in self.requests.values() if request.status != RequestStatus.RUNNING]
        needed = max(limits.most_at_hand([*map(Item.of, request.mm_features)]) for request in prompts + queued)
        self.max_num_encoder_input_tokens = min(self.max_num_encoder_input_tokens, max(embeddings, needed))

    def _note(self, output: SchedulerOutput, began: float) -> None:
        """Starts timing the step if it is worth it, and lets the neighbours know of it."""
        scheduled = output.num_scheduled_tokens
        only_streams = output.total_num_scheduled_tokens <= len(scheduled) * self._stream_tokens
        self._has_prompts = not only_streams or bool(output.scheduled_encoder_inputs)
        if self._neighbours and not self._has_prompts:  # a prompt may have got a single token, or none
            self._has_prompts = any(request.is_prefill_chunk for request in self.running)
        self._has_newcomer = False
        if scheduled:
            self._stepped_at = began
        is_due = self._has_prompts or self._last.tokens or began > self._looked_at + _TIMED_EVERY_S
        if scheduled and not self._encodes_only:
            if is_due:
                self._last, self._looked_at = self._work_of(output), began
            self._under_way[id(output)] = _Scheduled(began, self._last, bool(is_due))
        if self._neighbours:
            self._neighbours.tell("prompts", active=self._has_prompts)
            self._neighbours.tell("streams", active=bool(self.running))
            if self._timing.most_threads and began > self._ended_at + _PAUSE_S:
                self._spare_cores.restart()
            if scheduled and self._timing.most_threads:
                self._follow_work(self._neighbours, output.total_num_scheduled_tokens)

    def _work_of(self, output: SchedulerOutput) -> Work:
        streams = context = tokens = pairs = 0
        for name, count in output.num_scheduled_tokens.items():
            end = self.requests[name].num_computed_tokens  # it includes this step's already
            if count <= self._stream_tokens:
                streams, context = streams + 1, context + end
            else:
                tokens, pairs = tokens + count, pairs + count * (end - count // 2)
        items = output.scheduled_encoder_inputs.items()
        embeddings = sum(self.requests[name].get_num_encoder_embeds(i) for name, indices in items for i in indices)
        return Work(streams, context, tokens, pairs, int(embeddings))

    def _follow_work(self, neighbours: Neighbours, tokens: int) -> None:
        """Streams next door count only against other streams, since they give way to a prompt."""
        threads, gains = self._fair_threads, self._pace.speeds.step >= _WORTH_THREADS_S
        if (tokens == 1) not in self._kinds_run:
            # oneDNN never gives a size of batch more threads than it had the first time, and a lone stream's is 1.
            self._kinds_run.add(tokens == 1)
            threads = max(threads, self._timing.most_threads)
        elif gains and not (neighbours.have("prompts") or (not self._has_prompts and neighbours.have("streams"))):
            threads = max(threads, min(self._timing.most_threads, self._spare_cores.count()))
        if threads != self._threads:
            self._threads = threads
            torch._C.set_num_threads(threads)  # vLLM disables the public one for the sake of bound threads

    async def _report(self) -> None:
        """Runs on the link's thread, and ends when no step is left to report, so that an idle engine never wakes."""
        while True:
            await asyncio.sleep(_REPORT_S)
            if not (steps := [self._timed.popleft() for _ in range(len(self._timed))]):
                return
            self._pace = expect(m.Pace, await self._link.link.call(m.Stepped(steps), timeout=None))
