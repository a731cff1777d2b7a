"""Client-side flow control for many requests: an adaptive concurrency limit, and retries with backoff."""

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

_INITIAL_LIMIT, _MAX_LIMIT = 16, 4096  # the initial and the highest limit on requests in flight
_MAX_BYTES_IN_FLIGHT = 512 << 20  # the limit on the total size of the bodies in flight
_MIN_ROUND_ANSWERS = 32  # the fewest answers in a round (see `_answered`), since their latencies vary widely
# Larger batches raise both throughput and latency. The limit grows until the mean latency is this many times the best
# mean so far, where little throughput is left to gain.
_MAX_SLOWDOWN = 8.0
# If the limit has fallen below `_WELL_BELOW` times the peak concurrency, the requests must have become slower to serve.
# The best mean latency is then out of date, so each round multiplies it by `_BEST_LATENCY_DRIFT`.
_BEST_LATENCY_DRIFT, _WELL_BELOW = 1.05, 0.25
_MAX_HEADROOM = 2.5  # the limit is at most this multiple of the concurrency that the server really sees
# A 429 multiplies the limit by the first factor. From then on, a round raises the limit by at most the second.
_AFTER_REFUSAL, _RECOVERY = 0.7, 1.05
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 5.0
_FIRST_CONTACT_TIMEOUT_S = 15.0  # how long to retry a server that has never answered, since its address may be wrong
_MAX_FAILURES = 8  # a request is given up after this many failures during which later requests succeeded
_GIVEN_UP = b"The request was given up"  # marks a 503 that is not retried, since the request could crash more workers
_RETRYABLE_STATUSES = (408, 429, 502, 503, 504)


class ServerAwayError(RequestError):
    """The server has answered no request for too long, so the failure is not this request's fault."""


