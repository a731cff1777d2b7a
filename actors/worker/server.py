"""A worker's server: it starts the engine, takes jobs for it, and ends the process if the engine fails.

The worker's actor (`actor.py`) calls its public methods, one at a time.
"""

import asyncio
import fcntl
import logging
import os
import tempfile
from collections.abc import Coroutine
from contextlib import ExitStack, suppress
from functools import partial
from math import inf
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import psutil

from ray_epd.actors import garbage
from ray_epd.actors.cpu import cores
from ray_epd.actors.cpu import environment as cpu_environment
from ray_epd.actors.engine import config as engine_config
from ray_epd.actors.engine import handoff, resource_tracker
from ray_epd.actors.engine.client import VllmEngine
from ray_epd.actors.engine.failure_diagnosis import EngineLog, root_cause
from ray_epd.actors.media.preprocessing import Preprocessing
from ray_epd.actors.media.processes import Processes
from ray_epd.actors.transport_choice import Choice
from ray_epd.actors.worker import probe
from ray_epd.actors.worker.jobs import Jobs
from ray_epd.actors.worker.spec import ENGINE_DIED, LOST_A_RANK, Configured, MediaSample, Started, WorkerSpec
from ray_epd.actors.worker.suspect_tracker import SuspectTracker
from ray_epd.actors.worker.watchdog import StuckError, watch_processes, watch_steps
from ray_epd.configs import digests
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import Role
from ray_epd.connectors import messages as m
from ray_epd.connectors.device import mps
from ray_epd.connectors.messages.fleet import Sharing
from ray_epd.connectors.messages.plugin_params import Settings, Timing
from ray_epd.connectors.rpc.wire import Caller, CallError, listen
from ray_epd.connectors.transports import collectives

logger = logging.getLogger(__name__)

_T = TypeVar("_T")
_CRASH_REPORT_S = 0.02  # time for the crash report to be sent to the control plane before the process exits


