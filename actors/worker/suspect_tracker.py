"""Knows which jobs may have crashed a worker's engine, and tells their proxies before the worker exits.

A request's prompt, media and options are first used in its first steps. So a crash is blamed on the jobs that are
*starting*, and not on those that have been streaming for long. That is only a suspicion. When a suspect request is
retried, its job is *on trial*: it starts alone, so that a second crash can be blamed on it and on no other job.

A job comes to `admit` only after it has had its turn in the worker's queue. So a job on trial keeps its place in the
queue's order, and waits only for the jobs that the engine already has.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import Caller, Handler

_STARTING_OUTPUTS = 2  # a job is starting until it has this many outputs: the prompt's, and one decode step's
# If no job was starting, all streams are suspects when there are at most this many, and none otherwise.
_FEW_STREAMS = 8
# The most requests that one crash is blamed on. The oldest are chosen, since in a long queue the engine has not reached
# the others.
_MOST_SUSPECTS = 32
# A replayed stream counts as being at the token where it failed if it is within this many outputs of it, since the
# engine may be a step or two ahead of its outputs.
_NEAR_FAILURE_OUTPUTS = 2
_START_WAIT_S = 60.0  # the longest wait for a trial to start alone; after it, jobs are admitted anyway
# How long a job on trial may keep other trials waiting, counted from its arrival. So when many suspect streams resume
# together after a crash, none waits longer than this for the others to be cleared.
_TRIAL_WAIT_S = 10.0
_CRASH_NOTICE_S = 2.0  # the longest wait for proxies to hear of a crash before the worker exits
_POLL_S = 0.005


@dataclass(eq=False)
class _WatchedJob:
    job: m.Job
    caller: Caller
    arrived: float
    admitted: asyncio.Event = field(default_factory=asyncio.Event)
    trial: asyncio.Task[None] | None = None
    outputs: int = 0
    done: bool = False  # the engine computes nothing more for it

    def reply(self, message: m.Message) -> None:
        if isinstance(message, m.Output):
            self.outputs += 1
            self.done = message.finished
        elif isinstance(message, m.Prefilled | m.NeedsPixels):
            self.done = True
        self.caller.reply(message)

    @property
    def content(self) -> str:
        """The key that a crash is blamed on. A request's sequences and copies share it, so they are one suspect."""
        return self.job.fingerprint or self.job.id

    @property
    def start_order(self) -> tuple[bool, int]:
        """A sort key. A job with a lower key can start before this one, even if it reaches the engine later."""
        return isinstance(self.job.kv, m.PendingKV), self.job.urgency.priority if self.job.urgency else 0

    @property
    def running(self) -> bool:
        return self.admitted.is_set() and not self.done

    @property
    def starting(self) -> bool:
        return self.running and self.outputs < _STARTING_OUTPUTS

    @property
    def unproven(self) -> bool:
        """Whether a crash now would be blamed on this job: it is starting, on trial, or near where it failed before.

        A stream that is replayed after a failure generates the token at which it failed again, and that token may be
        the cause.
        """
        near_failure = self.job.replayed > 0 and abs(self.outputs - self.job.replayed) <= _NEAR_FAILURE_OUTPUTS
        return self.running and (near_failure or self.outputs < max(_STARTING_OUTPUTS, self.job.trial))


