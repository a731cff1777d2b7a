"""Both halves of the encoder-cache connector on the pretend device, called in the order in which vLLM calls them."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace as Record

import pytest
import torch

pytest.importorskip("vllm")

from vllm.distributed import parallel_state
from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorRole

from ray_epd.actors.engine.config import _embedding_connector
from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.plugin_params import ECParams, Settings
from ray_epd.connectors.plugins.ec_plugin import EPDECConnector
from ray_epd.connectors.pool.server import PoolServer
from ray_epd.connectors.rpc.wire import listen
from tests.device.rig import noise
from tests.device.worker import HOST, Worker, run, until

IMAGE = Record(identifier="key", mm_position=Record(offset=4, length=16))


def test_an_embedding_is_exported_and_loaded_only_by_who_computes_with_it(pretending, monkeypatch):
    model, worker, pool = pretending, Worker(), run(listen(HOST, PoolServer(1 << 20, None).handle))
    group = Record(is_first_rank=True, device=model.device.index)  # an int, as vllm-ascend has it
    for name in ("get_pp_group", "get_tp_group"):
        monkeypatch.setattr(parallel_state, name, lambda: group)
    config = Record(
        ec_transfer_config=_embedding_connector("decode", Settings(worker.address, "p2p", "tcp", "get", 0)),
        device_config=Record(device_type=model.device.type),
    )
    scheduler, rank = (EPDECConnector(config, role) for role in (ECConnectorRole.SCHEDULER, ECConnectorRole.WORKER))
    content = noise(16 * 256).view(torch.int16).view(16, 128)
    result = model.prepare(content)
    model.pretend.forget_counts()

    def request(job, **params):
        given = ECParams(**params).dump()
        return Record(request_id=job, mm_features=[IMAGE], num_prompt_tokens=24, ec_transfer_params=given)

    @contextmanager
    def step(*computing):
        for scheduled in computing:
            until(lambda scheduled=scheduled: scheduler.ensure_cache_available(scheduled, 0))
            scheduler.update_state_after_alloc(scheduled, 0)
        rank.bind_connector_metadata(
            scheduler.build_connector_meta(Record(total_num_scheduled_tokens=1, scheduled_new_reqs=[]))
        )
        rank.start_load_caches(encoder_cache := {})
        yield encoder_cache

    encode = worker.start(m.Job(id="encode", stage="encoder", request=[], pool=pool, publish={"key": "key"}))
    with step(request("encode", exports=("key",))) as encoder_cache:
        encoder_cache["key"] = torch.empty(content.shape, dtype=content.dtype, device=model.device).copy_(result)
        rank.save_caches(encoder_cache=encoder_cache, mm_hash="key")
    worker.output("encode", m.Output([], 0, True))
    assert run(encode.next()) == m.Published({"key": content.nbytes})

    worker.start(m.Job(id="decode", stage="decode", request=[], pool=pool, borrow={"key": pool}))
    decode = request("decode", embeddings={"key": content.nbytes})
    assert scheduler.ensure_cache_available(decode, 20) and not rank._rank._fetched  # its KV covers the image
    with step(decode) as encoder_cache:  # as after a preemption
        assert model.pretend.waits[threading.current_thread()] == 0
        assert torch.equal(model.read(encoder_cache["key"]), content)
    assert scheduler.ensure_cache_available(decode, 20)
    with step():
        assert not rank._rank._fetched
    bare = request("bare", left_out=("key",))
    assert scheduler.ensure_cache_available(bare, 20) and scheduler.ensure_cache_available(bare, 30)
    assert not scheduler.ensure_cache_available(bare, 16) and scheduler.take_unavailable_requests() == {"bare"}
    assert model.pretend.contexts <= {model.device.index, model.other.index}
