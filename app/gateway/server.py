"""The gateway's ASGI application. It knows no API key: whenever a key matters, it asks the applications."""

import asyncio
import json
import re
import secrets
from collections.abc import Coroutine, Sequence
from http import HTTPStatus
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from ray_epd.app.gateway import choice, fields, headers
from ray_epd.app.gateway.body import Bodies
from ray_epd.app.gateway.choice import Backend
from ray_epd.app.gateway.directory import Directory
from ray_epd.app.gateway.upstream import Upstream, WholeResponse
from ray_epd.app.proxy.admission.guard import error_response, route_path
from ray_epd.app.proxy.admission.request_budget import RefusedError
from ray_epd.app.proxy.http.cors import is_preflight
from ray_epd.app.proxy.http.route_names import OF_VLLM
from ray_epd.configs.platform.gateway import GatewayConfig

# These routes of vLLM's administer or describe one application. Only its other routes are relayed.
_NOT_RELAYED = (
    "/abort_requests",
    "/inference/v1/abort_requests",
    "/load",
    "/v1/load_lora_adapter",
    "/v1/unload_lora_adapter",
)
RELAYED_ROUTES = tuple(path for path in OF_VLLM if path not in _NOT_RELAYED)
_IS_RELAYED = re.compile("|".join(re.escape(path).replace(r"\{response_id\}", r"[\w-]+") for path in RELAYED_ROUTES))
_ELSEWHERE = (
    "The gateway serves only the models' routes, such as /v1/chat/completions. Find /epd, /metrics and the other "
    "admin routes under each application's own route prefix."
)
_UNAVAILABLE = "No application can serve this model now; see `epd status`, and try again in a moment."
_KEY_REFUSALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
_REFRESH_S = 1.0

Answers = dict[Backend, WholeResponse]


