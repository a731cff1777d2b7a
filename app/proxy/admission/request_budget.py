"""Charges each HTTP request to its proxy replica's `limits`, until it is answered or its client has gone."""

import asyncio
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from http import HTTPStatus
from typing import Any, Self

from ray_epd.app.proxy.admission.namespaces import narrowed
from ray_epd.app.proxy.admission.pacer import Pacer
from ray_epd.app.proxy.observe.trace import Trace
from ray_epd.app.proxy.routing.policy import Pin
from ray_epd.app.proxy.tenants.account import Account
from ray_epd.configs.schema import LimitsConfig

# What may start in one turn of the event loop, and what each start costs, in units of roughly half a millisecond.
_TURN_BUDGET = 32
_REQUEST_COST = 8
_BODY_BYTES_PER_UNIT = 64 << 10
_TOKENS_PER_UNIT = 1024
_OPTION_BYTES_PER_UNIT = 4096


class RefusedError(Exception):
    """The request is refused. `Guard` answers with this status and message.

    If the message quotes the request, give a `reason` that does not, for the trace.
    """

    def __init__(self, status: HTTPStatus, message: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.status, self.reason = status, reason or message


def too_large(what: str, key: str, limit: int) -> RefusedError:
    return RefusedError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"{what} is over `limits.{key}`, which is {limit}.")


class Capacity:
    """The request slots and memory in use in one proxy replica. The lock guards memory, which threads reserve too."""

    def __init__(self, limits: LimitsConfig, api_keys: int = 1, named: Sized = ()) -> None:
        """Each of the `api_keys` is a tenant with no name."""
        self.limits, self.api_keys, self._named = limits, api_keys, named
        self.lock = threading.Lock()
        self.requests = 0
        self.of_tenant: Counter[str] = Counter()  # open requests, by tenant
        self.memory = 0
        # Bytes that each request will need in vLLM's media processor. The processor takes one request at a time, so
        # only the largest entry counts against the limit.
        self.processing: dict[Exchange, int] = {}
        self.pacer = Pacer(_TURN_BUDGET)

    @property
    def tenants(self) -> int:
        return self.api_keys + len(self._named)


