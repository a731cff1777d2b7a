"""A worker's Ray actor, which the fleet takes through `configure`, `load` and the probes. Jobs do not pass through it.

The actor hands these calls to its server (`server.py`), which imports vLLM and takes jobs on a socket of its own. The
server is an object in the actor's process, except on a CPU that may fork; see `actors/forks/forked_server.py`.
"""

import asyncio
import logging
import os
import pkgutil
import socket
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar, cast

import ray

from ray_epd.actors.cpu import environment as cpu_environment
from ray_epd.actors.engine.failure_diagnosis import EngineLog
from ray_epd.actors.forks import forked_server
from ray_epd.actors.placement import RESOURCE
from ray_epd.actors.transport_choice import Choice, Obstacles
from ray_epd.actors.weights import model_files
from ray_epd.actors.worker.spec import Configured, MediaSample, Started, Whereabouts, WorkerSpec
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import Config, Role
from ray_epd.connectors import messages as m
from ray_epd.connectors.layout.copies import TransferError
from ray_epd.connectors.transports import loopback, rdma
from ray_epd.connectors.transports.mooncake import load_engine
from ray_epd.connectors.transports.trial import TimedRead, Trial, TrialSource
from ray_epd.connectors.upstream.registry import check_libraries

if TYPE_CHECKING:
    from ray_epd.actors.worker.server import WorkerServer

logger = logging.getLogger(__name__)

_T = TypeVar("_T")
_VISIBLE_NPUS = "ASCEND_RT_VISIBLE_DEVICES"
_SERVER_CLASS = "ray_epd.actors.worker.server:WorkerServer"  # by name, since its module imports vLLM


