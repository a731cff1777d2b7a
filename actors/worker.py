"""The worker actors. The fleet takes each through `configure`, `load` and `probe`; requests come over its own socket.

vLLM is imported inside the methods: the fleet handles these classes too, and the environment must be set first.
"""

import asyncio
import logging
import os
import re
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import psutil
import ray

from ray_epd.actors.handoff import OwnHandoff, StockHandoff
from ray_epd.actors.jobs import Jobs
from ray_epd.actors.placement import RESOURCE
from ray_epd.actors.watchdog import watch_processes, watch_steps
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import Backend, Config, Device, Role
from ray_epd.connectors import messages as m
from ray_epd.connectors.copies import TransferError
from ray_epd.connectors.mooncake import load_engine, pick_protocol
from ray_epd.connectors.planner import Planner, UnmappableError
from ray_epd.connectors.plugin_params import Settings
from ray_epd.connectors.prefixes import CacheSpec
from ray_epd.connectors.wire import CallError, Peers, expect, listen

if TYPE_CHECKING:
    from ray_epd.actors.engine_config import EngineConfig

logger = logging.getLogger(__name__)

_NICENESS: dict[Role, int] = {"decode": 0, "prefill": 5, "encoder": 10}  # on shared cores, running streams go first
_PROBE_TIMEOUT_S = 300.0  # an engine's first step may compile kernels


@dataclass(frozen=True)
class WorkerSpec:
    id: str
    role: Role
    index: int  # unique among the workers that live at the same time
    config: Config
    device: Device
    threads: int


@dataclass(frozen=True)
class Whereabouts:
    node: str
    pid: int
    devices: tuple[str, ...]
    no_mooncake: str | None  # why it cannot load here


