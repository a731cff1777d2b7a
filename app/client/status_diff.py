"""Turns successive answers of /epd/status into lines for a terminal: new events, and steps that take long."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

_EVENTS_REMEMBERED = 1000  # more events than one status holds
_LONG_STEP_S = 30  # a running step is printed again at this interval


class StatusDiff:
    def __init__(self, last_event: int = -1) -> None:
        """Events with ids up to `last_event` are never printed."""
        self._last_event = last_event
        self._seen: deque[tuple[int, float]] = deque(maxlen=_EVENTS_REMEMBERED)
        self._told: dict[str, object] = {}  # by worker id: the state and step that were last printed
        self._update: object = None
        self._warning: str | None = None

    def lines(self, status: Mapping[str, Any]) -> list[str]:
        """Returns what is new since the last call. No event is repeated, even if a proxy replica lags behind."""
        return [*self._vllm(status), *self._events(status), *self._update_step(status), *self._worker_steps(status)]

    def _vllm(self, status: Mapping[str, Any]) -> Iterator[str]:
        if (warning := untested_vllm(status)) and warning != self._warning:
            self._warning = warning
            yield warning

    def _events(self, status: Mapping[str, Any]) -> Iterator[str]:
        for event in status["events"]:
            mark = (event["id"], event["time"])  # ids start over if the application is deleted and deployed again
            if event["id"] > self._last_event and mark not in self._seen:
                self._seen.append(mark)
                yield describe(event)

    def _update_step(self, status: Mapping[str, Any]) -> Iterator[str]:
        update = status["update"]
        if update and update["state"] == "running" and update["step"] and update != self._update:
            self._update = update
            yield f"Updating: {update['step']}"

    def _worker_steps(self, status: Mapping[str, Any]) -> Iterator[str]:
        before, self._told = self._told, {}
        for worker in status["workers"]:
            if worker["state"] in ("placing", "configuring", "loading", "probing"):
                step, seconds = worker.get("step"), worker.get("step_seconds", 0)  # sent only during a step
                told = self._told[worker["id"]] = (worker["state"], step, seconds // _LONG_STEP_S)
                if told != before.get(worker["id"]):
                    doing = f"{worker['id']} {worker['state']}" + (f": {step}" if step else "")
                    yield doing + (f", for {seconds:.0f} s now" if seconds >= _LONG_STEP_S else "")


def untested_vllm(status: Mapping[str, Any]) -> str | None:
    """Returns a warning if the application runs on a version of vLLM that ray-epd has not been tested with."""
    vllm = status["vllm"]
    return None if vllm["tested"] else f"vLLM {vllm['version']} is untested. Check its answers with `epd verify`."


def describe(event: Mapping[str, Any]) -> str:
    """Returns an event's message, with its worker if the message does not name it, and a mark if it is a failure."""
    message, worker = event["message"], event["worker"]
    named = f"{worker}: {message}" if worker and worker not in message else message
    return f"FAILURE {named}" if event["failure"] else str(named)
