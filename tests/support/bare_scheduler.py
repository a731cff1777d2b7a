"""Gives random requests to vLLM's own scheduler, with no model, and compares what hangs with the limits that we report.

Prints how many requests finished and hung, and those about which the limits were wrong.
"""

import json
import random
import sys
from collections import Counter
from copy import copy
from itertools import product
from unittest.mock import MagicMock, patch

import torch
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from ray_epd.actors.engine import scheduler_limits
from ray_epd.connectors.messages.engine_limits import Item
from ray_epd.connectors.upstream.entries import within

BLOCK, CONTEXT = 32, 1024
BLOCKS = CONTEXT // BLOCK + 1  # the fewest that vLLM starts with
UNCHUNKED_STEP = CONTEXT if within(">=0.36") else 600  # 0.36 refuses a step that cannot hold every unchunked prompt
SETTINGS = [
    {"max_num_batched_tokens": 256},
    {"max_num_batched_tokens": 256, "disable_chunked_mm_input": True},
    {"max_num_batched_tokens": 512, "max_num_scheduled_tokens": 300, "disable_chunked_mm_input": True},
    {"max_num_batched_tokens": CONTEXT, "max_num_scheduled_tokens": UNCHUNKED_STEP, "enable_chunked_prefill": False},
]
if within(">=0.35"):
    SETTINGS += [
        {"max_num_batched_tokens": 256, "encoder_cache_size": 512},
        {"max_num_batched_tokens": CONTEXT, "encoder_cache_size": 300, "enable_chunked_prefill": False},
    ]


def cache_plan(config, blocks, hybrid=False):
    """A KVCacheConfig with one layer of full attention, and for a hybrid model also one with a recurrent state."""
    attention = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 32, "dtype": torch.float32}
    state = {"block_size": BLOCK, "shapes": ((2 * BLOCK, 32),), "dtypes": (torch.float32,)}
    if within(">=0.35"):
        recurrent = managers.MambaManager.config(enable_prefix_caching=True)
        groups = [
            kv.KVCacheGroup({"layer": kv.AttentionSpec(**attention)}, managers.FullAttentionManager.config(), BLOCK),
            kv.KVCacheGroup({"state": kv.MambaSpec(**state)}, recurrent, BLOCK),
        ]
    else:
        managers.register_all_kvcache_specs(config)
        groups = [
            kv.KVCacheGroupSpec(["layer"], kv.FullAttentionSpec(**attention)),
            kv.KVCacheGroupSpec(["state"], kv.MambaSpec(**state, mamba_cache_mode="align")),
        ]
    plan = kv.KVCacheConfig(blocks, [], groups if hybrid else groups[:1])
    plan.prefix_cache_retention_interval = config.cache_config.prefix_cache_retention_interval
    if within(">=0.36"):
        plan.global_kv_cache_groups = tuple(plan.kv_cache_groups)
        plan.pipeline_stages = (kv.KVCacheStage(groups[0].page_size_bytes, frozenset({"layer", "state"})),)
    return plan


def model_output(sampled, **more):
    """A step's ModelRunnerOutput, from the tokens that were sampled for each request."""
    if within("<0.35"):
        more["req_id_to_index"] = {name: index for index, name in enumerate(sampled)}
    return ModelRunnerOutput(req_ids=list(sampled), sampled_token_ids=list(sampled.values()), **more)


def start(model, **settings):
    common = {"max_model_len": CONTEXT, "block_size": BLOCK, "enable_prefix_caching": False, "async_scheduling": False}
    config = EngineArgs(model, dtype="float32", enforce_eager=True, **common, **settings).create_engine_config()
    config.cache_config.num_gpu_blocks, config.cache_config.kv_cache_size_tokens = BLOCKS, BLOCKS * BLOCK
    grammars = MagicMock(**{"should_advance.return_value": False})
    return Scheduler(config, cache_plan(config, BLOCKS), grammars, BLOCK), scheduler_limits.read(config)


def random_prompt(rng):
    """Its length, and each item's name, offset and mask."""
    end, items = rng.choice([3, 40]), []
    sizes = {name: rng.choice([20, 130, 200, 250, 255, 256, 257, 298, 400]) for name in "abc"}
    for name in rng.choices("abc", k=rng.randrange(4)):
        mask = torch.tensor([False] * (text := rng.choice([0, 0, 2])) + [True] * sizes[name] + [False] * text)
        if rng.random() < 0.1:  # a video and its audio
            mask = torch.arange(2 * sizes[name]) % 2 == 0
            items.append((f"audio of {name}", end, ~mask))
        items.append((name, end, mask))
        end += len(mask) + rng.choice([0, 1, 2, 30])
    return end + rng.choice([2, 300]), items


def add(scheduler, tokens, items=()):
    places = [(name, PlaceholderRange(offset, len(mask), mask)) for name, offset, mask in items]
    features = [MultiModalFeatureSpec(MultiModalKwargsItem({}), "image", name, place) for name, place in places]
    request = Request("r", [5] * tokens, SamplingParams(max_tokens=1), None, mm_features=features)
    scheduler.add_request(request)
    return request


def finishes(scheduler, tokens, items):
    request = add(scheduler, tokens, items)
    for _ in range(30):
        step = scheduler.schedule()
        sampled = {name: [5] * (request.num_computed_tokens >= tokens) for name in step.num_scheduled_tokens}
        scheduler.update_from_output(step, model_output(sampled))
    finished = request.status == RequestStatus.FINISHED_LENGTH_CAPPED
    scheduler.finish_requests("r", RequestStatus.FINISHED_ABORTED)
    scheduler.encoder_cache_manager.reset()
    return finished


def starts_loading(scheduler, tokens):
    scheduler.connector = MagicMock(supports_divergent_local_hybrid_hits=False)
    scheduler.connector.get_num_new_matched_tokens.return_value = tokens - 1, True
    scheduler.connector.get_loaded_kv_cache_group_ids.return_value = (0,)
    scheduler.connector.get_loaded_kv_cache_group_ids_for_prefix.return_value = (0,)  # 0.36 asks this instead
    request = add(scheduler, tokens)
    scheduler.schedule()
    return request.status == RequestStatus.WAITING_FOR_REMOTE_KVS


def main(model):
    rng, counts, wrong = random.Random(0), Counter(), []
    for settings, lookahead in product(SETTINGS, (0, 1)):
        with patch.object(VllmConfig, "num_prefill_lookahead_tokens", lookahead):  # as with EAGLE or MTP
            scheduler, limits = start(model, **settings)
        for tokens, items in (prompt for _ in range(300) if (prompt := random_prompt(rng))[0] < CONTEXT):
            ours = [Item(name, offset, offset + len(mask), int(mask.sum())) for name, offset, mask in items]
            obstacle, finished = limits.obstacle(tokens, 0, ours), finishes(scheduler, tokens, items)
            counts["finished" if finished else "hung"] += 1
            # With a large cache, a video and its audio may get in one step apart, but only by luck.
            lucky = finished and "encoder_cache_size" in settings and any("audio" in item.key for item in ours)
            if finished == bool(obstacle) and not lucky:
                wrong.append([settings, lookahead, tokens, ours, obstacle])
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
    _, limits = start(model, speculative_config=copy(drafts))
    loads = [starts_loading(start(model, speculative_config=copy(drafts))[0], limits.load + n) for n in (0, 2)]
    print(json.dumps({**counts, "wrong": wrong, "loads": loads}))


if __name__ == "__main__":
    main(sys.argv[1])
