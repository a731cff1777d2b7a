"""When vLLM's scheduler, inside our plugin, pads a request's first step with drafts of -1."""

from concurrent.futures import Future
from copy import deepcopy
from unittest.mock import MagicMock, patch

import pytest
from vllm import SamplingParams
from vllm.config import SpeculativeConfig
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request

from ray_epd.connectors.messages import Address
from ray_epd.connectors.messages.plugin_params import Timing
from ray_epd.connectors.plugins import scheduler_plugin
from ray_epd.connectors.upstream import vllm_version
from tests.contracts.of_vllm_engine import BLOCK, BLOCKS, cache_group


def start(built, **drafts):
    config = deepcopy(built.vllm)
    config.cache_config.num_gpu_blocks, config.kv_transfer_config, config.ec_transfer_config = BLOCKS, None, None
    config.cache_config.enable_prefix_caching = False
    config.speculative_config = SpeculativeConfig(
        method="ngram",
        num_speculative_tokens=3,
        prompt_lookup_max=3,
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
        **drafts,
    )
    scheduler_plugin.install(config, Timing(Address("", 0, "")))
    cache, link = KVCacheConfig(BLOCKS, [], [cache_group(config)]), MagicMock(start=lambda w: w.close() or Future())
    with patch.object(scheduler_plugin, "RankLink", return_value=link):
        return config.scheduler_config.get_scheduler_cls()(config, cache, MagicMock(), BLOCK)


def first_step(scheduler, **sampling):
    """Of a request that has all but its last token computed, as after a hand-off."""
    scheduler.add_request(request := Request("job", [5] * 10, SamplingParams(**sampling), None))
    scheduler.kv_cache_manager.allocate_slots(request, 9)
    request.num_computed_tokens = 9
    step = scheduler.schedule()
    scheduler.finish_requests("job", request.status.FINISHED_ABORTED)
    return step


def test_only_the_v2_runner_gets_padding_and_never_for_a_seed(built):
    scheduler = start(built)
    padding = {"job": [-1] * 3} if vllm_version.uses_v2_runner(scheduler.vllm_config) else {}
    assert bool(padding) != vllm_version.HAS_V1_RUNNER
    for sampling, drafts in [({}, padding), ({"seed": 1}, {}), ({"seed": 1, "temperature": 0}, padding)]:
        step = first_step(scheduler, **sampling)
        assert step.scheduled_spec_decode_tokens == drafts
        assert (step.num_scheduled_tokens, step.num_spec_tokens_to_schedule) == ({"job": 4 if drafts else 1}, 3)


@pytest.mark.parametrize("sampling", [{}, {"seed": 1}])
def test_the_users_own_dynamic_sd_lookup_stays(built, sampling):
    step = first_step(start(built, num_speculative_tokens_per_batch_size=[(1, 1024, 2)]), **sampling)
    assert (step.scheduled_spec_decode_tokens, step.num_spec_tokens_to_schedule) == ({}, 2)
