"""An engine as far as its KV cache: the vendor's real model without weights, its cache plan and its allocation."""

import copy
import ctypes
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
from vllm.v1.engine.core import EngineCore
from vllm.v1.worker import extensible_kv_cache as extensible
from vllm.v1.worker.gpu import attn_utils, model_runner
from vllm.v1.worker.utils import AttentionGroup
from vllm.v1.worker.worker_base import WorkerBase

from ray_epd.actors.engine import config as engine_config
from ray_epd.actors.engine.handoff import OwnHandoff
from ray_epd.configs.schema import parse
from ray_epd.connectors.layout.layout import Layout
from ray_epd.connectors.messages import Address
from ray_epd.connectors.messages.plugin_params import Settings
from ray_epd.connectors.plugins import kv_plugin
from tests.vendors.hardware import NoMemory

CPU = torch.device("cpu")
GRANULE = 2 << 20


@dataclass
class Rank:
    caches: dict  # what `register_kv_caches` was given
    groups: list  # of layers that share a block table
    layout: Layout  # what our plugin made of it
    connector: object

    @property
    def tensors(self):
        return [t for cache in self.caches.values() for t in ([cache] if torch.is_tensor(cache) else cache)]


def build(args, role, rank=0):
    """vLLM's config for one role, as a worker builds it."""
    config = parse(args | {"device": current_platform.device_type})
    backend = "p2p" if config.transfer.backend == "p2p" else "mooncake"
    settings = Settings(Address("127.0.0.1", 1, ""), backend, "tcp", config.transfer.mode, config.transfer.buffer_size)
    gang = engine_config.GangRank(rank, "127.0.0.2", 4000)
    return engine_config.build(config, role, config.device, settings, OwnHandoff(settings), 0, gang=gang)


class Engine:
    """All ranks live in this process, with their caches in its memory. They share one model."""

    def __init__(self, config, blocks):
        config.cache_config.num_gpu_blocks_override = blocks  # as an argument, it would turn the extensible cache off
        self.config, self.size = config, config.parallel_config.tensor_parallel_size
        with self.as_rank(0):
            if current_platform.device_type == "npu":
                _start_ascend_worker(config)
            with (
                set_default_torch_dtype(config.model_config.dtype),
                torch.device("meta"),
                NoMemory(),
                patch("vllm.v1.attention.ops.shardq.ShardQWorkspace"),  # a buffer that other GPUs map
            ):
                self.model = initialize_model(config)
            current_platform.update_block_size_for_backend(config)
            self.scheduler_cache, self._cache = self._plan()
        self.ranks = [self._allocate(rank) for rank in range(self.size)]

    @contextmanager
    def as_rank(self, rank):
        def group(size, rank):
            return MagicMock(world_size=size, rank_in_group=rank, rank=rank, is_first_rank=True, is_last_rank=True)

        split = {name: group(self.size, rank) for name in ("_WORLD", "_TP", "_EP")}
        whole = {name: group(1, 0) for name in ("_PP", "_DP", "_DCP", "_PCP")}
        with patch.multiple(parallel_state, **split, **whole), set_current_vllm_config(self.config):
            yield

    def scheduler(self):
        """The vendor's scheduler, with our plugins' other halves in it."""
        config, cache = self.config, self.scheduler_cache
        block, hashed = resolve_kv_cache_block_sizes(cache, config)
        with self.as_rank(0), patch("ray_epd.connectors.plugins.prefix_store.RankLink"):
            return config.scheduler_config.get_scheduler_cls()(config, cache, MagicMock(), block, hashed)

    def _plan(self):
        """The engine core's own start-up, with an executor that answers for one rank."""
        worker, executor = SimpleNamespace(vllm_config=self.config), MagicMock()
        executor.get_kv_cache_layer_configs = lambda: [model_runner.get_kv_cache_layer_configs(self.config)]
        executor.get_supported_kv_cache_layouts = lambda: [WorkerBase.get_supported_kv_cache_layouts(worker)]
        executor.extensible_kv_cache_unsupported_reason.return_value = None
        executor.determine_available_memory.return_value = [16 << 30]
        executor.compile_or_warm_up_model.return_value = []
        for_scheduler = EngineCore._initialize_kv_caches(MagicMock(model_executor=executor), self.config)
        return for_scheduler, executor.initialize_from_config.call_args.args[0][0]

    def _allocate(self, rank):
        """Follows the model runner's `initialize_kv_cache`, and on CUDA the worker's `extend_kv_cache`."""
        config, plan = self.config, copy.deepcopy(self._cache)
        layers = config.compilation_config.static_forward_context
        layout = config.cache_config.get_resolved_kv_cache_layout()
        with self.as_rank(rank), ExitStack() as mocks:
            mocks.enter_context(patch.object(AttentionGroup, "create_metadata_builders"))
            mocks.enter_context(patch.object(attn_utils, "get_attn_cg_support"))
            _, _, kernel_blocks = attn_utils.init_attn_backend(plan, config, CPU)
            if config.cache_config.enable_extensible_kv_cache:
                mocks.enter_context(patch.object(extensible, "ExtensibleTensor", _Reservation))
                plan = extensible.pad_kv_cache_segments(plan, layout, GRANULE, registers_memory=True)
                self_growing = extensible.ExtensibleKVCache(plan, CPU, layout)
                self_growing.commit(plan.num_blocks)
                caches = self_growing.committed_views(plan, layout, kernel_blocks)
            else:
                caches = attn_utils.init_kv_cache(layers, plan, CPU, kernel_blocks, config)
            started = mocks.enter_context(patch.object(kv_plugin, "KVRank"))
            mocks.enter_context(patch("ray_epd.connectors.plugins.prefix_plugin.PrefixRank"))
            connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, plan)
            connector.register_kv_caches(caches)
        described = next(arg for arg in started.call_args.args if isinstance(arg, Layout))
        return Rank(caches, plan.kv_cache_groups, described, connector)


class _Reservation:
    """Host memory in place of the CUDA driver's reserved addresses. Each segment is a storage, as it is there."""

    physical_bytes = 0

    def __init__(self, size, device, segment_capacities, export_handle_types):
        self._memory = bytearray(size + GRANULE)
        self._starts = [-ctypes.addressof(ctypes.c_char.from_buffer(self._memory)) % GRANULE]
        for capacity in segment_capacities:
            self._starts.append(self._starts[-1] + capacity)

    def resize_segments_(self, sizes, zero_new):
        self._sizes = sizes

    def segment_view(self, index):
        return torch.frombuffer(self._memory, dtype=torch.uint8, count=self._sizes[index], offset=self._starts[index])


def _start_ascend_worker(config):
    """What `NPUWorker.__init__` does before it touches the device."""
    from vllm_ascend import utils
    from vllm_ascend.ascend_config import init_ascend_config

    utils.adapt_patch()
    utils.register_ascend_customop(config)
    init_ascend_config(config)
    utils.set_potential_max_tokens(config)
