"""Subclasses the engine's scheduler, which still decides what runs, and calls the modules of `scheduler/` on each step.

step_timer      times the steps, for the worker's step-time model
chunk_sizer     cuts prompts into chunks that keep the ITL target
overtaking      lets a short prompt pass a long one
decode_pacer    delays decode steps while another engine on the device has a prompt
cpu_threads     takes a CPU's spare cores while no other engine has work
draft_padding   keeps speculative decoding from changing a request's first token
empty_steps     keeps empty steps from waking the worker
"""

import inspect
import logging
import time
from functools import partial
from typing import TYPE_CHECKING, Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import PriorityRequestQueue
from vllm.v1.request import Request

from ray_epd.connectors.device.neighbours import Neighbours
from ray_epd.connectors.messages.plugin_params import Timing
from ray_epd.connectors.plugins.scheduler.chunk_sizer import ChunkSizer
from ray_epd.connectors.plugins.scheduler.cpu_threads import CpuThreads
from ray_epd.connectors.plugins.scheduler.decode_pacer import DecodePacer
from ray_epd.connectors.plugins.scheduler.draft_padding import DraftPadding
from ray_epd.connectors.plugins.scheduler.empty_steps import EmptySteps
from ray_epd.connectors.plugins.scheduler.overtaking import Overtaking
from ray_epd.connectors.plugins.scheduler.step_timer import StepTimer
from ray_epd.connectors.rpc.rank_link import RankLink
from ray_epd.connectors.upstream.patches.engine import SCHEDULER_CLASS

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler
else:
    Scheduler = object  # the real base is known only in the engine, since vllm-ascend swaps the class

logger = logging.getLogger(__name__)


def install(config: VllmConfig, timing: Timing) -> None:
    """Makes the engine subclass the scheduler that it would use. The patch is pickled with `config`."""
    SCHEDULER_CLASS.replace(config.scheduler_config, partial(_wrapped, config.scheduler_config, timing))


def _wrapped(config: Any, timing: Timing) -> type:
    base: type = type(config).get_scheduler_cls(config)
    # A user's `scheduler_cls` may have only vLLM's abstract interface. `issubclass` cannot tell, since vllm-ascend
    # gives the name `Scheduler` to a subclass of its own.
    if all(inspect.isabstract(one) for one in base.__mro__ if one.__module__.startswith("vllm.")):
        logger.warning("%s does not extend vLLM's Scheduler, so steps are neither timed nor paced", base.__name__)
        return base
    return type(base.__name__, (_SchedulerHooks, base), {"_timing": timing})


