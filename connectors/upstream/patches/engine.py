"""The patches in a worker's server, in its engine and in the engine's ranks, on any device."""

from dataclasses import dataclass

from ray_epd.connectors.upstream.entries import Patch, PrivateName
from ray_epd.connectors.upstream.source import LibrarySource


@dataclass(frozen=True, kw_only=True)
class _ConstructorPatch(Patch):
    """A patch of the constructor of a class that is written in C++. The source shows only that the class exists."""

    def changes(self, source: LibrarySource) -> list[str]:
        return PrivateName(target=self.target.removesuffix(".__init__"), why=self.why).changes(source)


# connectors/plugins/scheduler_plugin.py

SCHEDULER_CLASS = Patch(
    target="vllm.config.scheduler:SchedulerConfig.get_scheduler_cls",
    parameters="",
    why="No hook runs around a step, so we subclass the scheduler. vllm-ascend would overwrite our `scheduler_cls`.",
    until="vllm-ascend keeps a `scheduler_cls` that is already set, or vLLM has hooks around a step.",
)

# connectors/plugins/rank_plugin.py

LORA_LOADER = Patch(
    target="vllm.lora.worker_manager:LRUCacheWorkerLoRAManager._load_adapter",
    parameters="lora_request",
    why="vLLM reads an evicted adapter from its path again in the middle of a step, when its files may have changed.",
    until="vLLM lets a plugin say where a rank reads an adapter from.",
)
LORA_MODEL_CLASS = Patch(
    target="vllm.lora.worker_manager:LRUCacheWorkerLoRAManager._lora_model_cls",
    parameters=None,
    why="On an encoder, vLLM refuses an adapter that also has layers of the language model.",
    until="vLLM skips those layers on an encoder.",
)
LORA_EQUALITY = Patch(
    target="vllm.lora.request:LoRARequest.__eq__",
    parameters="value",
    versions="<0.35",
    why="vLLM tells a step's adapters apart only by name, so a replaced adapter would hide its successor.",
    until="We drop vLLM 0.32.",
)
LORA_HASH = Patch(
    target="vllm.lora.request:LoRARequest.__hash__",
    parameters="",
    versions="<0.35",
    why="vLLM keeps a step's adapters in a set, so their hash must agree with our comparison of them.",
    until="We drop vLLM 0.32.",
)

# connectors/plugins/loopback_plugin.py

TCP_STORE = _ConstructorPatch(
    target="torch.distributed:TCPStore.__init__",
    parameters=None,
    why="A store listens on all interfaces, whatever host it is given. On a private cluster it must stay on loopback.",
    until="Torch binds a store to its host.",
)
KV_CONNECTOR_FACTORY = Patch(
    target="vllm.distributed.kv_transfer.kv_connector.factory:KVConnectorFactory.create_connector",
    parameters="config role kv_cache_config",
    why="Stock connectors start servers on all interfaces. On a private cluster they must stay on loopback.",
    until="Each stock connector takes the address to listen on.",
)
EVENT_PUBLISHER_FACTORY = Patch(
    target="vllm.distributed.kv_events:EventPublisherFactory.create",
    parameters="config data_parallel_rank",
    why="A publisher of cache events listens on all interfaces. On a private cluster it must stay on loopback.",
    until="A publisher can bind to one address. Today it connects to an endpoint that has no wildcard.",
)

# actors/engine/resource_tracker.py

RESOURCE_TRACKER_PIPE = Patch(
    target="multiprocessing.resource_tracker:ResourceTracker._fd",
    parameters=None,
    why="Python starts its tracker as a child, which Ray kills with the actor before it has unlinked shared memory.",
    until="Python can be given a running tracker, or Ray spares it.",
)
