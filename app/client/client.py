"""The Python client of a running application: it chats, reads status and traces, and resizes the fleet."""

import asyncio
import json
import time
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
)
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, closing
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from operator import length_hint
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote

from anyio.from_thread import start_blocking_portal
from tqdm.auto import tqdm

from ray_epd.app.client.chat_messages import Images, Prompt, messages
from ray_epd.app.client.completions import Completions
from ray_epd.app.client.connection import (
    DEFAULT_URL,
    Channel,
    RequestError,
    base_url,
    closed_at_exit,
    kept_alive,
    over_handle,
    over_http,
    refusal,
    run_blocking,
    with_timeout,
)
from ray_epd.app.client.credentials import find_admin_key, find_api_keys
from ray_epd.app.client.flow import LOW_PRIORITY, PATIENCE_S, Flow, ServerAwayError
from ray_epd.configs.errors import DeploymentError

if TYPE_CHECKING:
    from ray.serve.handle import DeploymentHandle

CHAT = "/v1/chat/completions"

_Question = Prompt | Mapping[str, Any]  # a prompt, or the arguments of `chat`
_Item = TypeVar("_Item")
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Answer:
    """A whole answer, or one piece of a stream. `response` is all that the server sent for it."""

    text: str
    id: str
    finish_reason: str | None
    response: dict[str, Any] = field(repr=False)

    def __str__(self) -> str:
        return self.text


def connect(
    target: "str | DeploymentHandle[Any]" = DEFAULT_URL, *, api_key: str | None = None, admin_key: str | None = None
) -> "Client":
    """Returns a client for the application at a URL, or behind a Serve handle. Sends nothing yet.

    `api_key` defaults to VLLM_API_KEY, or else EPD_READ_KEY, and `admin_key` to EPD_ADMIN_KEY. A handle needs neither.
    """
    if not isinstance(target, str):
        return Client(None, over_handle(target))
    url, keys = base_url(target), [api_key] if api_key else find_api_keys()[:1]
    return Client(url, over_http(url, keys, admin_key or find_admin_key()))


class Client:
    """Made by `launch` or `connect`. A call that the server refuses, or that cannot reach it, raises RequestError.

    `options` are fields of OpenAI's chat request, or of vLLM's, such as `max_tokens`.
    """

    def __init__(self, url: str | None, channel: Channel) -> None:
        self.url = url
        self._channel = channel

    def chat(self, prompt: Prompt, images: Images = (), **options: Any) -> Answer:
        """Returns the whole answer to a question or to OpenAI-style messages. `images` join the last message."""
        return run_blocking(partial(self.achat, prompt, images, **options))

    async def achat(self, prompt: Prompt, images: Images = (), **options: Any) -> Answer:
        if options.get("stream"):
            raise TypeError("for a stream, call `stream` or `astream`")
        return _answer(await self._json("POST", CHAT, await _body(prompt, images, options)))

    def stream(self, prompt: Prompt, images: Images = (), **options: Any) -> Iterator[Answer]:
        """Yields the answer in pieces as they are generated. Leaving the loop early stops the request."""
        pieces = self.astream(prompt, images, **options)

        def blocking() -> Generator[Answer]:
            with start_blocking_portal() as portal:
                while piece := portal.call(anext, pieces, None):
                    yield piece

        return closed_at_exit(blocking())

    async def astream(self, prompt: Prompt, images: Images = (), **options: Any) -> AsyncGenerator[Answer]:
        body, unread = await _body(prompt, images, options | {"stream": True}), b""
        async with aclosing(self._parts("POST", CHAT, body)) as parts:
            async for part in parts:
                *lines, unread = (unread + part).split(b"\n")
                for line in lines:
                    if line.startswith(b"data: [DONE]"):
                        return
                    if line.startswith(b"data: "):
                        yield _answer(json.loads(line.removeprefix(b"data: ")))
        raise RequestError(None, "the stream broke off")

    def map(
        self,
        requests: Iterable[_Question],
        *,
        concurrency: int = 16,
        progress: bool = True,
        **options: Any,
    ) -> list[Answer | Exception]:
        """Runs many requests, `concurrency` at a time, and returns their answers in the order of the requests.

        A request that fails has its exception in place of an answer. Each request is a prompt, or a mapping of `chat`'s
        arguments, which override `options`.
        """
        if concurrency < 1 or isinstance(requests, str):
            raise ValueError("`map` takes several requests, and a `concurrency` of at least 1")
        completions = self.as_completed(requests, concurrency=concurrency, patience=0, **{"priority": None, **options})
        with closing(completions):
            results = dict(tqdm(completions, total=length_hint(requests) or None, unit="request", disable=not progress))
        return [results[index] for index in range(len(results))]

    def as_completed(
        self,
        requests: Iterable[_Question] | AsyncIterable[_Question],
        *,
        concurrency: int | None = None,
        patience: float = PATIENCE_S,
        priority: int | None = LOW_PRIORITY,
        **options: Any,
    ) -> Completions[_Question, Answer]:
        """Runs any number of requests, given as for `map`. Iterate over the result with `for` or `async for`.

        It yields each request's index with its answer or exception, as the request finishes. Without a `concurrency`,
        it finds one that keeps the fleet busy. It retries after a 429, and for up to `patience` seconds while the
        server is unavailable. With `patience=0` it never retries.
        """
        if isinstance(requests, str):
            raise ValueError("`as_completed` takes several requests")
        options = options if priority is None else {"priority": priority, **options}

        def chat(client: Client, request: _Question) -> Awaitable[Answer]:
            return client.achat(**{**options, **(request if isinstance(request, Mapping) else {"prompt": request})})

        return many(self, requests, chat, Flow(concurrency, patience))

    def status(self) -> dict[str, Any]:
        """Returns /epd/status: the state, vLLM's version, the workers, the connectors, the bottleneck and events."""
        return run_blocking(partial(self._json, "GET", "/epd/status"))

    def trace(self, answer: Answer | str) -> dict[str, Any]:
        """Returns the trace of a recent request, given its answer, a piece of its stream, or its id."""
        request_id = answer if isinstance(answer, str) else answer.id
        return run_blocking(partial(self._json, "GET", f"/epd/requests/{quote(request_id, safe='')}"))

    def scale(
        self, *, encoder: int | None = None, prefill: int | None = None, decode: int | None = None, wait: bool = True
    ) -> dict[str, int]:
        """Changes the number of workers of each given role, and returns the wanted numbers of all roles.

        With `wait`, returns only when exactly those workers exist and are ready, and raises DeploymentError if one does
        not start. The fleet then goes on trying until it is scaled back.
        """
        given = {"encoder": encoder, "prefill": prefill, "decode": decode}
        body = {role: count for role, count in given.items() if count is not None}
        replicas: dict[str, int] = run_blocking(partial(self._json, "POST", "/epd/scale", body))["replicas"]
        while wait and not _settled(self.status()):
            time.sleep(0.2)
        return replicas

    async def _json(self, method: str, path: str, body: object = None) -> dict[str, Any]:
        answer = b"".join([part async for part in self._parts(method, path, body)])
        try:
            return dict(json.loads(answer))
        except (ValueError, TypeError):
            raise RequestError(None, _not_ours(self)) from None

    async def _parts(self, method: str, path: str, body: object) -> AsyncGenerator[bytes]:
        """Sends `body` as JSON and yields the answer's bytes. Raises RequestError unless the status is 2xx."""
        async with aclosing(self._channel(method, path, b"" if body is None else json.dumps(body).encode())) as parts:
            async for status, part in parts:
                if status >= HTTPStatus.MULTIPLE_CHOICES:
                    raise refusal(status, part + b"".join([rest async for _, rest in parts]))
                yield part


