"""What a worker and its scheduler plugin use of vLLM's engine, and the answers of `vllm_version.py` about it."""

import importlib.util
import inspect
import os
import pickle
import time
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import fields
from unittest.mock import MagicMock, patch

import pytest
import torch
import vllm
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.multimodal.cache import factories
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm.platforms import current_platform
from vllm.platforms.cpu import CpuPlatform
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.interface import SchedulerInterface
from vllm.v1.core.sched.output import CachedRequestData, SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, EngineCoreRequest
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.executor.multiproc_executor import MultiprocExecutor
from vllm.v1.metrics.stats import PrefixCacheStats, SchedulerStats
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.serial_utils import MsgpackDecoder

from ray_epd.actors.engine import client, scheduler_limits
from ray_epd.actors.engine import config as engine_config
from ray_epd.actors.engine.handoff import OwnHandoff
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import parse
from ray_epd.connectors import messages as m
from ray_epd.connectors.device.neighbours import Neighbours
from ray_epd.connectors.messages.plugin_params import GANG_GAP, ECParams, Settings, Timing
from ray_epd.connectors.plugins import scheduler_plugin
from ray_epd.connectors.plugins.scheduler.cpu_threads import CpuThreads
from ray_epd.connectors.plugins.scheduler.empty_steps import EmptySteps
from ray_epd.connectors.upstream import vllm_version
from tests.contracts.releases import FROM_0_35, FROM_0_36
from tests.support.servers import CPU_FLAGS

BLOCK, BLOCKS = 32, 40
WITH_STATS = {"collect_stats" if FROM_0_35 else "log_stats": True}
from_0_36 = pytest.mark.skipif(not FROM_0_36, reason="new in 0.36")


def field_names(dataclass):
    return {field.name for field in fields(dataclass)}


def cache_group(config):
    shape = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 32, "dtype": torch.float32}
    if FROM_0_35:
        return kv.KVCacheGroup({"layer": kv.AttentionSpec(**shape)}, managers.FullAttentionManager.config(), BLOCK)
    managers.register_all_kvcache_specs(config)
    return kv.KVCacheGroupSpec(["layer"], kv.FullAttentionSpec(**shape))


def test_this_is_the_version_that_was_asked_for():
    assert vllm.__version__.startswith(os.environ["EXPECTED_VLLM"])


def test_api_process_count_keeps_vllm_from_leaving_out_media_that_it_has_sent(built):
    config = deepcopy(built.vllm)
    assert factories._get_cache_type(config) == "processor_only"
    config.parallel_config._api_process_count = 1
    assert factories._get_cache_type(config) != "processor_only"


@from_0_36
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention_config", {"hisparse_config": {"auto_total_host_mem_gib": 1}}),
        ("aux_output_config", {"object_key_prefix": "run"}),
    ],
)
def test_what_a_fleet_cannot_honour_within_an_argument_is_refused(key, value):
    config = parse({"model": os.environ["TINY_QWEN_VL"], "engine": CPU_FLAGS | {key: value}})
    settings = Settings(m.Address("127.0.0.1", 1, ""), "p2p", "tcp", "get", 1 << 20)  # nothing dials this address
    with pytest.raises(DeploymentError, match=rf"engine\.{key}: `\w+` is not supported"):
        engine_config.build(config, "decode", "cpu", settings, OwnHandoff(settings), 0)


def test_a_worker_reports_no_more_streams_than_its_scheduler_admits(built):
    config = deepcopy(built.vllm)
    config.scheduler_config.max_num_active_seqs = 2
    assert scheduler_limits.read(config).streams == 2 < config.scheduler_config.max_num_seqs


def test_the_log_shows_how_an_engine_died():
    """These lines exist only beside a running engine, so this reads vLLM's source."""
    assert "EngineCore encountered a fatal error" in inspect.getsource(EngineCoreProc)
    assert "died unexpectedly (exit code: %s)" in inspect.getsource(MultiprocExecutor)


def test_our_config_check_finds_the_version_in_the_source():
    from ray_epd.configs import vllm_args

    assert vllm_args.installed_vllm().version == vllm._version.version
    assert vllm_args.spellings()["enforce_eager"].switch and not vllm_args.spellings()["max_model_len"].switch


# vllm_version.py. Its three rules of scheduling are checked by tests/support/bare_scheduler.py.


