"""vLLM's real API layer on a relay that needs no workers, for the `api` fixture."""

import asyncio
import pickle
import time
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import httpx
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason

from ray_epd.app.proxy.admission.guard import Guard
from ray_epd.app.proxy.vllm_api import build
from ray_epd.app.proxy.vllm_api.engine_client import Relay
from ray_epd.app.proxy.vllm_api.patches import validation
from ray_epd.app.proxy.vllm_api.request import Model
from ray_epd.configs.schema import LimitsConfig


class OneTokenRelay(Relay):
    """Answers each request at once with one token, or ends it with `error`."""

    error = None

    async def add_request_async(self, request):
        if self.error:
            return self.end(request.request_id, self.error)
        output = EngineCoreOutput(request.request_id, [7], finish_reason=FinishReason.LENGTH)
        return self._emit(EngineCoreOutputs(outputs=[output], timestamp=time.monotonic()), None)


def relayed_llm(args, config, add_lora=None, loggers=()):
    config.kv_transfer_config = config.ec_transfer_config = None
    relay = OneTokenRelay(Model(config, False), None, None, add_lora)
    relay.tasks = ("generate",)
    llm = build._async_llm(args, config, relay, list(loggers))
    # Waits for vLLM's warm-up. If the collector freed the LLM on that thread, its `__del__` would wait for itself.
    llm.renderer._join_mm_warmup()
    return llm


@contextmanager
def api_layer(built):
    """Its `guard` gives each request an exchange, as in a proxy, and has the `limits`."""
    args, config = pickle.loads(built.pickled())
    llm, adapters = relayed_llm(args, config), MagicMock(wraps=validation._invocation_adapter)
    with asyncio.Runner() as runner:
        with patch.object(validation, "_invocation_adapter", adapters):
            app = runner.run(build._application(args, llm, ("generate",)))
        guard = Guard(app, LimitsConfig())
        transport = httpx.ASGITransport(guard, raise_app_exceptions=False)
        client = httpx.AsyncClient(transport=transport, base_url="http://test")

        def post(path, **body):
            return runner.run(client.post(path, json=body))

        parts = {"llm": llm, "renderer": llm.renderer, "app": app, "state": app.state, "guard": guard}
        yield SimpleNamespace(post=post, adapters=adapters, **parts)
