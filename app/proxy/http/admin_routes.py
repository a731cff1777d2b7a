"""Our own routes: /health, /metrics and those under /epd/. They are matched before vLLM's."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from http import HTTPStatus
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from ray_epd.app.proxy.admission import upload
from ray_epd.app.proxy.admission.guard import TENANT, error_response
from ray_epd.app.proxy.admission.request_budget import RefusedError
from ray_epd.app.proxy.http import auth
from ray_epd.app.proxy.http.scale_body import parse_replicas
from ray_epd.app.proxy.observe import page, profile, status
from ray_epd.app.proxy.observe.metrics import Observer
from ray_epd.app.proxy.observe.trace import OUTCOMES
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.app.proxy.tenants.directory import TenantDirectory
from ray_epd.configs.errors import DeploymentError
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import CallError, expect

logger = logging.getLogger(__name__)

_SCALE_BODY_BYTES = 1024
_KEEP_ALIVE_S = 5.0


class Routes:
    def __init__(
        self,
        membership: Membership,
        observer: Observer,
        verify: Callable[[], Awaitable[dict[str, Any]]],
        upload_timeout_s: Callable[[], float],
        tenants: TenantDirectory | None = None,
    ) -> None:
        self._membership, self._observer, self._run_checks = membership, observer, verify
        self._upload_timeout_s, self._tenants = upload_timeout_s, tenants

    def table(self) -> list[Route]:
        return [
            Route("/health", self._health),
            Route("/metrics", self._metrics),
            Route("/epd", self._page),
            Route("/epd/", self._page),
            Route("/epd/status", self._status),
            Route("/epd/profile", self._profile),
            Route("/epd/traffic", self._traffic),
            Route("/epd/scale", self._scale, methods=["POST"]),
            Route("/epd/verify", self._verify, methods=["POST"]),
            Route("/epd/requests", self._requests),
            Route("/epd/requests/{id:path}", self._trace),
        ]

    async def _health(self, _: Request) -> Response:
        return Response(status_code=HTTPStatus.OK if self._membership.can_serve else HTTPStatus.SERVICE_UNAVAILABLE)

    async def _metrics(self, request: Request) -> Response:
        return Response(
            await self._observer.exposition(auth.only_tenant(request.scope)), media_type=CONTENT_TYPE_PLAIN_0_0_4
        )

    async def _page(self, _: Request) -> Response:
        return page.response(HTTPStatus.OK)

    async def _status(self, request: Request) -> Response:
        only_tenant = auth.only_tenant(request.scope)
        found = await status.status(self._membership, self._observer)
        found["tenants"] = await self._tenants.status(only_tenant) if self._tenants else []
        if only_tenant:
            found["versions"] = [*map(_without_tenants, found["versions"])]
        return JSONResponse(found)

    async def _profile(self, _: Request) -> Response:
        if found := await profile.measure(self._membership, self._observer.load):
            return JSONResponse(msgspec.to_builtins(found))
        return error_response(HTTPStatus.SERVICE_UNAVAILABLE, "No decode worker is ready; see `epd status`.")

    async def _traffic(self, _: Request) -> Response:
        if isinstance(sent := await self._membership.ask_fleet(m.GetSent()), m.SentLately):
            body = await asyncio.to_thread(lambda: msgspec.json.encode({"requests": profile.as_trace(sent.requests)}))
            return Response(body, media_type="application/json")
        return error_response(HTTPStatus.SERVICE_UNAVAILABLE, "The fleet does not answer; ask again in a moment.")

    async def _requests(self, request: Request) -> Response:
        text, outcome = request.query_params.get("q", ""), request.query_params.get("outcome", "")
        if outcome and outcome not in OUTCOMES:
            return error_response(HTTPStatus.BAD_REQUEST, f"`outcome` must be one of {', '.join(OUTCOMES)}.")
        own_only = not auth.rights(request.scope).may_operate
        if own_only and TENANT not in request.scope:  # without API keys, requests have no known owner
            return auth.only_the_operator(request.scope, "list requests")
        listing = await self._observer.traces.recent(text, outcome, request.scope[TENANT] if own_only else None)
        return JSONResponse(status.requests(listing.traces, listing.partial) | {"own_only": own_only})

    async def _trace(self, request: Request) -> Response:
        tenant, own_only = request.scope.get(TENANT, ""), not auth.rights(request.scope).may_operate
        if trace := await self._observer.traces.find(request.path_params["id"], tenant, own_only=own_only):
            return JSONResponse(trace)
        if own_only:  # always 403, so that the response does not reveal whether another key has used this id
            return auth.only_the_operator(request.scope, "look for an id that none of your recent requests has")
        return error_response(HTTPStatus.NOT_FOUND, "No recent request has this id.")

    async def _scale(self, request: Request) -> Response:
        """Passes new numbers of workers to the fleet, and answers without waiting for workers to start or drain."""
        if refusal := _refusal_unless_json(request):
            return refusal
        body = b""
        try:
            async for chunk in upload.chunks(request, self._upload_timeout_s()):
                body += chunk
                if len(body) > _SCALE_BODY_BYTES:
                    raise RefusedError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "The body is too large for three numbers.")
            answer = await self._membership.tell_fleet(m.Scale(parse_replicas(body)))
            if isinstance(answer, m.Refused):
                raise DeploymentError(answer.reason)
            return JSONResponse({"replicas": expect(m.Scaled, answer).replicas})
        except RefusedError as error:
            return error_response(error.status, str(error))
        except ClientDisconnect:
            return Response(status_code=HTTPStatus.BAD_REQUEST)
        except DeploymentError as error:
            return error_response(HTTPStatus.BAD_REQUEST, str(error))
        except CallError:
            return error_response(HTTPStatus.SERVICE_UNAVAILABLE, "The fleet is starting; ask again in a moment.")

    async def _verify(self, request: Request) -> Response:
        if refusal := _refusal_unless_json(request):
            return refusal
        if not self._membership.members.started:
            return error_response(HTTPStatus.SERVICE_UNAVAILABLE, "The workers are starting; see `epd status`.")
        if self._membership.members.outdated:  # workers with different settings may well answer differently
            return error_response(HTTPStatus.SERVICE_UNAVAILABLE, "An update is under way; see `epd status`.")
        return StreamingResponse(self._report(), media_type="application/json")

    async def _report(self) -> AsyncIterator[str]:
        """Runs the checks of `epd verify`, and yields their report as JSON.

        While they run, it yields blank lines, which JSON allows, so that no load balancer closes the connection as
        idle.
        """
        checks = asyncio.ensure_future(self._run_checks())
        try:
            while not checks.done():
                yield "\n"
                await asyncio.wait([checks], timeout=_KEEP_ALIVE_S)
            yield json.dumps(checks.result())
        except Exception as error:  # status 200 has been sent, so only the body can carry the error
            logger.exception("The checks of `epd verify` broke off")
            yield json.dumps(
                {"error": {"message": f"the checks broke off with {type(error).__name__}; see the proxy's log"}}
            )
        finally:
            checks.cancel()


def _without_tenants(version: dict[str, Any]) -> dict[str, Any]:
    config = {key: value for key, value in version["config"].items() if key != "tenants"}
    changes = [change for change in version["changes"] if not change["key"].startswith("tenants")]
    return version | {"config": config, "changes": changes}


def _refusal_unless_json(request: Request) -> Response | None:
    """Returns a 415 response unless the request's content type is JSON.

    This stops cross-site requests. A browser lets any web page post a form to this server, but lets a page post JSON
    only if CORS allows the page's origin.
    """
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json":
        return None
    return error_response(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "Send `Content-Type: application/json`.")
