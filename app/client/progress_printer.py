"""Prints the events of an application on a private cluster, and remembers whether anything has failed."""

import time
from collections.abc import Callable, Mapping, Sequence
from http import HTTPStatus
from typing import Any

from ray_epd.app.client.connection import RequestError
from ray_epd.app.client.remote import connect_with_any_key, read_status
from ray_epd.app.client.status_diff import StatusDiff

_SILENCE_S = 30  # how long /epd/status may fail before we say so; replacing a proxy replica is quicker


class ProgressPrinter:
    def __init__(self, url: str, show: Callable[[str], None], key: str | None = None) -> None:
        self.saw_failure = False
        self._url, self._show, self._diff = url, show, StatusDiff()
        self._keys = [key] if key else []
        self._problems: dict[str, str | None] = {}
        self._last_status_at: float | None = None

    def poll(self, other_keys: Sequence[str] = ()) -> None:
        """Prints what is new in /epd/status. Does not raise if the server is unreachable or its key has changed."""
        try:
            status = read_status(connect_with_any_key(self._url, [*other_keys, *self._keys]), timeout=5)
        except RequestError as error:
            if self._last_status_at is not None and time.monotonic() - self._last_status_at > _SILENCE_S:
                refused = error.status == HTTPStatus.UNAUTHORIZED
                reason = "the API key has changed" if refused else "/epd/status does not answer"
                self.problem("silence", f"No news can be shown here, since {reason}")
            return
        self._last_status_at = time.monotonic()
        self.problem("silence", None)
        for line in self._diff.lines(status):
            self._show(line)
        self._tell_of_failure(status)

    def problem(self, source: str, text: str | None) -> None:
        """Prints the problem that `source` reports, unless it is the same as last time. None clears the problem."""
        if text and text != self._problems.get(source):
            self.saw_failure = True
            self._show(text)
        self._problems[source] = text

    def _tell_of_failure(self, status: Mapping[str, Any]) -> None:
        failures = [event["message"] for event in status["events"] if event["failure"]]
        error = status["error"]
        self.saw_failure |= bool(failures or error) or any(w["state"] == "failed" for w in status["workers"])
        told = not error or any(error in message for message in failures)
        self.problem("fleet", None if told else f"FAILURE {error}")