class Worker:
    def __init__(self, spec: WorkerSpec) -> None:
        self._spec = spec
        self._host = os.environ["VLLM_HOST_IP"] = ray.util.get_node_ip_address()
        if spec.device == "cpu":
            os.environ["OMP_NUM_THREADS"] = str(min(spec.threads, len(os.sched_getaffinity(0))))
            os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # or one rank would get a process of its own
            os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # or all engines would bind the same cores

    def __repr__(self) -> str:
        return self._spec.id

    async def whereabouts(self) -> Whereabouts:
        context, spec = ray.get_runtime_context(), self._spec
        ids = context.get_accelerator_ids().get(RESOURCE[spec.device], [])
        devices = tuple(f"{spec.device}:{i}" for i in ids) or (spec.device,)  # if it spans nodes, its ranks own them
        no_mooncake = None
        if (
            spec.role != "encoder"
            and spec.config.prefill.replicas
            and spec.config.transfer.backend in ("auto", "mooncake")
        ):
            try:
                await asyncio.to_thread(load_engine)
            except TransferError as error:
                no_mooncake = str(error)
        return Whereabouts(context.get_node_id(), os.getpid(), devices, no_mooncake)

    async def configure(self, backend: Backend) -> str | None:
        """Checks the arguments, and loads no weights. Returns the dtype, or None if the model needs no such role."""
        spec, transfer = self._spec, self._spec.config.transfer
        self._jobs = Jobs(
            prefetch=backend == "p2p" and transfer.mode != "get", spans_nodes=spec.config.spans_nodes(spec.role)
        )
        self._address = await listen(self._host, self._jobs.handle)
        protocol = pick_protocol(transfer.protocol, spec.device)
        settings = Settings(self._address, backend, protocol, transfer.mode, transfer.buffer_size)
        self._handoff = (
            StockHandoff(spec.config, spec.role, spec.id, self._host) if backend == "vllm" else OwnHandoff(settings)
        )
        config = await asyncio.to_thread(self._build_config, settings)
        if config is None:
            return None
        self._config = config
        return str(config.vllm.model_config.dtype)

    def _build_config(self, settings: Settings) -> "EngineConfig | None":
        from ray_epd.actors import engine_config

        spec = self._spec
        return engine_config.build(spec.config, spec.role, spec.device, settings, self._handoff, spec.index)

    async def front_end_config(self) -> bytes:
        """This worker's resolved config, for a proxy on a node that may have no accelerator to resolve it against."""
        return self._config.pickled()

    async def load(self) -> tuple[m.Address, int, CacheSpec | None]:
        """Returns where it takes jobs, how many tokens its cache holds, and in what pages."""
        from ray_epd.actors.engine import VllmEngine

        try:
            engine = await asyncio.to_thread(VllmEngine, self._config, self._handoff, self._address, self._jobs.meter)
        except Exception as error:
            raise DeploymentError(f"the engine did not start: {_last_engine_error() or error}") from None
        if self._spec.device == "cpu":  # only now, or the engines would start one after the other
            _renice_engine(_NICENESS[self._spec.role])
        self._jobs.engine = self._engine = engine
        self._vital = [asyncio.create_task(c) for c in (engine.pump(), watch_processes(), watch_steps(engine.ping))]
        for task in self._vital:
            task.add_done_callback(self._exit)
        cache = self._config.vllm.cache_config
        return self._address, (cache.num_gpu_blocks or 0) * cache.block_size, self._jobs.prefixes.spec

    def _exit(self, vital: asyncio.Task[Any]) -> None:
        logger.error("%s exits, because its engine has failed: %r", self._spec.id, vital.exception())
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if "resource_tracker" not in " ".join(process.cmdline()):  # it unlinks the others' shared memory
                    process.kill()
        os._exit(1)

    async def probe(self, prefill: m.Address) -> None:
        """Raises unless KV from that worker fits this one's layout, and a short prompt really crosses."""
        peers = Peers()
        try:
            sources = [rank.layout for rank in expect(m.Ranks, await peers.call(prefill, m.GetRanks(0))).ranks]
            for rank in self._jobs.ranks.of(0).ranks:
                await asyncio.to_thread(Planner, sources, rank.layout)
            head, whole = self._engine.probe_requests()
            with ExitStack() as jobs:
                held = jobs.enter_context(await peers.open(prefill, m.Job(uuid4().hex, "prefill", head)))
                kv = expect(m.HeldKV, await held.next(_PROBE_TIMEOUT_S))
                decode = jobs.enter_context(await peers.open(self._address, m.Job(uuid4().hex, "decode", whole, kv=kv)))
                while not isinstance(reply := await decode.next(_PROBE_TIMEOUT_S), m.Output):
                    if failure := expect(m.Loaded, reply).error:
                        raise CallError(failure)
        except (UnmappableError, CallError) as error:
            raise DeploymentError(f"KV cannot move from prefill to decode: {error}") from None
        finally:
            peers.drop(prefill)
            peers.drop(self._address)

    async def capabilities(self) -> tuple[tuple[str, ...], int]:
        """The engine's tasks, and the longest sequence that it found room for."""
        return await self._engine.supported_tasks(), self._config.vllm.model_config.max_model_len

    async def add_lora(self, lora: Any) -> None:
        await self._engine.add_lora(lora)


# One class for each role, so that the Ray dashboard tells them apart.
class EncoderWorker(Worker):
    pass


class PrefillWorker(Worker):
    pass


class DecodeWorker(Worker):
    pass


WORKERS: dict[Role, type[Worker]] = {"encoder": EncoderWorker, "prefill": PrefillWorker, "decode": DecodeWorker}


def _renice_engine(niceness: int) -> None:
    """On Linux each thread has its own, and passes it on to those that it starts."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            for thread in process.threads():
                with suppress(OSError):
                    os.setpriority(os.PRIO_PROCESS, thread.id, os.nice(0) + niceness)


def _last_engine_error() -> str | None:
    """vLLM only says "see above". The engine shares this actor's log files, so look there."""
    logs = [path for path in (Path("/proc/self/fd/1"), Path("/proc/self/fd/2")) if path.is_file()]
    errors = re.findall(r"\b\w+Error: .+", "".join(path.read_text(errors="replace") for path in logs))
    return next((str(error) for error in errors if "initialization failed" not in error), None)
