"""Our real proxy and vLLM's API layer, over HTTP on loopback, with no Ray and no engine.

A stand-in for the pipeline encodes each request for every stage as the real one would, and answers with a few tokens.
"""

import asyncio
import importlib
import json
import pkgutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from unittest.mock import MagicMock, patch

import psutil
import uvicorn
from msgspec.structs import replace

from ray_epd.actors.fleet.quotas import FleetQuotas
from ray_epd.actors.weights import model_files
from ray_epd.app.client.local_cluster import HOST, kill_descendants, private_environment
from ray_epd.app.proxy.http import proxy
from ray_epd.app.proxy.routing import adapters
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.configs import digests
from ray_epd.configs.schema import parse
from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.engine_limits import EngineLimits
from ray_epd.connectors.messages.plugin_params import Settings
from ray_epd.connectors.rpc.wire import dial, listen
from tests.support.servers import CPU_FLAGS, ROOT, Split, eventually

TOKENS = 4  # in an answer, unless the request says `ignore_eos`
TOKEN_S = 0.02  # between the tokens of such a request, which makes it a bystander's stream
DECODE = m.Member(id="decode-0", role="decode", state="ready", takes_media=True)


@contextmanager
def lone_proxy(model, engine=None, environment=None, pipeline=f"{__name__}:StandIn", **args):
    """Yields a server with `process`, `log` and `tokenized` added. `args` are the other sections of a config."""
    args = {"model": str(model), "engine": CPU_FLAGS | (engine or {})} | args
    with tempfile.TemporaryDirectory() as folder, socket.create_server((HOST, 0), backlog=4096) as listener:
        home, url = Path(folder), f"http://{HOST}:{listener.getsockname()[1]}"
        command = [sys.executable, "-m", __name__, str(listener.fileno()), json.dumps(args), pipeline]
        environment = (
            private_environment(home) | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"} | (environment or {})
        )
        with (home / "log").open("w") as log:
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.PIPE, stdout=log, stderr=log, pass_fds=[listener.fileno()]
            )
        listener.close()
        server = Split(url, str(model), parse(args).api_key)
        server.process, server.log = psutil.Process(process.pid), home / "log"
        server.tokenized = home / "tokenized"
        try:
            eventually(lambda: process.poll() is not None or server.healthy(), timeout=600)
            assert process.poll() is None, server.log.read_text()[-8000:]
            yield server
        finally:
            kill_descendants(home)
            process.communicate()


class StandIn:
    """Takes the place of the pipeline."""

    def __init__(self, *_):
        pass

    async def run(self, request, trace, *_):
        from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, EngineCoreRequest, FinishReason
        from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

        for key in request.media:
            request.for_encoder(key, key)
        if not request.demand.unsplittable:
            request.for_prefill(())
        taken = MsgpackDecoder(EngineCoreRequest).decode(request.for_decode(request.media))
        trace.attempts, trace.route.decode = 1, DECODE.id
        params = taken.sampling_params
        count = params.max_tokens if params.ignore_eos else min(params.max_tokens, TOKENS)
        for index in range(count):
            await asyncio.sleep(TOKEN_S if params.ignore_eos else 0)
            output = EngineCoreOutput(taken.request_id, [1000 + index % 1000])
            output.finish_reason = FinishReason.LENGTH if index == count - 1 else None
            part = EngineCoreOutputs(outputs=[output], timestamp=time.monotonic(), weight_version="default")
            _add_logprobs(part, params, 0 if index else request.demand.tokens)
            step = m.Output(list(MsgpackEncoder().encode(part)), part.timestamp, output.finished, "default")
            request.deliver(step, None, DECODE)


def _add_logprobs(part, params, prompt_tokens):
    import torch
    from vllm.v1.outputs import LogprobsTensors

    from ray_epd.actors.engine.step_outputs import set_logprobs

    (output,) = part.outputs

    def made_up(rows, top):
        (token,) = output.new_token_ids
        ids = torch.tensor([token, *(params.logprob_token_ids or range(token + 1, token + 1 + top))]).repeat(rows, 1)
        return LogprobsTensors(ids, -1.0 - torch.arange(ids.shape[1]).repeat(rows, 1), torch.ones(rows).int())

    if params.num_logprobs is not None:
        set_logprobs(part, made_up(1, params.num_logprobs).tolists())
    if params.prompt_logprobs is not None and prompt_tokens > 1:
        output.new_prompt_logprobs_tensors = made_up(prompt_tokens - 1, params.prompt_logprobs)


def _note_tokenized_texts():
    """Has the length of each text that is tokenized appended to the file `tokenized`, once a test has made that."""
    from transformers import PreTrainedTokenizerBase

    tokenize, record = PreTrainedTokenizerBase.__call__, Path.home() / "tokenized"

    @wraps(tokenize)
    def noting(tokenizer, text=None, *args, **options):
        if record.exists():
            with record.open("a") as file:
                print(len(text if isinstance(text, str) else "".join(text or ())), file=file)
        return tokenize(tokenizer, text, *args, **options)

    PreTrainedTokenizerBase.__call__ = noting


async def _serve(listener, config, pipeline):
    from ray_epd.actors.engine import config as engine_config
    from ray_epd.actors.engine.handoff import OwnHandoff

    settings = Settings(m.Address(HOST, 1, ""), "p2p", "tcp", "get", 1 << 20)
    built = engine_config.build(config, "decode", "cpu", settings, OwnHandoff(settings), 0)
    limits = EngineLimits(sequence=built.vllm.model_config.max_model_len, embeddings=0)
    worker = replace(DECODE, model=digests.model(config), limits=limits, tasks=("generate",))
    worker = replace(worker, files=model_files.read(config).for_proxies)

    async def front_end(*_):
        return built.pickled()

    async def loaded(*_):
        return [worker]

    async def load_on_workers(_, adapter, api):
        return replace(adapter, id=1)

    async def follow(membership, *_):
        await asyncio.sleep(0)
        membership.fleet = await dial(await listen(HOST, admit))
        membership.update(m.Members(workers=(worker,), started=True, state="ready"))
        await asyncio.Future()

    quotas = FleetQuotas()

    async def admit(message, _):
        if isinstance(message, m.TokensSpent):
            return m.TokensLeft(quotas.add(message, time.monotonic()), 1)
        return m.Admitted() if isinstance(message, m.ProxyReport) and message.phase == "built" else None

    async def export(*_):
        pass

    _note_tokenized_texts()
    context = MagicMock(app_name="epd", **{"replica_id.unique_id": "lone"})
    with (
        patch.multiple(
            importlib.import_module("ray_epd.app.proxy.vllm_api.build"), _front_end=front_end, _loaded=loaded
        ),
        patch.object(adapters, "load_on_workers", load_on_workers),
        patch.object(Membership, "follow", follow),
        patch.object(proxy.serve, "get_replica_context", lambda: context),
        patch.multiple(proxy, Pipeline=pkgutil.resolve_name(pipeline), _http_host=lambda: HOST, export_to_ray=export),
    ):
        replica = object.__new__(proxy.Proxy)
        await replica.__init__(config, {}, "", None)
        options = uvicorn.Config(replica.__serve_build_asgi_app__(), lifespan="off", access_log=False, backlog=4096)
        server = uvicorn.Server(options)
        # Its input ends when the test does, however that dies.
        asyncio.get_running_loop().add_reader(sys.stdin, setattr, server, "should_exit", True)
        await server.serve([listener])


if __name__ == "__main__":
    asyncio.run(_serve(socket.socket(fileno=int(sys.argv[1])), parse(json.loads(sys.argv[2])), sys.argv[3]))