def many(
    client: Client,
    items: Iterable[_Item] | AsyncIterable[_Item],
    job: Callable[[Client, _Item], Awaitable[_Value]],
    flow: Flow,
) -> Completions[_Item, _Value]:
    """Runs `job` for each item, with a client that reuses its connections and retries as `flow` decides."""

    @asynccontextmanager
    async def workshop() -> AsyncIterator[Callable[[_Item], Awaitable[_Value]]]:
        async with kept_alive(client._channel) as channel:
            yield partial(job, Client(client.url, flow.persistent(channel)))

    return Completions(items, workshop, flow)


def ends_a_job(error: Exception) -> bool:
    """Returns whether the error should stop a whole batch job, because every other request would fail the same way."""
    refuses_the_key = isinstance(error, RequestError) and error.status in (
        HTTPStatus.UNAUTHORIZED,
        HTTPStatus.FORBIDDEN,
    )
    return refuses_the_key or isinstance(error, ServerAwayError)


def connections(client: Client) -> AbstractAsyncContextManager[Channel]:
    """Opens a channel that reuses connections, for `epd batch`, which sends raw bodies and stores whole replies."""
    return kept_alive(client._channel)


def ask(client: Client, path: str, needed_field: str, body: object = None, *, timeout: float = 30) -> dict[str, Any]:
    """For the `epd` command: posts `body`, or gets `path` if there is no body, and returns the answer's JSON.

    Raises RequestError also if the server is silent for `timeout` seconds, or if its answer lacks `needed_field`.
    """
    timed = Client(client.url, with_timeout(client._channel, timeout))
    body = json.loads(json.dumps(body, default=str))  # a YAML config may hold dates, which are sent as text
    answer = run_blocking(partial(timed._json, "GET" if body is None else "POST", path, body))
    if needed_field not in answer:
        raise RequestError(None, _not_ours(client))
    return answer


def verification(client: Client) -> dict[str, Any]:
    """For `epd verify`: has the application run its checks, and returns their report."""
    report = run_blocking(partial(client._json, "POST", "/epd/verify", {}))
    if "format" not in report:
        error = report.get("error")
        message = error.get("message") if isinstance(error, dict) else None
        raise RequestError(None, message or _not_ours(client))
    return report


def _not_ours(client: Client) -> str:
    return f"{client.url} does not answer as ray-epd does"


async def _body(prompt: Prompt, images: Images, options: Mapping[str, Any]) -> dict[str, Any]:
    has_none = isinstance(images, tuple | list) and not images
    return {
        "messages": messages(prompt, ()) if has_none else await asyncio.to_thread(messages, prompt, images),
        **options,
    }


def _answer(response: dict[str, Any]) -> Answer:
    if error := response.get("error"):  # a stream reports its failure in the body, since status 200 was sent
        raise RequestError(error.get("code"), error["message"])
    choice: dict[str, Any] = next(iter(response["choices"]), {})
    text = (choice.get("message") or choice.get("delta") or {}).get("content") or ""
    return Answer(text, response["id"], choice.get("finish_reason"), response)


def _settled(status: Mapping[str, Any]) -> bool:
    """Returns whether exactly the wanted workers exist and are ready. Raises DeploymentError if one has failed."""
    workers = status["workers"]
    for worker in workers:
        if worker["state"] == "failed":
            raise DeploymentError(f"{worker['error']}\nThe fleet goes on trying until you scale back.")
    wanted = sum(status["wanted_workers"].values())
    return all(worker["state"] == "ready" for worker in workers) and len(workers) == wanted
