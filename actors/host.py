"""Runs one worker's engine and takes its jobs, in the worker's actor or in a forked process; see `worker.py`."""

import asyncio
import logging
import os
import pickle
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn
from uuid import uuid4

import psutil
import torch
from setproctitle import setproctitle

from ray_epd.actors import engine_config, tracker
from ray_epd.actors.engine import VllmEngine
from ray_epd.actors.handoff import OwnHandoff, StockHandoff
from ray_epd.actors.jobs import Jobs
from ray_epd.actors.spec import START_METHOD, Started, WorkerSpec
from ray_epd.actors.watchdog import watch_processes, watch_steps
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import Backend, Role
from ray_epd.connectors import messages as m
from ray_epd.connectors.mooncake import pick_protocol
from ray_epd.connectors.planner import Planner, UnmappableError
from ray_epd.connectors.plugin_params import Settings
from ray_epd.connectors.wire import CallError, Peers, expect, listen

logger = logging.getLogger(__name__)

_NICENESS: dict[Role, int] = {"decode": 0, "prefill": 5, "encoder": 10}  # on shared cores, running streams go first
_PROBE_TIMEOUT_S = 300.0  # an engine's first step may compile kernels


def main(actor: Connection) -> None:
    asyncio.run(serve(actor))


async def serve(actor: Connection) -> NoReturn:
    """Answers the actor's calls, one at a time."""
    tracker.start_apart()
    host = _Host(*await asyncio.to_thread(actor.recv))
    while True:
        method, args = await asyncio.to_thread(actor.recv)
        try:
            actor.send(await getattr(host, method)(*args))
        except DeploymentError as error:
            actor.send(error)
        except Exception as error:
            logger.exception("%s failed", method)
            actor.send(DeploymentError(repr(error)))


class _Host:
    def __init__(self, spec: WorkerSpec, actor_pid: int) -> None:
        self._spec, self._actor = spec, psutil.Process(actor_pid)
        self._forked = actor_pid != os.getpid()
        if self._forked:
            setproctitle(f"ray-epd::{spec.id}")

    async def configure(self, backend: Backend) -> tuple[str, bytes] | None:
        spec, transfer, host = self._spec, self._spec.config.transfer, os.environ["VLLM_HOST_IP"]
        self._jobs = Jobs(
            prefetch=backend == "p2p" and transfer.mode != "get", spans_nodes=spec.config.spans_nodes(spec.role)
        )
        self._address = await listen(host, self._jobs.handle)
        protocol = pick_protocol(transfer.protocol, spec.device)
        settings = Settings(self._address, backend, protocol, transfer.mode, transfer.buffer_size)
        self._handoff = (
            StockHandoff(spec.config, spec.role, spec.id, host) if backend == "vllm" else OwnHandoff(settings)
        )
        config = await asyncio.to_thread(
            engine_config.build, spec.config, spec.role, spec.device, settings, self._handoff, spec.index
        )
        if config is None:
            return None
        self._config = config
        return str(config.vllm.model_config.dtype), config.pickled()

    async def load(self) -> Started:
        engine = await asyncio.to_thread(self._start_engine)
        await self.take_priority(self._spec.role)  # only now, or the engines would start one after the other
        self._jobs.engine = self._engine = engine
        vital = (engine.pump(), watch_processes(self._actor), watch_steps(engine.ping))
        self._vital = list(map(asyncio.create_task, vital))
        for task in self._vital:
            task.add_done_callback(self._exit)
        config = self._config.vllm
        kv_tokens = (config.cache_config.num_gpu_blocks or 0) * config.cache_config.block_size
        tasks, takes_media = await engine.supported_tasks(), config.ec_transfer_config is not None
        return Started(
            self._address, kv_tokens, self._jobs.prefixes.spec, tasks, config.model_config.max_model_len, takes_media
        )

    async def take_priority(self, role: Role) -> None:
        """On Linux each thread has its own, and passes it on to those that it starts. Raising it takes privileges."""
        for process in psutil.Process().children(recursive=True) if self._spec.device == "cpu" else ():
            with suppress(psutil.NoSuchProcess):
                for thread in process.threads():
                    with suppress(OSError):
                        os.setpriority(os.PRIO_PROCESS, thread.id, os.nice(0) + _NICENESS[role])

    def _start_engine(self) -> VllmEngine:
        if self._spec.device == "cpu":
            threads = min(self._spec.threads, len(os.sched_getaffinity(0)))
            os.environ["OMP_NUM_THREADS"] = str(threads)
            if self._forked:
                os.environ[START_METHOD] = "fork"  # building the config has changed it
                torch.set_num_threads(threads)
        return VllmEngine(self._config, self._handoff, self._address, self._jobs.meter)

    def _exit(self, vital: asyncio.Task[Any]) -> None:
        logger.error("%s exits, because its engine has failed: %r", self._spec.id, vital.exception())
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        os._exit(1)

    async def probe(self, prefill: m.Address) -> None:
        peers = Peers()
        try:
            sources = [rank.layout for rank in expect(m.Ranks, await peers.call(prefill, m.GetRanks(0))).ranks]
            for rank in self._jobs.ranks.of(0).ranks:
                await asyncio.to_thread(Planner, sources, rank.layout)
            head, whole = self._engine.probe_requests()
            with ExitStack() as jobs:
                held = jobs.enter_context(await peers.open(prefill, m.Job(uuid4().hex, "prefill", head)))
                while isinstance(reply := await held.next(_PROBE_TIMEOUT_S), m.Computed):
                    pass
                kv = expect(m.HeldKV, reply)
                decode = jobs.enter_context(await peers.open(self._address, m.Job(uuid4().hex, "decode", whole, kv=kv)))
                while not isinstance(reply := await decode.next(_PROBE_TIMEOUT_S), m.Output):
                    if failure := expect(m.Loaded, reply).error:
                        raise CallError(failure)
        except (UnmappableError, CallError) as error:
            raise DeploymentError(f"KV cannot move from prefill to decode: {error}") from None
        finally:
            peers.drop(prefill)
            peers.drop(self._address)

    async def add_lora(self, lora: bytes) -> None:
        await self._engine.add_lora(pickle.loads(lora))  # from our own proxy, through Ray
