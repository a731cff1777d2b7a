"""Runs, on a CPU, code that a deployment only reaches on an accelerator, and prints what it gave."""

import json
import sys
from unittest.mock import patch

import torch
from vllm import SamplingParams
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext

from ray_epd.actors.engine import config as engine_config
from ray_epd.actors.engine.handoff import OwnHandoff
from ray_epd.configs.schema import parse
from ray_epd.connectors.messages import Address
from ray_epd.connectors.messages.plugin_params import REPLAY, Settings
from ray_epd.connectors.plugins.replay_plugin import Replay

config = parse({"model": sys.argv[1], "encoder": {"device_fraction": 0.25}})
settings = Settings(Address("127.0.0.1", 1, ""), "p2p", "tcp", "get", 1 << 30)
with patch.object(type(current_platform), "get_device_total_memory", return_value=80 << 30):
    built = {
        role: engine_config.build(config, role, "cuda", settings, OwnHandoff(settings), 0)
        for role in ("encoder", "decode")
    }

replay = Replay(None, None)
replay.add_request(5, SamplingParams(extra_args={REPLAY: [10, [7, 8, 9]]}))
replay.add_request(2, SamplingParams())
slots = torch.tensor([5, 2, 5, 5])
context = LogitsContext(slots, slots, slots.numpy(), None, None, torch.tensor([10, 10, 11, 12]), None)
replayed = replay.apply(torch.zeros(4, 16), context).argmax(1).tolist()

memory = {role: engine.vllm.cache_config.gpu_memory_utilization for role, engine in built.items()}
plugins = {role: engine.vllm.ec_transfer_config.ec_connector_extra_config for role, engine in built.items()}
limits = {role: Settings.load(given).memory_share for role, given in plugins.items()}
print(json.dumps({"memory": memory, "limits": limits, "replayed": replayed}))