def test_the_parser_is_where_we_import_it_from():
    package = "common" if vllm_version.CLI_ARGS_IN_COMMON else "launchers"
    assert importlib.import_module(f"vllm.entrypoints.{package}.cli_args").make_arg_parser


def test_an_engine_can_decode_the_prompt_that_we_encode():
    frames = client.encode_request(client.text_request([5, 6], SamplingParams()))
    prompt = MsgpackDecoder(EngineCoreRequest).decode(frames).prompt_token_ids
    assert list(prompt) == [5, 6] and isinstance(prompt, list) != vllm_version.PACKS_PROMPTS


def test_a_step_has_the_fields_that_we_expect_of_this_version():
    assert ("encoder_input_updates" in field_names(SchedulerOutput)) == vllm_version.RESENDS_PIXELS
    assert ("resumed_req_ids" in field_names(CachedRequestData)) == vllm_version.LISTS_RESUMED_REQUESTS


def test_a_default_stands_in_only_for_what_this_version_lacks(built):
    assert hasattr(VllmConfig, "use_v2_model_runner") == vllm_version.HAS_V1_RUNNER != FROM_0_35
    assert hasattr(CpuPlatform, "uses_standalone_cpu_model_runner") == FROM_0_35
    assert hasattr(built.vllm, "num_hash_lookahead_tokens") == FROM_0_35
    assert ("error" in EngineCoreOutput.__struct_fields__) == FROM_0_35
    assert not vllm_version.blames_request(EngineCoreOutput("job", []))
    assert not vllm_version.uses_standalone_cpu_runner(current_platform)
    assert vllm_version.hash_lookahead_tokens(built.vllm) == 0


def test_every_scheduler_that_extends_vllms_gets_our_hooks(built):
    def is_hooked(scheduler_cls):
        config = deepcopy(built.vllm)
        config.scheduler_config.scheduler_cls = scheduler_cls
        scheduler_plugin.install(config, Timing(m.Address("", 0, "")))
        return issubclass(config.scheduler_config.get_scheduler_cls(), scheduler_plugin._SchedulerHooks)

    assert is_hooked(None) and is_hooked(type("Vendors", (Scheduler,), {}))
    assert not is_hooked(type("Users", (SchedulerInterface,), dict.fromkeys(SchedulerInterface.__abstractmethods__)))


def is_dropped_when_repeated(stats=None, **step):
    empty_steps = EmptySteps()
    steps = [{0: EngineCoreOutputs(scheduler_stats=SchedulerStats(**stats or {}), **step)} for _ in range(2)]
    assert not empty_steps.repeats_the_last(steps[0])
    return empty_steps.repeats_the_last(steps[1])


def test_an_empty_step_is_sent_if_it_has_anything_but_the_same_gauges():
    assert is_dropped_when_repeated({"num_waiting_reqs": 1, "connector_prefix_cache_stats": PrefixCacheStats()})
    assert not is_dropped_when_repeated({"prefix_cache_stats": PrefixCacheStats(preempted_requests=1)})
    assert not (FROM_0_35 and is_dropped_when_repeated({"num_preempted_reqs": 1}))
    for field in set(EngineCoreOutputs.__struct_fields__) - {"scheduler_stats", "timestamp"}:
        assert not is_dropped_when_repeated(**{field: object()}), field


@pytest.fixture
def timed(built, tmp_path):
    """vLLM's scheduler inside our plugin, with one stream. A step may take 0.8 s, of which a prompt's token is 0.01."""
    config = deepcopy(built.vllm)
    config.cache_config.num_gpu_blocks, config.kv_transfer_config, config.ec_transfer_config = BLOCKS, None, None
    scheduler_plugin.install(config, Timing(m.Address("", 0, ""), str(tmp_path / "device"), may_pace=True))
    config = pickle.loads(pickle.dumps(config))  # as on its way to a spawned engine
    cache, grammars = kv.KVCacheConfig(BLOCKS, [], [cache_group(config)]), MagicMock()
    grammars.should_advance.return_value = False
    link = MagicMock(start=lambda work: work.close() or Future())
    with patch.object(scheduler_plugin, "RankLink", return_value=link):
        scheduler = config.scheduler_config.get_scheduler_cls()(config, cache, grammars, BLOCK, **WITH_STATS)
    scheduler._step_timer.pace = m.Pace(m.Speeds(step=0.195, stream=0, token=0.01), gap=1.0)
    add(scheduler, "stream", 10)
    assert step(scheduler) == {"stream": 10}
    return scheduler