class _SchedulerHooks(Scheduler):  # type: ignore[misc]
    """The overrides of vLLM's scheduler. A helper that this engine does not need, such as `_chunk_sizer`, is None."""

    max_num_scheduled_tokens: int
    max_num_encoder_input_tokens: int
    waiting: Any
    dynamic_sd_lookup: list[int] | None
    _timing: Timing

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config, timing = self.scheduler_config, self._timing
        if self.ec_connector is not None:
            self.ec_connector.replay_tokens = self.prefix_replay_tokens
        # Under vLLM's `priority` policy, a prompt that is preempted in the step that scheduled it leaves blocks in the
        # cache that were never computed. So we do not turn that policy on, and only order the waiting queue by
        # priority.
        in_order = config.policy == "fcfs"
        if in_order and type(self.waiting).__module__.startswith("vllm."):  # vllm-ascend has queues of its own
            self.waiting = PriorityRequestQueue()
        cuts_prompts = in_order and config.enable_chunked_prefill and not config.disable_chunked_mm_input
        # A delayed step is empty, and an empty step would lose the draft tokens.
        may_pace = timing.may_pace and not self.vllm_config.speculative_config
        pads_with_drafts = self.num_spec_tokens and self.dynamic_sd_lookup is None
        stages, encodes_only = (
            self.vllm_config.parallel_config.pipeline_parallel_size,
            self.vllm_config.is_mm_encoder_only,
        )
        # The most tokens that one stream takes in a step.
        self._stream_tokens = 1 + self.vllm_config.num_speculative_tokens
        self._neighbours = neighbours = Neighbours(timing.neighbours) if timing.neighbours else None
        self._has_prompts = False  # whether the last step had prompts or media to compute
        self._has_new_request = False  # whether a request has come since the last step
        self._was_delayed = False

        link = RankLink(timing.worker, None)
        self._step_timer = StepTimer(link, stages, self._stream_tokens, encodes_only=encodes_only)
        self._chunk_sizer = ChunkSizer(neighbours, stages, self._stream_tokens) if cuts_prompts else None
        self._decode_pacer = DecodePacer(neighbours, self._step_timer) if neighbours and may_pace else None
        self._cpu_threads = CpuThreads(neighbours, timing.most_threads) if neighbours and timing.most_threads else None
        self._draft_padding = DraftPadding(self) if pads_with_drafts else None
        self._overtaking, self._empty_steps = Overtaking(self._stream_tokens), EmptySteps()

    def add_request(self, request: Request) -> None:
        self._has_new_request |= not request.abort_immediately
        super().add_request(request)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        budget, threshold = self.max_num_scheduled_tokens, self.scheduler_config.long_prefill_token_threshold
        encoder_budget, is_delayed = self.max_num_encoder_input_tokens, self._delay_decode_step()
        if is_delayed:
            self.max_num_scheduled_tokens = 0
        elif self._chunk_sizer and (self._has_prompts or len(self.requests) > len(self.running)):
            self._overtaking.order_prompts(self)
            self._chunk_sizer.lower_limits(self, self._step_timer.pace, was_delayed=self._was_delayed)
            self._overtaking.keep_room(self)
        if self._draft_padding:
            self.dynamic_sd_lookup = self._draft_padding.lookup(self)
        began = time.monotonic()
        try:
            output = super().schedule(*args, **kwargs)
        finally:
            self.max_num_scheduled_tokens, self.scheduler_config.long_prefill_token_threshold = budget, threshold
            self.max_num_encoder_input_tokens = encoder_budget
        self._was_delayed = is_delayed
        if not is_delayed:
            self._note_step(output, began)
        return output

    def get_grammar_bitmask(self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        """Records the end of a step's launch.

        The engine calls this as soon as it has launched a step. The exception is a step with structured output, whose
        grammar may first have to wait for the previous step's tokens.
        """
        self._step_timer.launched(scheduler_output, time.monotonic())
        return super().get_grammar_bitmask(scheduler_output, *args, **kwargs)

    def update_from_output(self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        self._step_timer.finished(scheduler_output, time.monotonic(), self._has_prompts)
        outputs = super().update_from_output(scheduler_output, *args, **kwargs)
        if scheduler_output.total_num_scheduled_tokens:
            self._empty_steps.last_stats = None
        elif self._empty_steps.repeats_the_last(outputs):
            return {}
        return outputs

    def _delay_decode_step(self) -> bool:
        """Returns whether to delay decoding by leaving this step empty. Only a decode-only step may be delayed."""
        if not self._decode_pacer:
            return False
        is_due = self._has_prompts or self._has_new_request or self.finished_recving_kv_req_ids or not self.running
        return not is_due and self._decode_pacer.delay(len(self.running))

    def _note_step(self, output: SchedulerOutput, began: float) -> None:
        """Tells the timer, the neighbours and the thread count what has just been scheduled."""
        scheduled, tokens, timer = output.num_scheduled_tokens, output.total_num_scheduled_tokens, self._step_timer
        has_prompts = tokens > len(scheduled) * self._stream_tokens or bool(output.scheduled_encoder_inputs)
        if self._neighbours and not has_prompts:  # the test above misses a prompt that got one token or none
            has_prompts = any(request.is_prefill_chunk for request in self.running)
        self._has_prompts, self._has_new_request = has_prompts, False
        if scheduled:
            timer.scheduled(output, self.requests, began, has_prompts)
        if self._neighbours:
            self._neighbours.tell("prompts", active=has_prompts)
            self._neighbours.tell("streams", active=bool(self.running))
        if self._cpu_threads:
            self._cpu_threads.adjust(tokens, has_prompts, timer.pace.speeds.step, began - timer.ended_at)