class GatewayServer:
    def __init__(self, config: GatewayConfig, directory: Directory, upstream: Upstream) -> None:
        self._directory, self._upstream, self._bodies = directory, upstream, Bodies(config)
        self._router = Router([Route("/health", self._health)], redirect_slashes=False, default=self._serve)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app: ASGIApp = self._router
        if scope["type"] == "http" and headers.RELAYED in Request(scope).headers:
            app = looped = error_response(HTTPStatus.LOOP_DETECTED, "This request has already passed a gateway.")
            looped.headers[headers.RELAYED] = "loop"
        await app(scope, receive, send)

    async def _health(self, _: Request) -> Response:
        can_serve = any(backend.models and backend.health == "up" for backend in self._directory.backends)
        return Response(status_code=HTTPStatus.OK if can_serve else HTTPStatus.SERVICE_UNAVAILABLE)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._router.not_found(scope, receive, send)
            return
        path, everyone = route_path(scope), self._directory.backends
        response: Response | None
        if not _IS_RELAYED.fullmatch(path):
            response = error_response(HTTPStatus.NOT_FOUND, _ELSEWHERE)
        elif is_preflight(scope):  # it names no model, so it passes if any application allows it
            response = _best(await self._ask(everyone, scope, "OPTIONS", path))
        elif (scope["method"], path) == ("GET", "/v1/models"):
            response = _merged_models(await self._ask(everyone, scope))
        else:
            try:
                async with self._bodies.received(Request(scope, receive)) as body:
                    response = await _unless_disconnected(self._route(scope, body, send), receive)
            except RefusedError as refusal:
                response = _refusal(refusal.status, str(refusal), await self._ask(everyone, scope))
            except ClientDisconnect:
                response = None
        if response:
            await response(scope, receive, send)

    async def _route(self, scope: Scope, body: Sequence[bytes], send: Send) -> Response | None:
        """Relays the request to an application that has its model. If it cannot, it returns the response to send."""
        given = Request(scope).headers
        found = await self._bodies.read_fields(body, given.get("content-type", ""))
        conversation = found.session or fields.digest(given.get("x-session-id")) or found.conversation
        conversation = conversation or secrets.token_hex(8)

        owners = choice.serving(self._directory.backends, found.model)
        if not choice.ranked(owners, conversation):
            await self._directory.refresh(_REFRESH_S)  # a LoRA may just have been loaded, or a worker become ready
            owners = choice.serving(self._directory.backends, found.model)
        if owners:
            if await self._relay(choice.ranked(owners, conversation), scope, body, send):
                return None
            return _refusal(HTTPStatus.SERVICE_UNAVAILABLE, _UNAVAILABLE, await self._ask(owners, scope))

        # The model is unknown. An application that accepts the client's key gives vLLM's own 404 for this route.
        backends = self._directory.backends
        answers = await self._ask(backends, scope)
        if starting := [b for b in backends if b.prefix is not None and not b.models and not _refuses(answers.get(b))]:
            theirs = {backend: answers[backend] for backend in starting if backend in answers}
            return _refusal(HTTPStatus.SERVICE_UNAVAILABLE, _UNAVAILABLE, theirs)  # one of them may have the model
        accepting = [backend for backend, answer in answers.items() if answer.status == HTTPStatus.OK]
        if found.model and await self._relay(accepting, scope, body, send):
            return None
        return _refusal(HTTPStatus.SERVICE_UNAVAILABLE, _UNAVAILABLE, answers)

    async def _relay(self, backends: Sequence[Backend], scope: Scope, body: Sequence[bytes], send: Send) -> bool:
        """Tries the applications in turn. Returns whether one of them has answered the client."""
        for backend in backends:
            if await self._upstream.relay(backend.prefix or "", scope, body, send, is_last=backend is backends[-1]):
                return True
        return False

    async def _ask(
        self, backends: Sequence[Backend], scope: Scope, method: str = "GET", path: str = "/v1/models"
    ) -> Answers:
        """Sends each application a request with the client's headers, and so its key. Returns the answers that came."""
        routed = [backend for backend in backends if backend.prefix is not None]
        asked = [backend for backend in routed if backend.health != "silent"] or routed
        answers = await asyncio.gather(
            *(self._upstream.ask(method, f"{backend.prefix}{path}", scope["headers"]) for backend in asked)
        )
        return {backend: answer for backend, answer in zip(asked, answers, strict=True) if answer}


def _refuses(answer: WholeResponse | None) -> bool:
    return answer is not None and answer.status in _KEY_REFUSALS


def _best(answers: Answers) -> Response:
    """Returns the first success, or else the first failure that is not about the key, or else any."""
    if not answers:
        return error_response(HTTPStatus.SERVICE_UNAVAILABLE, _UNAVAILABLE)
    return min(answers.values(), key=lambda answer: (answer.status != HTTPStatus.OK, _refuses(answer))).as_asgi()


def _merged_models(answers: Answers) -> Response:
    lists = [answer for answer in answers.values() if answer.status == HTTPStatus.OK]
    if not lists:
        return _best(answers)
    cards: dict[str, Any] = {}
    for answer in lists:
        for card in json.loads(answer.body)["data"]:
            cards.setdefault(card["id"], card)
    return lists[0]._replace(body=json.dumps({"object": "list", "data": list(cards.values())}).encode()).as_asgi()


def _refusal(status: HTTPStatus, message: str, answers: Answers) -> Response:
    """Returns our own error, with an application's CORS headers. If all `answers` refuse the key, returns the first."""
    accepting = [answer for answer in answers.values() if not _refuses(answer)]
    if answers and not accepting:
        return _best(answers)
    response = error_response(status, message)
    response.raw_headers += headers.of_cors(accepting[0].headers if accepting else ())
    if status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE):
        response.headers["retry-after"] = "1"
    return response


async def _unless_disconnected(work: Coroutine[Any, Any, Response | None], receive: Receive) -> Response | None:
    """Returns the result of `work`, or cancels it as soon as the client leaves. The body must have been received."""
    working, leaving = asyncio.create_task(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else None
    finally:
        working.cancel()
        leaving.cancel()
