"""The one writer of the control plane's state."""

import logging
from collections.abc import Callable
from time import time

from ray_epd.actors.control import events as e
from ray_epd.actors.control.state import State
from ray_epd.actors.control.transitions import transition
from ray_epd.connectors.rpc.broadcast import Broadcast

logger = logging.getLogger(__name__)

_CLOCK_SAVE_S = 2.0  # how often the clock is saved while a deadline runs, so that a new fleet does not extend it


class Writer:
    def __init__(self, state: State, *, logs: bool = True) -> None:
        """With `logs`, each event for operators also goes to this process's log."""
        self._state, self._logs, self._changed = state, logs, Broadcast()
        self._changes, self._changed_at = 0, state.now

    @property
    def state(self) -> State:
        """The state as it is now. Read it again after an `await`."""
        return self._state

    @property
    def changes(self) -> int:
        """How many changes there have been that are worth saving."""
        return self._changes

    def send(self, event: e.Event) -> None:
        """Applies an event at once. If the event is refused, this raises DeploymentError and changes nothing."""
        before = self._state
        after = self._state = transition(before, event, time())
        if after is before:
            return
        if self._logs and (new_lines := after.last_event - before.last_event):
            for line in after.log.events[-new_lines:]:
                logger.log(logging.WARNING if line.failure else logging.INFO, "%s", line.message)
        if self._is_worth_saving(before, after, event):
            self._changes, self._changed_at = self._changes + 1, after.now
        elif not isinstance(event, e.Ticked):  # the next tick is soon enough to act on it
            return
        self._changed.notify()

    async def changed(self) -> None:
        await self._changed.wait()

    async def until(self, condition: Callable[[State], object]) -> None:
        while not condition(self._state):
            await self.changed()

    def _is_worth_saving(self, before: State, after: State, event: e.Event) -> bool:
        """Ticks, heartbeats and counts of requests come every second. They are saved with the next other change."""
        match event:
            case e.Ticked():
                has_deadlines = after.status.rollout or not all(worker.ready for worker in after.workers.values())
                is_due = bool(has_deadlines) and after.now >= self._changed_at + _CLOCK_SAVE_S
                return is_due or after.status.ray_is_silent != before.status.ray_is_silent
            case e.ProxyHeard(report):
                known, heard = before.status.proxies.get(report.id), after.status.proxies[report.id]
                is_news = known is None or not known.is_linked or known.report != heard.report
                return is_news or after.status.left_with_serve != before.status.left_with_serve
        return not isinstance(event, e.TrafficHeard)