class SuspectTracker:
    def __init__(self, handle: Handler, finish_steps: Callable[[], Awaitable[None]]) -> None:
        """Wraps `handle`, which must await `admit` before it gives a job to the engine.

        `finish_steps` returns when the engine has run the steps it had scheduled.
        """
        self._handle, self._finish_steps = handle, finish_steps
        self._entries: dict[str, _WatchedJob] = {}  # by job id; admitted jobs are in order of admission
        self._admission = asyncio.Lock()  # no job starts while somebody holds it
        self._trials = asyncio.Lock()
        self._cause: str | None = None

    async def handle(self, message: m.Message, caller: Caller) -> m.Message | None:
        if not isinstance(message, m.Job):
            return await self._handle(message, caller)
        if self._cause is not None:
            return m.Crashed(cause=self._cause)
        entry = self._entries[message.id] = _WatchedJob(message, caller, asyncio.get_running_loop().time())
        try:
            return await self._handle(message, Caller(caller.link, entry.reply))
        finally:
            del self._entries[message.id]
            if entry.trial:
                entry.trial.cancel()

    async def admit(self, job: m.Job) -> None:
        """Returns when the job may go to the engine: at once, unless it or another job is on trial."""
        entry = self._entries[job.id]
        if job.trial:
            entry.trial = asyncio.create_task(self._hold_trial(entry))
            await entry.admitted.wait()
        elif self._admission.locked() and self._starts_before_trial(entry):
            entry.admitted.set()
        else:
            async with self._admission:
                entry.admitted.set()
        self._entries[job.id] = self._entries.pop(job.id)

    async def report_crash(self, cause: str) -> None:
        """Sends `Crashed` to each job's proxy, marking the suspects. Call when the engine has failed by itself.

        Returns once the proxies have closed the suspects' jobs, or after `_CRASH_NOTICE_S`.
        """
        self._cause = cause
        suspects = self._suspects()
        alone = len({entry.content for entry in suspects}) == 1
        for entry in self._entries.values():
            crashed = m.Crashed(cause=cause, running=entry.running)
            if entry in suspects:
                crashed = m.Crashed(
                    cause=cause, running=True, suspect=entry.job.fingerprint, alone=alone, outputs=entry.outputs
                )
            entry.caller.reply(crashed)
        await asyncio.sleep(_POLL_S)
        await _until(lambda: suspects.isdisjoint(self._entries.values()), _CRASH_NOTICE_S)

    def _suspects(self) -> set[_WatchedJob]:
        """The jobs that may have caused a crash.

        Their number is bounded, since each suspect's retry starts alone and so holds up a worker's other jobs.
        """
        if unproven := [entry for entry in self._entries.values() if entry.unproven]:
            oldest = list(dict.fromkeys(entry.content for entry in unproven))[:_MOST_SUSPECTS]
            return {entry for entry in unproven if entry.content in oldest}
        streams = {entry for entry in self._entries.values() if entry.running}
        return streams if len({entry.content for entry in streams}) <= _FEW_STREAMS else set()

    def _starts_before_trial(self, entry: _WatchedJob) -> bool:
        """Whether the job may pass a waiting trial.

        A trial waits for the jobs that are starting. If the engine would start this job before one of those anyway,
        holding it back gains nothing.
        """
        starting = [other for other in self._entries.values() if other.starting]
        trial_has_begun = any(other.trial for other in starting)
        return not trial_has_begun and any(entry.start_order < other.start_order for other in starting)

    async def _hold_trial(self, entry: _WatchedJob) -> None:
        """Admits a suspect's job once no other is starting, and keeps new ones out until it has started itself.

        Running streams continue meanwhile. Other trials wait longer, until this job has produced enough outputs to be
        cleared.
        """
        clock = asyncio.get_running_loop().time
        deadline = entry.arrived + _TRIAL_WAIT_S
        async with self._trials:
            async with self._admission:
                try:
                    await _until(lambda: not any(other.starting for other in self._entries.values()), _START_WAIT_S)
                    with suppress(Exception):  # a dead engine fails the job too
                        await self._finish_steps()  # scheduled steps may still include an aborted job
                finally:
                    entry.admitted.set()
                await _until(lambda: not entry.starting, _START_WAIT_S)
            await _until(lambda: not entry.unproven, deadline - clock())


async def _until(condition: Callable[[], bool], limit_s: float) -> None:
    """Waits until `condition` holds, or for `limit_s`. It polls, so the per-token path need not signal anything."""
    with suppress(TimeoutError):
        async with asyncio.timeout(limit_s):
            while not condition():
                await asyncio.sleep(_POLL_S)
