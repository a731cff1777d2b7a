"""Starts a proxy's API layer on the config of an Ascend worker, sends it an image, and prints what would be routed."""

import asyncio
import importlib
import json
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock, patch

from ray_epd.app.proxy.http import proxy
from ray_epd.app.proxy.media.cache import MediaCache
from ray_epd.app.proxy.observe.proxy_load import ProxyLoad
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.app.proxy.vllm_api import inner_call
from ray_epd.configs.schema import parse
from ray_epd.connectors.messages.fleet import ProxyFiles
from tests.support.media import ask, image
from tests.vendors import hardware


async def read_config(*_):
    return Path(sys.argv[1]).read_bytes()


async def loaded(*_):
    return [SimpleNamespace(tasks=("generate",), limits=SimpleNamespace(sequence=256), cache=None, files=ProxyFiles())]


def import_front_end(name):
    front_end = importlib.import_module(name)
    front_end._front_end, front_end._loaded = read_config, loaded
    return front_end


async def main():
    routed = asyncio.get_running_loop().create_future()

    async def route(request, *_):
        routed.set_result(request)
        await asyncio.Future()

    replica = MagicMock(
        _config=parse({"model": "any"}), _lifetime=AsyncExitStack(), _media_cache=MediaCache(None, "127.0.0.1")
    )
    replica._membership, replica._observer.load = Membership(replica._config), ProxyLoad()
    replica._observer.verdicts, replica._tenants = AsyncMock(), None
    outside_serve = {"importlib": SimpleNamespace(import_module=import_front_end)}
    with patch.multiple(proxy, Pipeline=lambda *_: SimpleNamespace(run=route), **outside_serve):
        app = await proxy.Proxy._build(replica)
    body = json.dumps({"messages": ask(image(1), "What is it?"), "max_tokens": 1}).encode()
    answer = asyncio.ensure_future(anext(inner_call.call(app, "POST", "/v1/chat/completions", body)))
    await asyncio.wait([routed, answer], return_when=asyncio.FIRST_COMPLETED)
    assert routed.done(), answer.result()

    from vllm.tool_parsers import ToolParserManager

    ((key, nbytes),) = routed.result().demand.media.items()
    found = {
        "token_bytes": nbytes // routed.result().media[key].embeddings,
        "knows_other_plugins": "from_plugin" in ToolParserManager.list_registered(),
        "knows_ascends_plugins": "vllm_ascend.models" in sys.modules,
    }
    print(json.dumps(found), flush=True)
    await replica._lifetime.aclose()


if "with-driver" in sys.argv:
    hardware.pretend("npu")
asyncio.run(main())
