"""The worker actors. The fleet takes each through `configure`, `load` and `probe`; requests come over its own socket.

The work is done by a host (`host.py`), which imports vLLM. Inside a Ray actor, vLLM starts each of an engine's
processes afresh. So where forking is safe, the host is a fork of the node's fork server, and forks its engine in turn.
"""

import asyncio
import importlib
import os
import re
from collections.abc import Mapping
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import ray

from ray_epd.actors.cpu import fork_server
from ray_epd.actors.engine.autopsy import LOGS
from ray_epd.actors.placement import RESOURCE
from ray_epd.actors.transport_choice import Choice, Obstacles
from ray_epd.actors.worker.spec import START_METHOD, MediaSample, Started, Whereabouts, WorkerSpec
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import Role
from ray_epd.connectors import messages as m
from ray_epd.connectors.layout.copies import TransferError
from ray_epd.connectors.transports import rdma
from ray_epd.connectors.transports.mooncake import load_engine

_VISIBLE_NPUS = "ASCEND_RT_VISIBLE_DEVICES"
_HOST = "ray_epd.actors.worker.server"
_PRELOAD = (_HOST, "vllm.v1.engine.core", "vllm.v1.worker.cpu_worker", "ray_epd.connectors.plugins.prefix_plugin")


class Worker:
    def __init__(self, spec: WorkerSpec) -> None:
        self._spec, self._turn, self._forks = spec, asyncio.Lock(), False
        os.environ["VLLM_HOST_IP"] = ray.util.get_node_ip_address()
        if spec.device == "npu" and (visible := os.environ.get(_VISIBLE_NPUS)):
            # Ray lists them in the order of a set, and CANN takes only ascending ones.
            os.environ[_VISIBLE_NPUS] = ",".join(sorted(visible.split(","), key=int))
        if spec.device == "cuda" and spec.config.ranks(spec.role) > 1 and os.environ.get("OMP_NUM_THREADS") == "1":
            # Ray's default. vLLM would take it for the user's choice, and each rank would load weights on one thread.
            del os.environ["OMP_NUM_THREADS"]
        if spec.device == "cpu":
            os.environ["OMP_NUM_THREADS"] = "1"  # until the engine starts
            os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # a thread that waits soon leaves its core to the others
            os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # or one rank would get a process of its own
            binding = os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # or all would bind the same cores
            self._forks = binding == "nobind" and os.environ.get(START_METHOD, "fork") == "fork"

    def __repr__(self) -> str:
        return self._spec.id

    async def whereabouts(self) -> Whereabouts:
        context, spec = ray.get_runtime_context(), self._spec
        ids = context.get_accelerator_ids().get(RESOURCE[spec.device], [])
        ids = sorted(ids, key=int) if spec.device == "npu" else ids  # as its ranks have them
        devices = tuple(f"{spec.device}:{i}" for i in ids) or (spec.device,)  # if it spans nodes, its ranks own them
        return Whereabouts(context.get_node_id(), os.getpid(), devices)

    async def obstacles(self) -> Obstacles:
        """Tries what Mooncake would have to do here, as far as the config may use it."""
        spec, transfer = self._spec, self._spec.config.transfer
        if not spec.config.prefill.replicas or transfer.backend not in ("auto", "mooncake"):
            return Obstacles(to_rdma=rdma.missing())  # only the pools may use it
        try:
            await asyncio.to_thread(load_engine)
        except TransferError as error:
            return Obstacles(to_mooncake=str(error))
        if spec.device == "npu" or transfer.protocol not in ("auto", "rdma"):
            return Obstacles()
        return Obstacles(to_rdma=await asyncio.to_thread(rdma.trial, os.environ["VLLM_HOST_IP"], spec.device))

    async def configure(self, choice: Choice) -> str | None:
        """Checks the arguments, and loads no weights. Returns the dtype, or None if the model needs no such role."""
        if self._forks:
            try:
                self._host = await asyncio.to_thread(fork_server.fork, _PRELOAD)
            except EOFError:
                raise DeploymentError(f"vLLM cannot be imported: {_last_error()}") from None
        else:
            self._host, theirs = Pipe()
            self._serving = asyncio.create_task((await asyncio.to_thread(importlib.import_module, _HOST)).serve(theirs))
        await asyncio.to_thread(self._host.send, (self._spec, os.getpid()))
        configured: tuple[str, bytes] | None = await self._call("configure", choice)
        dtype, self._front_end_config = configured or (None, b"")
        return dtype

    async def front_end_config(self) -> bytes:
        """This worker's resolved config, for a proxy on a node that may have no accelerator to resolve it against."""
        return self._front_end_config

    async def load(self) -> Started:
        try:
            started: Started = await self._call("load")
        except DeploymentError as error:
            raise DeploymentError(f"the engine did not start: {_last_error() or error}") from None
        self._started = started
        return started

    async def started(self) -> Started:
        return self._started

    async def probe(self, prefill: m.Address) -> None:
        """Raises unless KV from that worker fits this one's layout, and a short prompt really crosses."""
        await self._call("probe", prefill)

    async def probe_media(self, sample: MediaSample | None) -> MediaSample | None:
        """Raises unless the engine can load the sample's embedding. Given none, it must compute and export one."""
        logged = _log_sizes()
        try:
            made: MediaSample | None = await self._call("probe_media", sample)
        except DeploymentError as error:
            what = "load an embedding" if sample else "encode a test picture or sound"
            cause = f" ({logged_error})" if (logged_error := _last_error(logged)) else ""
            raise DeploymentError(f"it cannot {what}: {error}{cause}") from None
        return made

    async def relabel(self, role: Role) -> None:
        await self._call("take_priority", role)

    async def add_lora(self, pickled: bytes) -> None:
        await self._call("add_lora", pickled)

    async def _call(self, method: str, *args: Any) -> Any:
        def exchange() -> Any:
            try:
                self._host.send((method, args))
                return self._host.recv()
            except (EOFError, OSError):
                return DeploymentError("its host process has died")

        async with self._turn:
            if isinstance(answer := await asyncio.to_thread(exchange), DeploymentError):
                raise answer
        return answer


# One class for each role, so that the Ray dashboard tells them apart.
class EncoderWorker(Worker):
    pass


class PrefillWorker(Worker):
    pass


class DecodeWorker(Worker):
    pass


WORKERS: dict[Role, type[Worker]] = {"encoder": EncoderWorker, "prefill": PrefillWorker, "decode": DecodeWorker}


def _log_sizes() -> dict[Path, int]:
    return {path: path.stat().st_size for path in LOGS if path.is_file()}


def _last_error(since: Mapping[Path, int] | None = None) -> str | None:
    """vLLM only says "see above". The engine shares this actor's log files, so look there."""
    logs = b"".join(path.read_bytes()[(since or {}).get(path, 0) :] for path in LOGS if path.is_file())
    errors = re.findall(r"\b\w+Error: .+", logs.decode(errors="replace"))
    return next((str(error) for error in errors if "initialization failed" not in error), None)
