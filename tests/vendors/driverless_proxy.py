"""Starts a proxy's API layer up to where it needs a tokenizer, with the config that a worker has pickled."""

import asyncio
import json
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import AsyncMock, MagicMock, patch

from ray_epd.app import proxy
from ray_epd.configs.schema import parse


class FarEnoughError(Exception):
    pass


def report(args, config, relay, loggers):
    from vllm.tool_parsers import ToolParserManager

    from ray_epd.app.vllm_request import Model

    knows_plugin = "from_plugin" in ToolParserManager.list_registered()
    print(json.dumps({"embedding_bytes": Model(config, False).embedding_bytes, "knows_plugin": knows_plugin}))
    raise FarEnoughError


def import_front_end(name, real=proxy.importlib.import_module):
    front_end = real(name)
    front_end._ask, front_end._async_llm = AsyncMock(return_value=[Path(sys.argv[1]).read_bytes()]), report
    return front_end


replica = MagicMock(_config=parse({"model": "any"}))
outside_serve = patch.multiple(
    proxy, _http_host=lambda: "127.0.0.1", importlib=MagicMock(import_module=import_front_end)
)
with outside_serve, suppress(FarEnoughError):
    asyncio.run(proxy.Proxy._start(replica))
