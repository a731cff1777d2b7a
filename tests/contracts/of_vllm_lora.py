"""What the plugin around each rank uses of vLLM's worker class and its LoRA manager."""

import inspect
from types import SimpleNamespace
from unittest.mock import MagicMock

from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager as Manager
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.worker_base import WorkerWrapperBase

from ray_epd.connectors.plugins import rank_plugin
from tests.contracts.releases import FROM_0_35


def copy_reader():
    return rank_plugin._CopyReader(MagicMock(), MagicMock(is_mm_encoder_only=False))


def test_a_rank_finds_our_class_around_the_platforms_by_its_name():
    parallel = SimpleNamespace(worker_cls="vllm.v1.worker.gpu_worker.Worker")
    rank_plugin.install(SimpleNamespace(parallel_config=parallel))
    wrapped = resolve_obj_by_qualname(parallel.worker_cls)
    assert issubclass(wrapped, Worker) and hasattr(wrapped, "epd_add_lora") and hasattr(Worker, "get_model")
    assert "resolve_obj_by_qualname(" in inspect.getsource(WorkerWrapperBase)


def test_the_manager_reads_every_adapter_through_one_method_and_one_class():
    assert "self._load_adapter(lora_request)" in inspect.getsource(Manager.add_adapter)
    assert "self._lora_model_cls.from_local_checkpoint(" in inspect.getsource(Manager._load_adapter)


def test_two_adapters_of_one_name_are_one_to_vllm_0_32_and_two_in_our_ranks():
    def distinct():
        return len({LoRARequest("a", 1, "/a"), LoRARequest("a", 2, "/a")})

    assert distinct() == (2 if FROM_0_35 else 1)
    copy_reader()
    assert distinct() == 2
