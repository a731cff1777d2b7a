"""Stands for a ray-epd application behind a gateway: a few of its routes, with no vLLM. `build` puts it on Serve."""

import asyncio
import hashlib
import json
import time
from contextlib import aclosing, suppress

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from ray_epd.app.proxy.admission.guard import route_path
from ray_epd.app.proxy.http.latin_headers import Restored


class StubModel:
    """A body's `tokens` and `gap_s` ask for a stream, which breaks off at its end with `breaks`."""

    def __init__(self, name, models, key=None, origins=()):
        self.name, self.models, self.key = name, list(models), key
        self.health, self.refuses_with, self.open_requests = 200, None, 0
        self._app = Restored(CORSMiddleware(self._serve, origins, allow_methods=["*"], allow_headers=["*"]))

    async def __call__(self, scope, receive, send):
        if scope["type"] == "http":
            await self._app(scope, receive, send)

    def listing(self):
        return {"object": "list", "data": [{"id": model, "root": self.name} for model in self.models]}

    async def _serve(self, scope, receive, send):
        request, path = Request(scope, receive), route_path(scope)
        if path == "/health":
            return await Response(status_code=self.health)(scope, receive, send)
        if path == "/open_requests":
            return await JSONResponse(self.open_requests)(scope, receive, send)
        if self.key and request.headers.get("authorization") != f"Bearer {self.key}":
            return await JSONResponse({"error": "Unauthorized"}, 401)(scope, receive, send)
        if path == "/v1/models":
            return await JSONResponse(self.listing())(scope, receive, send)
        self.open_requests += 1
        try:
            return await (await self._answer(request, path))(scope, receive, send)
        finally:
            self.open_requests -= 1

    async def _answer(self, request, path):
        body, asked = await request.body(), {}
        with suppress(ValueError, RecursionError):
            asked = json.loads(body) if body[:1] == b"{" and len(body) < 1 << 20 else {}
        if self.refuses_with:
            return JSONResponse({"error": self.name}, self.refuses_with, {"retry-after": "7"})
        if asked.get("model") and asked["model"] not in self.models:
            return JSONResponse({"error": f"{self.name} has no such model"}, 404)
        if asked.get("hangs"):
            await request.receive()  # until the client leaves
        if "tokens" in asked:
            return StreamingResponse(_tokens(asked), media_type="text/event-stream")
        headers = {name.decode(): value.decode("latin-1") for name, value in request.scope["headers"]}
        seen = {"path": path, "query": request.url.query, "headers": headers, "body": hashlib.sha256(body).hexdigest()}
        return JSONResponse({"by": self.name, **seen})


async def _tokens(asked):
    """Each has about the size of vLLM's chunks, and the time at which it was sent."""
    for _ in range(asked["tokens"]):
        await asyncio.sleep(asked.get("gap_s", 0))
        yield f"data: {time.monotonic():<200}\n\n"
    if asked.get("breaks"):
        raise ConnectionError("as asked")
    yield "data: [DONE]\n\n"


def build(args):
    from ray import serve

    from ray_epd.app.proxy.vllm_api import inner_call
    from ray_epd.configs.file import PROXY

    class StubProxy:
        def __init__(self):
            self._model = StubModel(**args)

        def __serve_build_asgi_app__(self):
            return self._model

        async def exchange(self, method, path, body):
            async with aclosing(inner_call.call(self._model, method, path, body, self._model.key)) as parts:
                async for part in parts:
                    yield part

    on_serves_thread = {"env_vars": {"RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0"}}  # as the real proxy
    options = {"max_ongoing_requests": 100_000, "ray_actor_options": {"num_cpus": 0, "runtime_env": on_serves_thread}}
    return serve.deployment(serve.ingress()(StubProxy), name=PROXY, **options).bind()
