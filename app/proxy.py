"""The EPD proxy: our routes in front of vLLM's. It answers /health and /epd/status while the workers still start."""

import asyncio
import importlib
import logging
from contextlib import AsyncExitStack, suppress
from functools import partial
from http import HTTPStatus

from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from ray_epd.actors import directory
from ray_epd.app.dispatch import Dispatcher
from ray_epd.app.guard import Guard, error_response
from ray_epd.app.membership import Membership
from ray_epd.app.pipeline import Pipeline
from ray_epd.app.status import status
from ray_epd.app.trace import Trace, Traces, current_trace
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import Config
from ray_epd.connectors import messages as m
from ray_epd.connectors.wire import CallError

logger = logging.getLogger(__name__)


class Proxy:
    async def __init__(self, config: Config, _fleet: object) -> None:  # type: ignore[misc]
        """The fleet's handle only makes it part of the application."""
        self._config = config
        self._membership = Membership()
        self._traces = Traces(self._membership)
        self._lifetime = AsyncExitStack()
        self._vllm: ASGIApp | None = None
        find_fleet = partial(directory.find, serve.get_replica_context().app_name, config)
        self._following = asyncio.create_task(self._membership.follow(find_fleet))
        self._starting = asyncio.create_task(self._start())

    def __serve_build_asgi_app__(self) -> ASGIApp:
        routes = [
            Route("/health", self._health),
            Route("/epd/status", self._status),
            Route("/epd/requests/{id:path}", self._trace),
        ]
        return Router(routes, default=self._forward)

    async def check_health(self) -> None:
        for task in (self._following, self._starting):
            if task.done() and (error := task.exception()):
                raise error

    async def _start(self) -> None:
        membership, failure = self._membership, None
        try:
            front_end = await asyncio.to_thread(importlib.import_module, "ray_epd.app.front_end")
            pipeline = Pipeline(Dispatcher(membership), self._config.routing.split)
            self._vllm = Guard(await front_end.start(membership, pipeline, self._traces, self._lifetime))
        except Exception as error:
            logger.exception("vLLM's API layer did not start")
            failure = str(error) if isinstance(error, DeploymentError) else repr(error)
        while not membership.members.started:  # the fleet waits for this, and shows a failure in `serve status`
            with suppress(CallError):
                await membership.tell_fleet(m.ProxyStarted(failure))
            await asyncio.sleep(0.25)
        if failure:
            raise DeploymentError(failure)

    async def _health(self, _: Request) -> Response:
        membership = self._membership
        serving = (
            self._vllm and membership.members.started and (membership.ready("decode") or membership.ready("prefill"))
        )
        return Response(status_code=HTTPStatus.OK if serving else HTTPStatus.SERVICE_UNAVAILABLE)

    async def _status(self, _: Request) -> Response:
        return JSONResponse(await status(self._membership))

    async def _trace(self, request: Request) -> Response:
        if trace := await self._traces.find(request.path_params["id"]):
            return JSONResponse(trace)
        return error_response(HTTPStatus.NOT_FOUND, "No recent request has this id.")

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._vllm is None or not self._membership.members.started:
            starting = error_response(HTTPStatus.SERVICE_UNAVAILABLE, "The workers are starting; see /epd/status.")
            return await starting(scope, receive, send)
        current_trace.set(Trace())
        del scope["router"]  # vLLM's own router names its routes
        return await self._vllm(scope, receive, send)