def add(scheduler, name, tokens, images=None, rank=0, **extra_args):
    init_none_hash(sha256)
    hasher, sampling = get_request_block_hasher(BLOCK, sha256), SamplingParams(max_tokens=99, extra_args=extra_args)
    scheduler.add_request(
        Request(name, [len(name)] * tokens, sampling, None, mm_features=images, block_hasher=hasher, priority=rank)
    )


def step(scheduler):
    return step_and_news(scheduler)[0]


def step_and_news(scheduler):
    """The tokens that were scheduled for each request, and what the engine would send to its worker."""
    scheduled = scheduler.schedule()
    return finish(scheduler, scheduled)


def finish(scheduler, scheduled):
    ids = list(scheduled.num_scheduled_tokens)
    output = {"req_ids": ids, "sampled_token_ids": [[5] * (not scheduler.requests[i].is_prefill_chunk) for i in ids]}
    if "req_id_to_index" in field_names(ModelRunnerOutput):
        output["req_id_to_index"] = {name: index for index, name in enumerate(ids)}
    return scheduled.num_scheduled_tokens, scheduler.update_from_output(scheduled, ModelRunnerOutput(**output))


def test_empty_steps_tell_the_worker_only_what_has_changed(timed):
    def running():
        news = step_and_news(timed)[1]
        return news[0].scheduler_stats.num_running_reqs if news else "nothing"

    assert [running(), running()] == [1, 1]
    timed.finish_requests("stream", RequestStatus.FINISHED_ABORTED)
    assert [running(), running(), running()] == [0, "nothing", "nothing"]
    add(timed, "next", 10)
    assert running() == 1
    timed.finish_requests("next", RequestStatus.FINISHED_ABORTED)
    assert [running(), running()] == [0, "nothing"]


def test_a_prompt_beside_streams_is_cut_to_their_gap_and_a_newcomer_does_not_wait_for_it(timed):
    add(timed, "long", 200)
    assert step(timed) == {"stream": 1, "long": 60}
    add(timed, "new", 1)
    assert [step(timed), step(timed)] == [{"stream": 1, "long": 60, "new": 1}] * 2
    assert [tuple(work)[:3] for work, _ in timed._step_timer._unreported] == [
        (0, 0, 10),
        (1, 11, 60),
        (2, 13, 60),
        (2, 15, 60),
    ]


def test_a_rank_of_a_gang_cuts_its_prompt_though_it_has_no_stream_itself(timed):
    timed.finish_requests("stream", RequestStatus.FINISHED_ABORTED)
    add(timed, "in a gang", 200, **{GANG_GAP: 1.0})
    assert step(timed)["in a gang"] in (60, 61)  # it may take the token that is kept for each waiting request
    assert step(timed) == {"in a gang": 60}
    timed.finish_requests("in a gang", RequestStatus.FINISHED_ABORTED)
    add(timed, "alone", 120)
    assert step(timed) == {"alone": 120}


@pytest.mark.parametrize("has_stream", [True, False])
def test_a_short_prompt_passes_a_long_one_that_has_begun(timed, has_stream):
    if not has_stream:
        timed.finish_requests("stream", RequestStatus.FINISHED_ABORTED)
        timed.max_num_scheduled_tokens = 2 * BLOCK
    add(timed, "long", 10 * BLOCK + 100, rank=1)  # the worker gives the time of arrival
    timed._step_timer.pace = m.Pace(m.Speeds(step=0.195, stream=0, token=0.6 / (2 * BLOCK)), gap=1.0)
    step(timed)
    add(timed, "short", 2 * BLOCK + 10, rank=2)
    step(timed), step(timed)
    assert timed.requests["short"].num_output_tokens == 1 and timed.requests["long"].is_prefill_chunk
    for _ in range(8):
        step(timed)
    assert timed.requests["long"].num_output_tokens


