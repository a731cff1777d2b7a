"""Our KV, prefix and embedding plugins in vLLM's own scheduler, with no model and no copies."""

import asyncio
import inspect
from concurrent.futures import Future
from copy import deepcopy
from unittest.mock import MagicMock, patch

import pytest
from vllm import SamplingParams
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.plugin_params import ECParams, KVParams, KVResult, PrefixParams
from ray_epd.connectors.plugins import ec_plugin, prefix_store
from ray_epd.connectors.plugins.prefix_plugin import EPDPrefixConnector
from tests.contracts.releases import FROM_0_35, FROM_0_36
from tests.support.bare_scheduler import BLOCK, cache_plan, model_output

PROMPT = 2 * BLOCK + 1
WITH_STATS = {"collect_stats" if FROM_0_35 else "log_stats": True}


class Engine:
    """vLLM's scheduler and one rank, with our plugins in both. A copy ends only when a test says so."""

    def __init__(self, built, blocks=40, hybrid=False):
        config = deepcopy(built.vllm)
        config.cache_config.num_gpu_blocks = blocks
        if hybrid and not FROM_0_35:
            config.cache_config.mamba_cache_mode = "align"
        plan, grammars = cache_plan(config, blocks, hybrid), MagicMock(**{"should_advance.return_value": False})
        self._worker, fetched = MagicMock(), Future()
        self._worker.start.return_value = fetched
        fetched.set_result("imported")
        with (
            patch.object(prefix_store, "RankLink", return_value=self._worker),
            patch.object(ec_plugin, "RankLink", return_value=self._worker),
        ):
            self.scheduler = Scheduler(config, plan, grammars, BLOCK, BLOCK, **WITH_STATS)
        self.block_pool = self.scheduler.kv_cache_manager.block_pool
        self.prefixes = self.scheduler.connector._connectors[1]
        self.rank = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, plan)
        self.kv_rank = MagicMock(**{"take_ended.return_value": {}})
        self.prefix_rank = MagicMock(**{"take_loaded.return_value": {}, "take_saved.return_value": []})
        for plugin, rank in zip(self.rank._connectors, (self.kv_rank, self.prefix_rank), strict=True):
            plugin._rank = rank
        self._requests, self.outputs = [], []

    def add(self, job, tokens=PROMPT, max_tokens=1, kv=None, leased=(), images=None, ec=None):
        """`leased` has each page's cache group and block index. The pool has them at offsets 0, 1 and so on."""
        init_none_hash(sha256)
        prompt, hasher = [len(job)] * tokens, get_request_block_hasher(BLOCK, sha256)
        hashes = Request(job, prompt, SamplingParams(), None, block_hasher=hasher).block_hashes
        pages = {f"{group}/{hashes[index].hex()}": offset for offset, (group, index) in enumerate(leased)}
        params = {
            "kv_transfer_params": (kv or KVParams()).dump() | PrefixParams(pool="pool", pages=pages).dump(),
            "ec_transfer_params": (ec or ECParams()).dump(),
        }
        sampling = SamplingParams(max_tokens=max_tokens, extra_args=params)
        request = Request(job, prompt, sampling, None, mm_features=images, block_hasher=hasher)
        self.scheduler.add_request(request)
        self._requests.append(request)
        return request

    def step(self, handed_off=None, loaded=None, saved=()):
        """Runs a step, during which these copies end. The rank's hooks are called in the model runner's order."""
        step, rank = self.scheduler.schedule(), self.rank
        self.kv_rank.take_ended.return_value = handed_off or {}
        self.prefix_rank.take_loaded.return_value, self.prefix_rank.take_saved.return_value = loaded or {}, saved
        rank.handle_preemptions(step.kv_connector_metadata)
        rank.bind_connector_metadata(step.kv_connector_metadata)
        rank.start_load_kv(None)
        rank.wait_for_save()
        rank.clear_connector_metadata()
        ended = rank.get_transfer_results(step.finished_req_ids)  # with no step bound, as when vLLM polls
        report = KVConnectorOutput(
            finished_recving=ended.finished_recving,
            failed_recving=ended.failed_recving,
            kv_connector_stats=rank.get_kv_connector_stats(),
            kv_connector_worker_meta=rank.build_connector_worker_meta(),
        )
        requests = self.scheduler.requests
        sampled = {job: [7] * (not requests[job].is_prefill_chunk) for job in step.num_scheduled_tokens}
        for news in self.scheduler.update_from_output(step, model_output(sampled, kv_connector_output=report)).values():
            self.outputs += news.outputs
        return step

    def finish(self, request):
        """Steps until the request has ended, and the ranks have started its last save."""
        for _ in range(200):
            if not request.is_finished():
                self.step()
        assert request.is_finished()
        self.step()
        self.step()

    def told(self, kind):
        """The messages of this kind that the scheduler's plugins have sent to the worker."""
        return [call.args[0] for call in self._worker.link.call.call_args_list if isinstance(call.args[0], kind)]

    def saved_pages(self):
        """For each save, the cache group of each page and the token at which it ends."""
        hashes = (numbered for request in self._requests for numbered in enumerate(request.block_hashes, 1))
        ends = {digest.hex(): number * BLOCK for number, digest in hashes}
        return [[(page.group, ends[page.key.split("/")[1]]) for page in save.pages] for save in self.told(m.Save)]

    def confirms(self, save):
        return asyncio.run(self.prefixes._store._confirm(m.ConfirmSave(save.id), None)) == m.Confirmed()


