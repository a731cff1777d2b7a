"""vLLM's real API layer on a relay that needs no workers, for the `api` fixture."""

import asyncio
import pickle
import time
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import httpx
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason

from ray_epd.app.proxy.vllm_api import build
from ray_epd.app.proxy.vllm_api.engine_client import Relay
from ray_epd.app.proxy.vllm_api.patches import validation
from ray_epd.app.proxy.vllm_api.request import Model


class OneTokenRelay(Relay):
    """Answers each request at once with one token, or ends it with `error`."""

    error = None

    async def add_request_async(self, request):
        if self.error:
            return self.end(request.request_id, self.error)
        output = EngineCoreOutput(request.request_id, [7], finish_reason=FinishReason.LENGTH)
        return self._emit(EngineCoreOutputs(outputs=[output], timestamp=time.monotonic()), None)


@contextmanager
def api_layer(built):
    args, config = pickle.loads(built.pickled())
    config.kv_transfer_config = config.ec_transfer_config = None
    relay = OneTokenRelay(Model(config, False), None, None, None)
    relay.tasks = ("generate",)
    llm = build._async_llm(args, config, relay, [])
    adapters = MagicMock(wraps=validation._invocation_adapter)
    with patch.object(validation, "_invocation_adapter", adapters), validation.bounded():
        app = build_app(args, relay.tasks, config.model_config)
    app.state.server = SimpleNamespace()
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app, raise_app_exceptions=False), base_url="http://test")
    with asyncio.Runner() as runner:
        runner.run(init_app_state(llm, app.state, args, relay.tasks))

        def post(path, **body):
            return runner.run(client.post(path, json=body))

        yield SimpleNamespace(post=post, llm=llm, renderer=llm.renderer, state=app.state, adapters=adapters)