class Exchange:
    """One HTTP request's share of the capacity, and the state that its sequences have in common.

    Entering takes one of the `limits.requests` slots, or raises RefusedError, and sets `current_exchange`. Leaving
    cancels the request's tasks, and gives back its slot and memory. It holds memory in three ways:

        reserve(nbytes)                  until the exchange is left
        reserve(..., for_processing=n)   until `processed` is called, or the exchange is left
        borrow(nbytes)                   until that block ends, even after the exchange is left
    """

    def __init__(
        self, capacity: Capacity, trace: Trace | None = None, tenant: str = "", account: Account | None = None
    ) -> None:
        """Only a tenant that the config names has an `account`."""
        self.trace, self.tenant, self.account = trace or Trace(), tenant, account
        self.searches_beams = False
        # With a single API key, requests that carry no key, as from `connect(handle)`, share that key's caches.
        self.key_namespace = narrowed("", "tenant" if account else "key", (account or capacity.api_keys > 1) and tenant)
        self.namespace = self.key_namespace  # once the body is parsed, it is narrowed by the `cache_salt`
        self.prompt_cache_key: object = None  # from the body; OpenAI's clients name a session by it
        self.limits = capacity.limits
        self.body = b""
        self.option_bytes = 0  # size of the sampling options, which are copied for each sequence
        self.grammar_check = asyncio.Lock()  # the request's prompts may share a grammar, and checking changes it
        self.characters = 0  # given to the tokenizer so far
        self.preamble: asyncio.Task[Sequence[int]] | None = None  # see vllm_api/system_prompt.py
        self.pin: Pin | None = None  # only `epd verify` sets one; no field or header of a request can
        self.decodes_here = False  # no media item may stay a file
        self.may_start_over = False  # `Guard` would run the request again, and the client has been sent nothing
        self.void_because: str | None = None  # if set, the answer is dropped, and `Guard` calls `start_over`
        self._capacity = capacity
        self._memory = 0
        self._borrowed = 0
        self._work: set[asyncio.Task[Any]] = set()
        self._open = True
        self.afterwards: Callable[[], None] | None = None  # called after leaving, once all owned tasks have ended

    def __enter__(self) -> Self:
        self._require_free_place()
        self._count(1)
        current_exchange.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._count(-1)
        with self._capacity.lock:
            self._open = False
            self._capacity.memory -= self._memory
            self._capacity.processing.pop(self, None)
        for task in self._work:
            task.cancel()
        if afterwards := self.afterwards:
            asyncio.gather(*self._work, return_exceptions=True).add_done_callback(lambda _: afterwards())
        self._work.clear()
        self.body = b""  # a keep-alive connection's context, or a reference cycle, may keep this object alive

    @contextmanager
    def uploading(self) -> Iterator[None]:
        """Gives up the request's slot while its body arrives, so that slow clients keep nobody out.

        Raises RefusedError at the end if no slot is free any more.
        """
        self._count(-1)
        try:
            yield
            self._require_free_place()
        finally:
            self._count(1)

    def _count(self, change: int) -> None:
        self._capacity.requests += change
        self._capacity.of_tenant[self.tenant] += change

    @property
    def _is_below_fair_share(self) -> bool:
        """Whether the request's tenant holds less than half of an equal share of the request slots."""
        capacity, limit = self._capacity, self.limits.requests
        return capacity.tenants > 1 and capacity.of_tenant[self.tenant] < limit / (2 * capacity.tenants)

    def _require_free_place(self) -> None:
        """Raises RefusedError if all slots are taken, unless the tenant is well below its fair share."""
        if self._capacity.requests >= self.limits.requests and not self._is_below_fair_share:
            raise RefusedError(
                HTTPStatus.TOO_MANY_REQUESTS, "The server has as many requests as `limits.requests` allows."
            )

    async def require_quota(self) -> None:
        if self.account and not await self.account.may_start():
            raise RefusedError(HTTPStatus.TOO_MANY_REQUESTS, self.account.refusal())

    def leave_room(self) -> None:
        """Raises RefusedError if this low-priority request would use slots or memory kept for urgent requests."""
        capacity, limits = self._capacity, self.limits
        of_others = capacity.memory - self._memory
        # A tenth of the slots is kept for urgent requests. A tenant below its fair share may use half of that reserve.
        # While it does, other tenants' low-priority requests are refused, so the slots that they free go to it.
        kept = limits.requests // (20 if self._is_below_fair_share else 10)
        if capacity.requests > limits.requests - kept or of_others > limits.memory * 3 // 4:
            raise RefusedError(HTTPStatus.TOO_MANY_REQUESTS, "The rest of `limits` is kept for more urgent requests.")

    @property
    def tasks(self) -> int:
        """The number of tasks that the exchange owns: one for each running sequence."""
        return len(self._work)

    def own(self, task: asyncio.Task[Any]) -> None:
        """Has `task` cancelled when the exchange is left, or at once if it has been left already.

        When Serve cancels a request, vLLM's handler lives on: it does not stop its work, and may even start more.
        """
        if self._open:
            self._work.add(task)
            task.add_done_callback(self._work.discard)  # a beam search starts new ones for each token
        else:
            task.cancel()

    async def start_over(self, kept_bytes: int) -> None:
        """Ends the request's work and frees all its memory but `kept_bytes`, for a second run that decodes here."""
        assert self.void_because is not None
        for task in self._work:
            task.cancel()
        await asyncio.gather(*self._work, return_exceptions=True)
        with self._capacity.lock:
            self._capacity.memory -= self._memory - kept_bytes
            self._memory = kept_bytes
            self._capacity.processing.pop(self, None)
        self.trace.start_over(self.void_because)
        if self.account:
            self.account.prompts.clear()
            self.account.settle()
        self.characters, self.preamble, self.afterwards = 0, None, None
        self.decodes_here, self.may_start_over, self.void_because = True, False, None

    async def request_turn(self) -> None:
        """Waits for the pacer to let the request start. Call once the body has been read, before it is parsed."""
        await self._capacity.pacer.wait(self, _REQUEST_COST + len(self.body) // _BODY_BYTES_PER_UNIT)

    async def sequence_turn(self, prompt_tokens: int) -> None:
        """Waits for the pacer to let one sequence start. Call before the sequence is hashed, routed and sent."""
        cost = 1 + prompt_tokens // _TOKENS_PER_UNIT + self.option_bytes // _OPTION_BYTES_PER_UNIT
        await self._capacity.pacer.wait(self, cost)

    def reserve(self, nbytes: int, for_processing: int = 0) -> None:
        """Charges memory to the request, or raises RefusedError. Call before allocating, from any thread.

        `for_processing` is further memory that is needed only while vLLM's media processor works on this request.
        """
        with self._capacity.lock:
            processing = self._capacity.processing.get(self, 0) + for_processing
            self._check(nbytes, 0, processing)
            self._memory += nbytes
            self._capacity.memory += nbytes
            if processing:
                self._capacity.processing[self] = processing

    def require_room(self, nbytes: int) -> None:
        """Raises RefusedError if the request could not take so much more even alone. It reserves nothing.

        That is enough for pixels that a worker will make, since the worker bounds their sum over all requests.
        """
        if self._memory + nbytes > self.limits.memory:
            raise too_large("The memory that this request needs", "memory", self.limits.memory)

    def processed(self) -> None:
        """Gives back what was reserved `for_processing`."""
        with self._capacity.lock:
            self._capacity.processing.pop(self, None)

    @contextmanager
    def borrow(self, nbytes: int) -> Iterator[None]:
        """Reserves memory until the block ends, even if the client has left by then.

        It is for work that may outlive the exchange: decoding a media item, or running a sequence.
        """
        with self._capacity.lock:
            self._check(0, nbytes, self._capacity.processing.get(self, 0))
            self._borrowed += nbytes
            self._capacity.memory += nbytes
        try:
            yield
        finally:
            with self._capacity.lock:
                self._borrowed -= nbytes
                self._capacity.memory -= nbytes

    def _check(self, kept: int, borrowed: int, processing: int) -> None:
        """Raises RefusedError unless `kept` and `borrowed` more bytes fit. Call with the lock held.

        `processing` is the request's total for the media processor. The processor runs only after the media decoders
        have given back what they borrowed, so only the excess over the borrowed bytes counts.

        The status is 413 if the request would not fit even alone, and 429 if other requests are in the way or the
        exchange has been left.
        """
        beyond_borrowed = max(0, processing - self._borrowed - borrowed)
        self.require_room(kept + self._borrowed + borrowed + beyond_borrowed)
        of_others = (nbytes for exchange, nbytes in self._capacity.processing.items() if exchange is not self)
        needed = self._capacity.memory + kept + borrowed + max([beyond_borrowed, *of_others])
        if not self._open or needed > self.limits.memory:
            raise RefusedError(HTTPStatus.TOO_MANY_REQUESTS, "Other requests are using all of `limits.memory`.")


current_exchange: ContextVar[Exchange] = ContextVar("current_exchange")
