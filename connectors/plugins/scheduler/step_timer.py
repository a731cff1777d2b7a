"""Times the engine's steps and reports them to the worker, which answers with fitted speeds and the ITL target."""

import asyncio
from collections import deque
from typing import NamedTuple

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.rank_link import RankLink
from ray_epd.connectors.rpc.wire import expect
from ray_epd.connectors.step_clock import StepClock
from ray_epd.connectors.step_time import Work, attention_pairs

_REPORT_S = 0.1
# How often a decode-only step is timed. Not all are, because counting a step's work takes a pass over its requests.
_TIMED_EVERY_S = 0.05
# If the wait for a step's output is shorter than this share of the next step's launch time, the step is taken to have
# ended during that launch.
_BRIEF_WAIT_SHARE = 0.25


class _Scheduled(NamedTuple):
    """A step that has been scheduled, and whose output has not come."""

    scheduled_at: float
    work: Work  # for a step that is not timed, the work of a recent similar step
    is_timed: bool
    launch_s: float = 0.0  # how long the engine's loop was busy with starting it


class StepTimer:
    """For each step, call `scheduled`, `launched` and `finished`. All times are from `time.monotonic`."""

    def __init__(self, link: RankLink, stages: int, stream_tokens: int, *, encodes_only: bool) -> None:
        """`stages` is the pipeline parallel size, and `stream_tokens` the most tokens that a stream takes in a step."""
        self.pace = m.Pace(m.Speeds(), 0.0)  # the worker's latest answer
        self.last_work = Work()  # the work of the last step for which it was counted
        self.stepped_at = 0.0  # when the last step that had tokens was scheduled
        self.ended_at = 0.0  # when the last output came
        self.under_way: dict[int, _Scheduled] = {}  # the steps in flight, by the `id` of their SchedulerOutput
        self._stages, self._stream_tokens, self._encodes_only = stages, stream_tokens, encodes_only
        self._clock = StepClock(stages)
        self._counted_at = self._launched_at = 0.0
        self._unreported: deque[tuple[Work, float]] = deque(maxlen=1024)
        self._link = link
        self._reporting = link.start(self._report())

    def scheduled(self, output: SchedulerOutput, requests: dict[str, Request], began: float, has_prompts: bool) -> None:
        """Starts timing a step. Call it only for a step that has tokens."""
        self.stepped_at = began
        if self._encodes_only:
            return
        is_due = has_prompts or self.last_work.tokens or began > self._counted_at + _TIMED_EVERY_S
        if is_due:
            self.last_work, self._counted_at = self._work_of(output, requests), began
        self.under_way[id(output)] = _Scheduled(began, self.last_work, bool(is_due))

    def launched(self, output: SchedulerOutput, now: float) -> None:
        self._launched_at = now
        step = self.under_way.get(id(output))
        if step and not output.pending_structured_output_tokens:
            self.under_way[id(output)] = step._replace(launch_s=now - step.scheduled_at)

    def finished(self, output: SchedulerOutput, now: float, has_prompts: bool) -> None:
        """Records the step's time. `has_prompts` is about the step that was scheduled last, which may be a later one.

        A step that ended while the engine was launching a prompt's kernels cannot be timed, since the engine saw its
        output late. It is not reported, and the clock advances by at most its predicted time. Otherwise the launch
        would count towards this step, and be missing from the prompt's time.

        A step's time is never less than its own launch time. If the host is slower than the device, two outputs arrive
        together, and the second step would seem to take no time.
        """
        self.ended_at = now
        if not (step := self.under_way.pop(id(output), None)):
            return
        stages, launch_s = self._stages, self._launched_at - self.stepped_at
        if self.under_way and has_prompts and now - self._launched_at < _BRIEF_WAIT_SHARE * launch_s:
            predicted = self.pace.speeds.seconds(step.work.times(stages)) / stages
            self._clock.stage_seconds(step.scheduled_at, now, at_most=predicted)
            return
        seconds = max(self._clock.stage_seconds(step.scheduled_at, now), step.launch_s)
        if step.is_timed:
            self._unreported.append((step.work.times(stages), seconds * stages))
            if self._reporting.done():
                self._reporting = self._link.start(self._report())

    def _work_of(self, output: SchedulerOutput, requests: dict[str, Request]) -> Work:
        streams = context = tokens = pairs = 0
        for name, count in output.num_scheduled_tokens.items():
            end = requests[name].num_computed_tokens  # this already includes the tokens of this step
            if count <= self._stream_tokens:
                streams, context = streams + 1, context + end
            else:
                tokens, pairs = tokens + count, pairs + attention_pairs(count, end)
        items = output.scheduled_encoder_inputs.items()
        embeddings = sum(requests[name].get_num_encoder_embeds(i) for name, indices in items for i in indices)
        return Work(streams, context, tokens, pairs, int(embeddings))

    async def _report(self) -> None:
        """Sends the timed steps to the worker, on the link's thread.

        It ends when no step is left to report, so that an idle engine never wakes.
        """
        while True:
            await asyncio.sleep(_REPORT_S)
            if not (steps := [self._unreported.popleft() for _ in range(len(self._unreported))]):
                return
            self.pace = expect(m.Pace, await self._link.link.call(m.Stepped(steps), timeout=None))