@pytest.fixture
def engine(built):
    return Engine(built)


def from_prefill(tokens):
    return KVParams(source=m.PendingKV(worker=m.Address("127.0.0.1", 1, ""), job="theirs", tokens=tokens))


def test_a_leased_prefix_is_loaded_and_only_the_rest_is_computed_and_saved(engine):
    request = engine.add("job", 3 * BLOCK + 1, leased=[(0, 0), (0, 1)])
    assert not engine.step().num_scheduled_tokens
    job, tokens, blocks, path, offsets, _ = engine.prefix_rank.load.call_args.args
    assert (job, tokens, path, offsets) == ("job", 2 * BLOCK, "pool", [0, 1])
    assert blocks.ids.tolist() == engine.scheduler.kv_cache_manager.get_block_ids("job")[0]
    engine.step(loaded={"job": True})
    assert engine.step().num_scheduled_tokens == {"job": BLOCK + 1}
    engine.finish(request)
    assert engine.saved_pages() == [[(0, 3 * BLOCK)]]


def test_a_prefix_whose_load_failed_is_computed_and_not_loaded_again(engine):
    engine.add("job", leased=[(0, 0), (0, 1)])
    engine.step()
    engine.step(loaded={"job": False})
    assert engine.step().num_scheduled_tokens == {"job": PROMPT}
    assert engine.prefix_rank.load.call_count == 1


def test_computed_blocks_are_saved_a_step_later_and_then_the_engine_may_sleep(engine):
    engine.add("job")
    (block_ids,) = engine.step().scheduled_new_reqs[0].block_ids
    (save,) = engine.told(m.Save)
    assert engine.saved_pages() == [[(0, BLOCK), (0, 2 * BLOCK)]] and not engine.prefix_rank.save.called
    engine.step()
    name, blocks = engine.prefix_rank.save.call_args.args
    assert (name, blocks.ids.tolist()) == (save.id, block_ids[:2])
    assert engine.scheduler.has_requests()
    engine.step(saved=[save.id])
    assert engine.confirms(save) and not engine.scheduler.has_requests()
    assert not engine.prefixes._store.requests and not engine.prefixes.scheduler._req_status


def test_an_answer_is_saved_at_its_end_and_not_block_by_block(engine):
    engine.prefixes._save_period_s = 1e9
    engine.finish(engine.add("job", BLOCK + 1, max_tokens=2 * BLOCK + 2))
    assert engine.saved_pages() == [[(0, BLOCK)], [(0, 2 * BLOCK), (0, 3 * BLOCK)]]


@pytest.mark.parametrize("writer", ["prompt", "hand-off", "prefix"])
def test_a_save_is_not_confirmed_once_its_blocks_are_given_to_another_request(built, writer):
    engine = Engine(built, blocks=6)
    engine.finish(engine.add("job"))
    kv = from_prefill(4 * BLOCK) if writer == "hand-off" else None
    engine.add("other", 4 * BLOCK + 1, kv=kv, leased=[(0, index) for index in range(4) if writer == "prefix"])
    engine.step()
    assert not engine.confirms(engine.told(m.Save)[0])


def test_an_answer_s_blocks_that_are_reused_as_it_ends_never_reach_the_pool(built):
    engine = Engine(built, blocks=6)
    engine.prefixes._save_period_s = 1e9
    request = engine.add("job", 1, max_tokens=2 * BLOCK + 1)
    while not request.is_finished():
        engine.step()
    engine.add("other", 4 * BLOCK + 1, kv=from_prefill(4 * BLOCK))  # it takes the answer's second block
    engine.step()
    (save,) = engine.told(m.Save)
    if FROM_0_36:
        assert engine.saved_pages() == [[(0, BLOCK)]] and engine.confirms(save)
    else:
        assert not engine.confirms(save)