class Worker:
    def __init__(self, spec: WorkerSpec) -> None:
        """Sets the environment that the server and the engine will inherit."""
        self._spec, self._one_call_at_a_time, self._forks = spec, asyncio.Lock(), False
        self._server: WorkerServer  # from `configure` on
        self._trial = Trial()
        self._configuring: asyncio.Task[Configured | None] | None = None
        self._loading: asyncio.Task[Started] | None = None
        for name in spec.unset:
            os.environ.pop(name, None)
        os.environ["VLLM_HOST_IP"] = ray.util.get_node_ip_address()
        if loopback.on_private_cluster() and "VLLM_PLUGINS" in os.environ:  # vLLM loads only the plugins in this list
            os.environ["VLLM_PLUGINS"] += ",ray_epd_loopback"
        if spec.device == "npu" and (visible := os.environ.get(_VISIBLE_NPUS)):
            # Ray lists the NPUs in the order of a set, and CANN takes only an ascending list.
            os.environ[_VISIBLE_NPUS] = ",".join(sorted(visible.split(","), key=int))
        if (
            spec.device == "cuda"
            and spec.config.engine_ranks(spec.role) > 1
            and os.environ.get("OMP_NUM_THREADS") == "1"
        ):
            # The value 1 is Ray's default. vLLM would take it for the user's choice, and each rank would load its
            # weights on one thread.
            del os.environ["OMP_NUM_THREADS"]
        if spec.device == "cpu":
            cpu_environment.prepare()
            self._forks = cpu_environment.may_fork()
        leads_a_gang = spec.rank == 0 and spec.config.parallel_size(spec.role, "data") > 1
        self._rendezvous = _reserve_port(os.environ["VLLM_HOST_IP"]) if leads_a_gang else None

    def __repr__(self) -> str:
        return self._spec.id

    async def whereabouts(self) -> Whereabouts:
        context, spec = ray.get_runtime_context(), self._spec
        ids = context.get_accelerator_ids().get(RESOURCE[spec.device], [])
        ids = sorted(ids, key=int) if spec.device == "npu" else ids  # in the order of `_VISIBLE_NPUS`
        # The actor has no device ids on a CPU, nor if the worker spans nodes, where the ranks' own actors hold them.
        devices = tuple(f"{spec.device}:{i}" for i in ids) or (spec.device,)
        rendezvous = self._rendezvous.getsockname()[:2] if self._rendezvous else None
        return Whereabouts(context.get_node_id(), os.getpid(), devices, rendezvous)

    async def obstacles(self, config: Config) -> Obstacles:
        """Tests whether Mooncake and RDMA work on this node. It skips a test if the config rules that transport out."""
        spec, transfer = self._spec, config.transfer
        if not config.prefill.replicas or transfer.backend not in ("auto", "mooncake"):
            return Obstacles(to_rdma=rdma.missing())  # no hand-off will use Mooncake, but the pools may
        try:
            await asyncio.to_thread(load_engine)
        except TransferError as error:
            return Obstacles(to_mooncake=str(error))
        if spec.device == "npu" or transfer.protocol not in ("auto", "rdma"):
            return Obstacles()
        return Obstacles(to_rdma=await asyncio.to_thread(rdma.trial, os.environ["VLLM_HOST_IP"], spec.device))

    async def open_trial(self) -> TrialSource | None:
        """Opens this worker's end of a timed RDMA read between two workers.

        Returns None if that fails, for example because a serving engine has taken all the memory.
        """
        try:
            return await self._trial.open(os.environ["VLLM_HOST_IP"], self._spec.device, "rdma")
        except TransferError as error:
            logger.warning("No read between two workers is timed: %s", error)
            return None

    async def read_in_trial(self, source: TrialSource) -> tuple[TimedRead, TimedRead]:
        return await self._trial.read(source)

    async def close_trial(self) -> None:
        await self._trial.close()

    async def configure(self, choice: Choice, rendezvous: tuple[str, int] | None = None) -> Configured | None:
        """Starts the server and checks the engine's arguments, without loading weights.

        Returns None if the model needs no worker of this role. A fleet that has taken over calls this and `load` again,
        and then gets the first call's result.
        """
        self._configuring = self._configuring or asyncio.create_task(self._configure(choice, rendezvous))
        return await asyncio.shield(self._configuring)

    async def _configure(self, choice: Choice, rendezvous: tuple[str, int] | None) -> Configured | None:
        args = (self._spec, os.getpid())
        await self._call(asyncio.to_thread, self._check_vllm)
        self._files = await self._call(asyncio.to_thread, model_files.read, self._spec.config)
        if self._forks:
            title, preload = f"ray-epd::{self._spec.id}", forked_server.ENGINE_MODULES
            stand_in = await asyncio.to_thread(forked_server.start, _SERVER_CLASS, args, title, preload)
            self._server = cast("WorkerServer", stand_in)
        else:
            server_class = await asyncio.to_thread(pkgutil.resolve_name, _SERVER_CLASS)
            self._server = server_class(*args)
        configured = await self._call(self._server.configure, choice, rendezvous)
        if configured is None:
            return None
        return replace(configured, files=model_files.with_commit(self._files, self._spec.config, configured.commit))

    def _check_vllm(self) -> None:
        """Checks this node's install before vLLM is imported, since an import error would not name the cause."""
        config = self._spec.config
        config.require_same_vllm()
        check_libraries(allow_untested_vllm=config.allow_untested_vllm)

    async def files_written(self) -> str:
        return await asyncio.to_thread(model_files.written, self._spec.config)

    async def load(self, weights: str) -> Started:
        """Starts the engine, and returns once it can take jobs.

        `weights` is the fleet's digest of the model's files, which becomes part of every key in a pool.
        """
        self._loading = self._loading or asyncio.create_task(self._load(weights))
        return await asyncio.shield(self._loading)

    async def _load(self, weights: str) -> Started:
        log = EngineLog()
        try:
            started = await self._call(self._server.load, weights)
        except forked_server.ServerDiedError as error:  # it could send no exception, so only the log can say why
            cause = self._spec.without_secrets(log.first_error() or str(error))
            raise DeploymentError(f"the engine did not start: {cause}") from None
        except DeploymentError as error:
            raise DeploymentError(f"the engine did not start: {error}") from None
        if await self.files_written() != self._files.written:
            raise DeploymentError(f"the files of '{self._spec.config.model}' were written to while it loaded them")
        return started

    async def probe(self, prefill: m.Address, measuring_tokens: int) -> None:
        """Raises unless that prefill worker's KV layout fits this worker's, and a short prompt's KV arrives here.

        On a GPU or NPU, prompts of up to `measuring_tokens` follow, to measure speeds. On a CPU they are skipped, since
        they would delay the start by many seconds.
        """
        await self._call(self._server.probe, prefill, 0 if self._spec.device == "cpu" else measuring_tokens)

    async def probe_media(self, sample: MediaSample | None) -> MediaSample | None:
        """Checks that the engine can handle media, and raises DeploymentError if not.

        `sample` is another worker's embedding of a test item, which this engine must load. If there is none, or it
        exceeds the engine's limits, the engine encodes a test item itself. Returns the new sample, if it made one.
        """
        try:
            return await self._call(self._server.probe_media, sample)
        except DeploymentError as error:
            what = "load an embedding" if sample else "encode a test image or audio clip"
            raise DeploymentError(f"it cannot {what}: {error}") from None

    async def relabel(self, role: Role) -> None:
        """Tells the worker of its new role. Prefill and decode run the same engine, so only CPU niceness changes."""
        await self._call(self._server.take_priority, role)

    async def add_lora(self, adapter: m.Adapter) -> m.Adapter:
        """Loads and tests a LoRA, and returns it with its id, a hash of its name and files.

        If `adapter` already has an id, the files must match that id.
        """
        return await self._call(self._server.add_lora, adapter)

    async def remove_lora(self, name: str) -> None:
        await self._call(self._server.remove_lora, name)

    async def _call(self, method: Callable[..., Awaitable[_T]], *args: Any) -> _T:
        """Calls a method of the server once earlier calls have ended. Every failure is raised as a DeploymentError."""
        async with self._one_call_at_a_time:
            try:
                return await method(*args)
            except forked_server.ServerDiedError:
                raise
            except DeploymentError as error:
                raise DeploymentError(self._spec.without_secrets(str(error))) from None
            except Exception as error:
                logger.exception("%s failed", getattr(method, "__name__", method))
                raise DeploymentError(self._spec.without_secrets(repr(error))) from None


def _reserve_port(host: str) -> socket.socket:
    """Binds a free port without listening on it.

    The kernel then gives the port to nobody else, such as another gang on this node, and yet lets vLLM listen on it.
    """
    reserved = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind((host, 0))
    return reserved


# One class for each role, so that the Ray dashboard tells them apart.
class EncoderWorker(Worker):
    pass


class PrefillWorker(Worker):
    pass


class DecodeWorker(Worker):
    pass


WORKERS: dict[Role, type[Worker]] = {"encoder": EncoderWorker, "prefill": PrefillWorker, "decode": DecodeWorker}