class WorkerServer:
    def __init__(self, spec: WorkerSpec, actor_pid: int) -> None:
        resource_tracker.start_apart()
        self._spec, self._actor = spec, psutil.Process(actor_pid)
        self._forked = actor_pid != os.getpid()
        self._exiting: asyncio.Task[NoReturn] | None = None

    async def configure(self, choice: Choice, rendezvous: tuple[str, int] | None) -> Configured | None:
        """Opens the socket for jobs and builds vLLM's config, without loading weights.

        Returns None if the model needs no worker of this role. `rendezvous` is the host and port of its gang's rank 0.
        """
        spec, transfer, host = self._spec, self._spec.config.transfer, os.environ["VLLM_HOST_IP"]
        backend = choice.backend
        self._jobs = Jobs(
            prefetch=backend == "p2p" and transfer.mode != "get", spans_nodes=spec.config.spans_nodes(spec.role)
        )
        self._crash_report: asyncio.Future[m.Crashed] = asyncio.get_running_loop().create_future()
        self._suspect_tracker = SuspectTracker(self._jobs.handle, self._finish_steps)
        self._jobs.admit = self._suspect_tracker.admit
        self._address = await listen(host, self._handle)
        settings = Settings(
            worker=self._address,
            backend=backend,
            protocol=choice.protocol,
            mode=transfer.mode,
            buffer_size=transfer.buffer_size,
        )
        if backend == "p2p" and spec.role != "encoder" and spec.config.prefill.replicas:
            os.environ.update(collectives.engine_environment(spec.device))
        self._handoff = handoff.create(spec.config, spec.role, spec.id, settings)
        build = partial(engine_config.build, spec.pinned_config, spec.role, spec.device, settings, self._handoff)
        gang = engine_config.GangRank(spec.rank, *rendezvous or ())
        config = await asyncio.to_thread(build, spec.index, spec.checks_adapters, gang)
        if config is None:
            return None
        self._config = config
        model = config.vllm.model_config
        commit = getattr(model.revision, "resolved", None)
        return Configured(str(model.dtype), config.pickled(), commit, is_moe=bool(model.is_moe))

    async def load(self, weights: str) -> Started:
        """Starts the engine. If that fails, raises a DeploymentError whose text is the root cause.

        The cause is looked for in the log first, because for an error in the engine's own processes vLLM raises only
        "see above" here.
        """
        self._jobs.prefixes.values = digests.kv_values(self._spec.config, self._spec.role) + weights
        self._jobs.embeddings.weights = weights
        log = EngineLog()
        try:
            return await self._load()
        except probe.NotFiniteError:
            raise
        except Exception as error:
            cause = log.first_error() or root_cause(error) or repr(error)
            logger.exception("load failed")
            raise DeploymentError(cause) from None

    async def _load(self) -> Started:
        sharing = await asyncio.to_thread(self._share_device)
        preprocessors = self._add_preprocessors()
        # A forked engine would inherit a preprocessor's lifeline, so there the two cannot start at the same time.
        starting = asyncio.create_task(self._start_early(None if self._forked else preprocessors))
        engine = await asyncio.to_thread(self._start_engine)
        await (self._start_early(preprocessors) if self._forked else starting)
        # Only after loading, or engines with a higher niceness would get little CPU time until the others had loaded.
        await self.take_priority(self._spec.role)
        self._jobs.engine = self._engine = engine
        vital = (engine.pump(), watch_processes(self._actor, engine.coordinator), watch_steps(engine.ping))
        self._vital = list(map(asyncio.create_task, vital))  # each ends only by raising, when the engine has failed
        for task in self._vital:
            task.add_done_callback(self._exit)
        config = self._config.vllm
        block = config.cache_config.block_size * config.parallel_config.decode_context_parallel_size
        kv_tokens = (config.cache_config.num_gpu_blocks or 0) * block
        if self._spec.device != "cpu":
            self._jobs.step_tokens = config.scheduler_config.max_num_batched_tokens
        self._jobs.kv_tokens, self._jobs.admission.most_held = kv_tokens or inf, kv_tokens // 2
        self._jobs.admission.lanes = config.parallel_config.pipeline_parallel_size
        tasks = await engine.supported_tasks()
        await self._surviving(probe.check_weights(engine, generates=self._spec.role != "encoder"))
        if config.parallel_config.data_parallel_size > 1:
            if self._spec.rank == 0 and self._spec.device != "cpu":  # a CPU would take many seconds
                await self._surviving(probe.measure_alone(engine))
            self._jobs.meter.join_gang(self._spec.rank)
        self._collecting = asyncio.create_task(garbage.collect())
        return Started(
            address=self._address,
            kv_tokens=kv_tokens,
            cache=self._jobs.prefixes.spec,
            tasks=tasks,
            takes_media=config.ec_transfer_config is not None,
            limits=engine.limits,
            sharing=sharing,
        )

    def _add_preprocessors(self) -> Processes | None:
        if self._config.vllm.ec_transfer_config is None:  # the model takes no media
            return None
        most_bytes = self._spec.config.limits.memory
        preprocessors = Processes(self._config, self._spec.id, most_bytes)
        self._jobs.preprocessing = Preprocessing(preprocessors, self._jobs.meter, most_bytes)
        return preprocessors

    async def _start_early(self, preprocessors: Processes | None) -> None:
        """Starts a preprocessor, so that no request waits for that. On a CPU, only the role that encodes gets one."""
        spec = self._spec
        if preprocessors and (spec.device != "cpu" or spec.role == "encoder" or not spec.config.encoder.replicas):
            await preprocessors.start()

    @property
    def _shares_a_device(self) -> bool:
        """Whether it has only a fraction of a GPU or NPU."""
        return self._spec.device != "cpu" and self._spec.config.role(self._spec.role).device_fraction < 1

    @property
    def _has_bounded_memory(self) -> bool:
        return self._shares_a_device and self._spec.role == "encoder"

    def _share_device(self) -> Sharing | None:
        if not self._shares_a_device:
            return None
        return "mps" if self._spec.device == "cuda" and mps.join() else "turns"

    async def take_priority(self, role: Role) -> None:
        """On a CPU, gives the engine the niceness of that role. On other devices it does nothing."""
        if self._spec.device == "cpu":
            cores.set_niceness(role)

    def _start_engine(self) -> VllmEngine:
        if self._spec.device == "cpu":
            cores.set_threads(self._spec.threads, self._forked)
        if self._forked:
            cpu_environment.fork_engine()
        timing = self._timing()
        with ExitStack() as loading:
            if self._shares_a_device:
                # Engines on one device load one at a time. vLLM sizes its cache by how the device's free memory
                # changes, and would count another engine's weights as its own.
                fcntl.flock(loading.enter_context(Path(f"{timing.neighbours}.loading").open("a")), fcntl.LOCK_EX)
            return VllmEngine(self._config, self._handoff, timing)

    def _timing(self) -> Timing:
        """Returns the scheduler plugin's settings for sharing a device or cores with other engines.

        The engines of a gang step together, so none of them may delay a step. The number of threads can change only in
        an engine with a single rank, since only that rank runs in its scheduler's process.
        """
        spec, config = self._spec, self._spec.config
        if spec.device != "cpu" and not self._shares_a_device:
            return Timing(self._address)
        device = os.environ.get("CUDA_VISIBLE_DEVICES" if spec.device == "cuda" else "ASCEND_RT_VISIBLE_DEVICES", "")
        name = f"ray-epd-{os.geteuid()}-{spec.device}{'' if spec.device == 'cpu' else device}"
        threads_move = (
            spec.device == "cpu" and config.engine_ranks(spec.role) == 1 and cpu_environment.threads_are_free()
        )
        return Timing(
            self._address,
            neighbours=str(Path(tempfile.gettempdir(), name)),
            may_pace=self._config.vllm.parallel_config.data_parallel_size == 1,
            most_threads=cores.available(spec.cores) if threads_move else 0,
        )

    async def _handle(self, message: m.Message, caller: Caller) -> m.Message | None:
        if isinstance(message, m.AwaitDeath):
            return await asyncio.shield(self._crash_report)
        return await self._suspect_tracker.handle(message, caller)

    async def _finish_steps(self) -> None:
        await self._engine.ping()

    def _exit(self, vital: asyncio.Task[Any]) -> None:
        if vital.cancelled():  # the event loop is closing, and the engine has not failed
            return
        self._exiting = self._exiting or asyncio.create_task(self._report_crash_and_exit(vital.exception()))

    async def _report_crash_and_exit(self, error: BaseException | None) -> NoReturn:
        """Ends this process and the engine's. If a request may be to blame, the jobs' proxies are told first."""
        try:
            cause = str(error) if isinstance(error, StuckError) else self._engine.cause_of_death()
            logger.error("%s exits, because its engine has failed: %s", self._spec.id, cause or repr(error))
            told = f"its engine crashed ({cause})" if cause else f"its engine was killed or stopped ({error})"
            if self._engine.has_lost_its_gang():  # no request on this worker is to blame
                cause, told = None, LOST_A_RANK
            elif isinstance(error, StuckError) and self._engine.is_in_a_gang:  # every rank is stuck, whichever hangs
                cause = None
            self._crash_report.set_result(m.Crashed(cause=self._spec.without_secrets(told)))
            await (self._suspect_tracker.report_crash(cause) if cause else asyncio.sleep(_CRASH_REPORT_S))
        finally:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            os._exit(1)

    async def probe(self, prefill: m.Address, measuring_tokens: int) -> None:
        await probe.move_kv(self._engine, self._jobs.ranks, prefill, self._address, measuring_tokens)

    async def probe_media(self, sample: MediaSample | None) -> MediaSample | None:
        """Has the engine load `sample`, another worker's embedding of a test item.

        Given no sample, the engine encodes a test item itself, and that sample is returned. The log is read for the
        cause of a failure, since vLLM passes on no exception from the engine's processes.
        """
        log = EngineLog()
        try:
            return await self._surviving(self._try_media(sample))
        except (DeploymentError, CallError) as error:
            problem, cause = str(error), log.first_error()
        except Exception as error:
            problem, cause = repr(error), log.first_error() or root_cause(error)
            logger.exception("probe_media failed")
        remedy = "; if it lacks memory, raise `encoder.device_fraction`" if self._has_bounded_memory else ""
        raise DeploymentError((f"{problem} ({cause})" if cause else problem) + remedy)

    async def _surviving(self, test: Coroutine[Any, Any, _T]) -> _T:
        """Runs a start-up test and returns its result. Raises DeploymentError if the engine dies during the test.

        This process then stays alive to report the error, and the control plane removes the worker.
        """
        for task in self._vital:
            task.remove_done_callback(self._exit)
        trial = asyncio.create_task(test)
        await asyncio.wait([trial, *self._vital], return_when=asyncio.FIRST_COMPLETED)
        if not trial.done():
            trial.cancel()
            raise DeploymentError(ENGINE_DIED)
        for task in self._vital:
            task.add_done_callback(self._exit)
        return trial.result()

    async def _try_media(self, sample: MediaSample | None) -> MediaSample | None:
        """Loads the sample if it is within the engine's limits. Otherwise the engine encodes an item of its own."""
        model = self._config.vllm.model_config
        if sample is not None and not self._engine.limits.obstacle(sample.tokens, 0, [sample.item]):
            await probe.load(self._engine, self._jobs.embeddings, sample)
            return None
        # The rank that would export the embedding may be on another node, from which it cannot write to our memory.
        if self._spec.config.spans_nodes(self._spec.role):
            return None
        # vLLM itself tries the largest item only on an engine that has a KV cache, and an encoder has none.
        if self._has_bounded_memory:
            await probe.encode_largest(self._engine, self._jobs.ranks, model)
        return await probe.encode(self._engine, self._jobs.ranks, model)

    async def add_lora(self, adapter: m.Adapter) -> m.Adapter:
        if self._config.vllm.lora_config is None and self._spec.role == "encoder":  # no LoRA applies to the tower
            return adapter
        generates = self._spec.role != "encoder"
        return await self._engine.adapters.add(adapter, partial(probe.check_adapter, self._engine, generates=generates))

    async def remove_lora(self, name: str) -> None:
        self._engine.adapters.unlist(name)