def test_a_hybrid_model_saves_the_state_of_its_answer_and_resumes_from_a_leased_one(built):
    engine = Engine(built, hybrid=True)
    engine.finish(engine.add("job", BLOCK + 1, max_tokens=BLOCK + 4))
    pages = {page for save in engine.saved_pages() for page in save}
    assert pages == {(group, end) for group in (0, 1) for end in (BLOCK, 2 * BLOCK)}
    engine.add("other", leased=[(0, 0), (0, 1), (1, 1)])
    engine.step()
    _, tokens, blocks, _, offsets, _ = engine.prefix_rank.load.call_args.args
    assert (tokens, blocks.groups.tolist(), offsets) == (2 * BLOCK, [0, 0, 1], [0, 1, 2])
    engine.step(loaded={"other": True})
    assert engine.step().num_scheduled_tokens == {"other": 1}


def test_the_worker_learns_what_the_engine_has_cached(engine):
    """The block pool must swap its `kv_event_queue` for a new list each time that the scheduler takes it."""
    for job in ("job", "other"):
        engine.finish(engine.add(job))
    assert [len(change.added) for change in engine.told(m.CacheChanged)] == [2, 2]


def test_a_request_has_the_fields_that_the_prefix_plugin_sets():
    request = Request("job", [5], SamplingParams(extra_args={"kv_cache_report_mode": "full"}), None)
    assert (request.kv_cache_report_mode, request.shared_prefix_boundary) == ("full", 0)


def test_no_inherited_hook_of_a_step_uses_vllms_offloading_worker():
    """That worker has no caches. `shutdown` allows for that, and only a hook that we override calls `get_finished`."""
    methods = {name: value for name, value in vars(OffloadingConnector).items() if inspect.isfunction(value)}
    using = {name for name, method in methods.items() if "connector_worker" in inspect.getsource(method)}
    assert using - set(vars(EPDPrefixConnector)) == {"shutdown", "get_finished"}


@pytest.mark.skipif(not FROM_0_35, reason="0.32 never polls")
def test_a_rank_may_be_polled_between_steps(engine):
    assert engine.rank.supports_transfer_polling


def test_a_reference_in_the_block_pool_holds_pages_until_they_are_released(engine):
    free = engine.block_pool.get_num_free_blocks()
    engine.finish(engine.add("job", kv=KVParams(hold=True)))
    (table,) = KVResult.load(engine.outputs[-1].kv_transfer_params).tables
    assert len(table) == free - engine.block_pool.get_num_free_blocks() == 3
    engine.add("release", 1, kv=KVParams(release="job"))
    assert engine.block_pool.get_num_free_blocks() == free


@pytest.mark.parametrize(("arrives", "computed"), [(True, 1), (False, PROMPT)])
def test_decode_computes_what_the_hand_off_did_not_bring(engine, arrives, computed):
    free = engine.block_pool.get_num_free_blocks()
    request = engine.add("job", kv=from_prefill(PROMPT - 1), leased=[(0, 0)])
    engine.step()
    assert engine.kv_rank.start.call_count == 1 and not engine.prefix_rank.load.called
    engine.step(handed_off={"job": arrives})
    assert engine.step().num_scheduled_tokens == {"job": computed}
    engine.finish(request)
    assert free - engine.block_pool.get_num_free_blocks() == (0 if arrives else 2)  # a failed copy may still write


def image(name, offset, data=None):
    return MultiModalFeatureSpec(data, "image", name, PlaceholderRange(offset, 8))


def test_a_leased_embedding_is_loaded_and_an_item_with_pixels_is_encoded_and_exported(engine):
    pixels = MultiModalKwargsItem({"pixel_values": MultiModalKwargsItem.dummy()["dummy"]})
    images = [image("leased", 2), image("new", 12, pixels)]
    engine.add("job", images=images, ec=ECParams(embeddings={"leased": 64}, exports=("new",)))
    step = engine.step()
    (fetch,) = engine.told(m.FetchEmbeddings)
    assert (step.ec_connector_metadata.loads, step.ec_connector_metadata.exports) == ({"leased": fetch.id}, {"new"})
    assert step.scheduled_encoder_inputs == {"job": [1]}


def test_a_request_fails_if_it_must_compute_an_item_that_was_left_out(engine):
    request = engine.add("job", images=[image("bare", 2)], ec=ECParams(left_out=("bare",)))
    assert not engine.step().num_scheduled_tokens
    assert request.status == RequestStatus.FINISHED_ERROR
