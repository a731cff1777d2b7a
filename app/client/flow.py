"""How fast many requests are sent: how many are open at a time, and what is waited out."""

import asyncio
import random
import resource
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from http import HTTPStatus
from math import inf

from ray_epd.app.client.connection import Channel, Reply, RequestError, refusal, whole

LOW_PRIORITY = 10
PATIENCE_S = 600.0

_FIRST, _MOST = 16, 4096  # open requests
_MOST_BYTES = 512 << 20  # in their bodies
_SHORTEST_ROUND = 32  # answers, whose lengths may differ widely
# Batching makes answers slower as it makes the fleet quicker. At this many times the best mean, little is left to gain.
_SLOWDOWN = 8.0
# If the limit falls well below its highest, requests have grown. That best mean then rises by this in each round.
_FORGETTING, _WELL_BELOW = 1.05, 0.25
_SPARE = 2.5  # the most that the limit may be of the requests that are really at the server
_AFTER_REFUSAL, _RECOVERY = 0.7, 1.05
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 5.0
_UNTIL_FIRST_SIGN_S = 15.0  # a server that has never been heard from may be at another address
_STRIKES = 8  # failures of one request while later ones are answered
_GIVEN_UP = b"The request was given up"  # a 503 after which another try could cost more workers
_PASSING = (408, 429, 502, 503, 504)


class ServerAwayError(RequestError):
    """The server has answered no request for too long, so this one is not at fault."""


class Flow:
    def __init__(self, concurrency: int | None = None, patience: float = PATIENCE_S) -> None:
        """Without a `concurrency` it finds one. `patience` is the seconds for which a server may be away."""
        if concurrency is not None and concurrency < 1:
            raise ValueError("`concurrency` must be at least 1")
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._most = concurrency or min(_MOST, files // 2 if files > 0 else _MOST)
        self._is_fixed, self._patience = concurrency is not None, patience
        self._limit = float(concurrency or _FIRST)
        self._growth, self._best, self._highest = 2.0, inf, 0.0
        self._round: list[float] = []  # the seconds that each answer took
        self._round_began, self._cut_at = inf, -inf
        self._answered_since = -inf  # when the latest request that has been answered was sent
        self._has_heard, self._body_bytes = False, 1.0
        self._away_since: float | None = None
        self.trouble = ""  # what is being waited out

    @property
    def limit(self) -> int:
        return int(self._limit if self._is_fixed else min(self._limit, max(_FIRST, _MOST_BYTES / self._body_bytes)))

    def persistent(self, channel: Channel) -> Channel:
        """Returns a channel for whole answers, which asks again while the server is busy or away."""

        async def persisting(method: str, path: str, body: bytes) -> AsyncGenerator[tuple[int, bytes]]:
            async def send() -> Reply:
                return Reply(*await whole(channel, method, path, body))

            reply = await self.persist(send, len(body))
            yield reply.status, reply.body

        return persisting

    async def persist(self, send: Callable[[], Awaitable[Reply]], body_bytes: int) -> Reply:
        """Sends a request again while the server is busy or away, and returns the last reply, which may be an error.

        Raises RequestError if the last try had no reply, and ServerAwayError once the patience has run out.
        """
        pause, strikes, struck_at = _FIRST_PAUSE_S, 0, inf
        self._body_bytes += (body_bytes + 1 - self._body_bytes) / _FIRST
        while True:
            began = time.monotonic()
            try:
                reply = await send()
            except RequestError as failure:
                error, last_reply = failure, None
            else:
                self._has_heard = self._has_heard or reply.status != HTTPStatus.NOT_FOUND
                if not _may_pass(reply.status, reply.body):
                    self._answered_since, now = max(self._answered_since, began), time.monotonic()
                    self._answered(now - began if reply.status == HTTPStatus.OK else None, now)
                    return reply
                error, last_reply = refusal(reply.status, reply.body), reply
            if error.status != HTTPStatus.TOO_MANY_REQUESTS:
                is_struck = self._answered_since > struck_at
                if is_struck or struck_at == inf:
                    strikes, struck_at = strikes + is_struck, time.monotonic()
            if not self._patience or strikes >= _STRIKES:
                if last_reply is None:
                    raise error
                return last_reply
            self._failed(error, began)
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE_S)

    def _answered(self, seconds: float | None, now: float) -> None:
        """After each round of as many answers as are open, the limit moves towards `_SLOWDOWN`."""
        self._away_since, self.trouble = None, ""
        if seconds is None or self._is_fixed:
            return
        self._round.append(seconds)
        self._round_began = min(self._round_began, now - seconds) if self._best == inf else self._round_began
        if len(self._round) >= max(_SHORTEST_ROUND, self.limit):
            mean, answers, self._round = sum(self._round) / len(self._round), len(self._round), []
            at_the_server = mean * answers / max(now - self._round_began, 1e-9)  # fewer if the client is the slower
            self._round_began, self._highest = now, max(self._highest, at_the_server)
            kept = self._best * (_FORGETTING if self._limit < _WELL_BELOW * self._highest else 1)
            self._best = mean if self._limit <= _FIRST else min(mean, kept)
            change = max(0.5, min(self._growth, _SLOWDOWN * self._best / mean))
            self._limit = min(
                self._most, max(min(_FIRST, self._limit), min(self._limit * change, _SPARE * at_the_server))
            )

    def _failed(self, error: RequestError, began: float) -> None:
        """Raises ServerAwayError once the patience has run out. A server that says 429 is there, and is waited for."""
        now, self.trouble = time.monotonic(), str(error)
        if error.status == HTTPStatus.TOO_MANY_REQUESTS:
            self._away_since = None
            if began > self._cut_at and not self._is_fixed:  # once for all that were sent under the old limit
                self._limit, self._growth, self._cut_at = max(_FIRST / 4, self._limit * _AFTER_REFUSAL), _RECOVERY, now
            return
        self._away_since = self._away_since or now
        patience = self._patience if self._has_heard else min(self._patience, _UNTIL_FIRST_SIGN_S)
        if now - self._away_since > patience:
            raise ServerAwayError(error.status, f"{error} (for {patience:g} s)")


def _may_pass(status: int, answer: bytes) -> bool:
    """While an application restarts, Ray Serve itself says 404 or 500, and not in JSON as we would."""
    if status == HTTPStatus.SERVICE_UNAVAILABLE and _GIVEN_UP in answer:
        return False
    return status in _PASSING or (status in (404, 500) and not answer.startswith(b"{"))