def test_a_prompt_s_launch_is_not_charged_to_the_step_before_it(timed):
    """As with async scheduling: the engine launches the next step, and only then fetches this one's output."""
    source = inspect.getsource(EngineCoreProc.step_with_batch_queue)
    assert source.index("execute_model(") < source.index("get_grammar_bitmask(")
    clock, start = MagicMock(), time.monotonic() + 1
    timed._step_timer._unreported.clear()
    with patch.object(scheduler_plugin, "time", clock):
        clock.monotonic.return_value = start
        stream = timed.schedule()  # it takes 0.195 s
        add(timed, "long", 200)
        prompt = timed.schedule()
        clock.monotonic.return_value = start + 0.5
        timed.get_grammar_bitmask(prompt)
        finish(timed, stream)
        clock.monotonic.return_value = start + 0.195 + 0.795
        finish(timed, prompt)
    assert [(work.tokens, seconds) for work, seconds in timed._step_timer._unreported] == [(60, pytest.approx(0.795))]


@from_0_36
def test_a_prompt_whose_chunks_must_be_aligned_advances_beside_streams(timed):
    timed.prefill_chunk_alignment = 64  # more than the 60 tokens that the streams' gap allows
    add(timed, "long", 193)
    assert [step(timed).get("long") for _ in range(3)] == [64, 64, 65]


def test_the_batches_in_a_pipeline_share_the_gap(timed):
    timed._chunk_sizer._stages = 2
    add(timed, "long", 200)
    assert timed.schedule().num_scheduled_tokens == {"stream": 1, "long": 30}


def test_a_chunk_leaves_room_for_an_image_until_it_has_been_encoded(timed):
    timed._step_timer.pace = m.Pace(m.Speeds(step=0.195, stream=0, token=0.01, embedding=0.01), gap=1.0)
    pixels = MultiModalKwargsItem({"pixel_values": MultiModalKwargsItem.dummy()["dummy"]})
    image = MultiModalFeatureSpec(pixels, "image", "new", PlaceholderRange(5, 20))
    add(timed, "long", 200, [image], ec_transfer_params=ECParams(exports=("new",)).dump())
    assert [step(timed)["long"], step(timed)["long"]] == [40, 60]


def test_a_prompt_is_not_cut_once_the_streams_have_ended(timed):
    add(timed, "long", 200)
    step(timed)
    timed.finish_requests("stream", RequestStatus.FINISHED_ABORTED)
    assert step(timed) == {"long": 140}


def test_streams_wait_only_while_a_neighbour_computes_and_their_gap_allows(timed, tmp_path):
    timed._step_timer.pace, neighbour = (
        m.Pace(timed._step_timer.pace.speeds, gap=1000.0),
        Neighbours(str(tmp_path / "device")),
    )
    assert [step(timed), step(timed)] == [{"stream": 1}] * 2
    neighbour.tell("prompts", active=True)
    assert step(timed) == {}
    timed._step_timer.stepped_at -= 1000
    assert [step(timed), step(timed)] == [{"stream": 1}, {}]
    add(timed, "long", 200)
    assert [step(timed), step(timed)] == [{"stream": 1, "long": 4}, {"stream": 1, "long": 196}]


def test_waiting_requests_start_by_rank_and_a_preempted_prompt_leaves_only_what_was_computed(timed):
    add(timed, "last in rank", 700, rank=9)
    add(timed, "first", 700, rank=1)
    assert list(step(timed))[:2] == ["stream", "first"]
    for _ in range(40):
        before = {name: request.num_computed_tokens for name, request in timed.requests.items()}
        step(timed)
        for name, request in timed.requests.items():
            if request.status == RequestStatus.PREEMPTED and before[name]:
                assert timed.kv_cache_manager.get_computed_blocks(request)[1] <= before[name]
    assert timed.policy.value == "fcfs"  # whose victim is never one that the step has scheduled


def test_an_engine_has_the_spare_cores_only_while_its_neighbour_has_no_prompt(timed, tmp_path):
    fair, neighbour = torch.get_num_threads(), Neighbours(str(tmp_path / "device"))
    timed._cpu_threads = CpuThreads(timed._neighbours, most_threads=fair + 2)
    timed._cpu_threads._spare_cores = MagicMock(count=lambda: fair + 1)
    timed._decode_pacer, threads = None, []
    for has_prompt in (False, False, True):
        neighbour.tell("prompts", active=has_prompt)
        with patch.object(torch, "set_num_threads"):  # as a rank on a CPU disables it
            step(timed)
        threads.append(torch.get_num_threads())
    assert threads == [fair + 2, fair + 1, fair]  # the first step of each kind gets the most, for oneDNN