class Flow:
    def __init__(self, concurrency: int | None = None, patience: float = PATIENCE_S) -> None:
        """Without a `concurrency`, the limit on requests in flight adapts to the server.

        `patience` is how long to retry an unavailable server, in seconds.
        """
        if concurrency is not None and concurrency < 1:
            raise ValueError("`concurrency` must be at least 1")
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._most = concurrency or min(_MAX_LIMIT, files // 2 if files > 0 else _MAX_LIMIT)
        self._is_fixed, self._patience = concurrency is not None, patience
        self._limit = float(concurrency or _INITIAL_LIMIT)
        self._growth, self._best_latency_s, self._peak_concurrency = 2.0, inf, 0.0
        self._round: list[float] = []  # the seconds that each answer took
        self._round_began, self._cut_at = inf, -inf
        self._answered_since = -inf  # the latest send time of any answered request
        self._has_heard, self._body_bytes = False, 1.0
        self._away_since: float | None = None
        self.trouble = ""  # the error that is being retried, for the progress bar

    @property
    def limit(self) -> int:
        return int(
            self._limit
            if self._is_fixed
            else min(self._limit, max(_INITIAL_LIMIT, _MAX_BYTES_IN_FLIGHT / self._body_bytes))
        )

    def persistent(self, channel: Channel) -> Channel:
        """Returns a channel that retries while the server is busy or unavailable. It does not stream."""

        async def persisting(method: str, path: str, body: bytes) -> AsyncGenerator[tuple[int, bytes]]:
            async def send() -> Reply:
                return Reply(*await whole(channel, method, path, body))

            reply = await self.persist(send, len(body))
            yield reply.status, reply.body

        return persisting

    async def persist(self, send: Callable[[], Awaitable[Reply]], body_bytes: int) -> Reply:
        """Calls `send`, retrying while the server is busy or unavailable. Returns the last reply, even an error.

        Raises RequestError if the last try had no reply, and ServerAwayError once `patience` has run out.
        """
        pause_s, own_failures, last_failure_at = _FIRST_PAUSE_S, 0, inf
        self._body_bytes += (body_bytes + 1 - self._body_bytes) / _INITIAL_LIMIT
        while True:
            began = time.monotonic()
            try:
                reply = await send()
            except RequestError as failure:
                error, last_reply = failure, None
            else:
                self._has_heard = self._has_heard or reply.status != HTTPStatus.NOT_FOUND
                if not _is_retryable(reply.status, reply.body):
                    self._answered_since, now = max(self._answered_since, began), time.monotonic()
                    self._answered(now - began if reply.status == HTTPStatus.OK else None, now)
                    return reply
                error, last_reply = refusal(reply.status, reply.body), reply
            if error.status != HTTPStatus.TOO_MANY_REQUESTS:
                # A failure counts against this request only if the server has answered another one that was sent after
                # the last counted failure. Otherwise the server itself may be down.
                is_own_failure = self._answered_since > last_failure_at
                if is_own_failure or last_failure_at == inf:
                    own_failures, last_failure_at = own_failures + is_own_failure, time.monotonic()
            if not self._patience or own_failures >= _MAX_FAILURES:
                if last_reply is None:
                    raise error
                return last_reply
            self._failed(error, began)
            await asyncio.sleep(pause_s * random.uniform(0.5, 1))
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    def _answered(self, seconds: float | None, now: float) -> None:
        """Records an answer's latency, which is None for an error, and adjusts the limit at the end of a round.

        A *round* ends once about as many answers have come as the limit allows in flight. The limit moves towards the
        concurrency at which a round's mean latency is `_MAX_SLOWDOWN` times the best mean so far.
        """
        self._away_since, self.trouble = None, ""
        if seconds is None or self._is_fixed:
            return
        self._round.append(seconds)
        self._round_began = min(self._round_began, now - seconds) if self._best_latency_s == inf else self._round_began
        if len(self._round) >= max(_MIN_ROUND_ANSWERS, self.limit):
            mean, answers, self._round = sum(self._round) / len(self._round), len(self._round), []
            # The mean concurrency at the server, by Little's law. It is below the limit if the client is the
            # bottleneck.
            at_the_server = mean * answers / max(now - self._round_began, 1e-9)
            self._round_began, self._peak_concurrency = now, max(self._peak_concurrency, at_the_server)
            kept = self._best_latency_s * (
                _BEST_LATENCY_DRIFT if self._limit < _WELL_BELOW * self._peak_concurrency else 1
            )
            self._best_latency_s = mean if self._limit <= _INITIAL_LIMIT else min(mean, kept)
            change = max(0.5, min(self._growth, _MAX_SLOWDOWN * self._best_latency_s / mean))
            self._limit = min(
                self._most,
                max(min(_INITIAL_LIMIT, self._limit), min(self._limit * change, _MAX_HEADROOM * at_the_server)),
            )

    def _failed(self, error: RequestError, began: float) -> None:
        """Records a failed try. A 429 lowers the limit, and is retried without a deadline.

        Raises ServerAwayError once other errors have lasted for `patience` seconds.
        """
        now, self.trouble = time.monotonic(), str(error)
        if error.status == HTTPStatus.TOO_MANY_REQUESTS:
            self._away_since = None
            # Lower the limit only once for all the requests that were sent under the old limit.
            if began > self._cut_at and not self._is_fixed:
                self._limit, self._growth, self._cut_at = (
                    max(_INITIAL_LIMIT / 4, self._limit * _AFTER_REFUSAL),
                    _RECOVERY,
                    now,
                )
            return
        self._away_since = self._away_since or now
        patience = self._patience if self._has_heard else min(self._patience, _FIRST_CONTACT_TIMEOUT_S)
        if now - self._away_since > patience:
            raise ServerAwayError(error.status, f"{error} (for {patience:g} s)")


def _is_retryable(status: int, answer: bytes) -> bool:
    """Returns whether a reply is a temporary error, which a retry may fix.

    That includes a 404 or 500 that is not JSON, which Ray Serve itself sends while an application restarts.
    """
    if status == HTTPStatus.SERVICE_UNAVAILABLE and _GIVEN_UP in answer:
        return False
    return status in _RETRYABLE_STATUSES or (status in (404, 500) and not answer.startswith(b"{"))
