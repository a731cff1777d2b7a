"""Drives one vLLM engine through vLLM's own client."""

import os
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, nullcontext
from copy import copy
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import msgspec
import numpy as np
from msgspec.structs import asdict
from prometheus_client import REGISTRY
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreEventType, EngineCoreOutput, EngineCoreOutputs, EngineCoreRequest, FinishReason
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.executor import Executor
from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.serial_utils import MsgpackDecoder

from ray_epd.actors import metrics
from ray_epd.actors.engine import scheduler_limits, step_outputs
from ray_epd.actors.engine.config import EngineConfig
from ray_epd.actors.engine.encoding import encode
from ray_epd.actors.engine.failure_diagnosis import FailureDiagnosis
from ray_epd.actors.engine.handoff import Handoff
from ray_epd.actors.weights.adapters import HeldAdapters
from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.plugin_params import GANG_GAP, ECParams, KVParams, PrefixParams, Timing
from ray_epd.connectors.plugins import rank_plugin, scheduler_plugin
from ray_epd.connectors.records import EngineFacts, Family
from ray_epd.connectors.rpc.wire import CallError, Inbox
from ray_epd.connectors.upstream import vllm_version

_PRIORITY_STEP_S = 60  # in the engine's own queue, waiting this long is worth one level of priority
_PRIORITY_STEPS = 5  # priorities are clamped to plus or minus this
_NOTABLE_WAIT_S = 0.005


@dataclass
class _Running:
    """A job whose request is in the engine."""

    job: m.Job
    tokens: int  # of a prefill job's prompt; 0 for other jobs
    steps: Inbox
    has_output: bool = False


class VllmEngine:
    def __init__(self, config: EngineConfig, handoff: Handoff, timing: Timing) -> None:
        """Blocks until the weights are loaded."""
        self._config, self._handoff, self._address = config.vllm, handoff, timing.worker
        self._shares_prefixes, parallel = config.shares_prefixes, config.vllm.parallel_config
        self._gang_rank = parallel.data_parallel_rank if parallel.data_parallel_size > 1 else None
        scheduler_plugin.install(config.vllm, timing)
        rank_plugin.install(config.vllm)
        if endpoint := config.vllm.observability_config.otlp_traces_endpoint:  # the engine's processes inherit it
            os.environ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] = endpoint
        self._client = EngineCoreClient.make_async_mp_client(config.vllm, Executor.get_class(config.vllm), True)
        self._diagnosis = FailureDiagnosis(self._client.resources.engine_manager)
        self.coordinator = self._client.resources.coordinator and self._client.resources.coordinator.proc
        self.limits = scheduler_limits.read(config.vllm)
        self.adapters = HeldAdapters(self._call_ranks, get_adapter_absolute_path)
        self._decoder = MsgpackDecoder(EngineCoreRequest)
        self._running: dict[str, _Running] = {}
        self._stats = SchedulerStats()
        self._prometheus = PrometheusStatLogger(config.vllm, list(self._client.engine_ranks_managed))
        self._prometheus.log_engine_initialized()

    async def pump(self) -> None:
        """Hands outputs to their jobs. Raises when the engine dies."""
        while True:
            step = await self._client.get_output_async()
            if step.scheduler_stats is not None:
                self._stats = step.scheduler_stats
                self._prometheus.record(step.scheduler_stats, None, engine_idx=step.engine_index)
            for index, output in enumerate(step.outputs):
                if (running := self._running.get(output.request_id)) is None:
                    continue
                if not running.has_output:
                    running.has_output = True
                    self._report_wait(running, output)
                elif step_outputs.has_only_tokens(step, index):
                    running.steps.put(m.Output([], step.timestamp, False, step.weight_version, output.new_token_ids))
                    continue
                running.steps.put(self._translate(running, step_outputs.part_of(step, index)))
                if output.finished:
                    del self._running[output.request_id]

    @asynccontextmanager
    async def run(
        self, job: m.Job, embeddings: Mapping[str, m.Extent], pages: Mapping[str, m.Extent]
    ) -> AsyncIterator[Inbox]:
        """Adds the job's request to the engine, and yields the inbox for its outputs.

        `embeddings` and `pages` are the entries of the node's pool that the caller has leased for the job. Leaving the
        block aborts an unfinished request and releases the pages that prefill holds. The caller may then end its
        leases: a rank may still be reading them, but nothing will use what it reads.
        """
        request = self._decoder.decode(job.request)
        lora = request.lora_request
        async with (
            self.adapters.using(_adapter(lora)) if lora else nullcontext(),
            self._added(job, request, embeddings, pages) as steps,
        ):
            yield steps

    @asynccontextmanager
    async def _added(
        self,
        job: m.Job,
        request: EngineCoreRequest,
        embeddings: Mapping[str, m.Extent],
        pages: Mapping[str, m.Extent],
    ) -> AsyncIterator[Inbox]:
        params: dict[str, Any] = {}
        if embeddings or job.publish or job.left_out:
            sizes = {key: extent.shape.nbytes for key, extent in embeddings.items()}
            params["ec_transfer_params"] = ECParams(sizes, tuple(job.publish), job.left_out).dump()
        holds_kv = job.stage == "prefill" and not job.is_head
        if holds_kv:
            params["kv_transfer_params"] = self._handoff.to_hold(job)
        elif job.kv:
            params["kv_transfer_params"] = self._handoff.to_load(job.kv)
        if self._shares_prefixes:
            pool = next((extent.path for extent in pages.values()), "")
            offsets = {key: page.offset for key, page in pages.items()}
            prefix = PrefixParams(job.attempt, job.boundary, pool, offsets, job.compare_bytes)
            params["kv_transfer_params"] = params.get("kv_transfer_params", {}) | prefix.dump()
        if job.gang_gap:
            params[GANG_GAP] = job.gang_gap
        if params:
            request.sampling_params.extra_args = (request.sampling_params.extra_args or {}) | params
        request.request_id, request.data_parallel_rank = job.id, None  # the proxy has chosen the rank
        if self._config.scheduler_config.policy == "fcfs":  # the scheduler plugin then orders requests by this priority
            request.priority = _engine_priority(job.urgency.priority if job.urgency else 0)
        tokens = len(request.prompt_token_ids) if job.stage == "prefill" else 0
        running = self._running[job.id] = _Running(job, tokens, Inbox())
        try:
            await self._add(copy(request))
            # Frees the pixels: the engine has a copy, and this object lives as long as the answer streams.
            request.mm_features = None
            yield running.steps
        finally:
            if self._running.pop(job.id, None):
                await self._client.abort_requests_async([job.id])
                may_be_loading_pages = pages and not running.has_output
                if embeddings or job.publish or may_be_loading_pages:
                    await self.ping()  # steps that were scheduled before the abort may still use the pool
            if holds_kv and self._handoff.needs_release:
                await self.release(job.id)

    async def release(self, job: str) -> None:
        """Frees a job's held pages, if any.

        It sends the engine a request that aborts itself, since that is vLLM's way to pass a message to a KV plugin.
        """
        params = SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": KVParams(release=job).dump()})
        request = text_request([0], params)
        request.abort_immediately = True
        await self._add(request)

    async def _add(self, request: EngineCoreRequest) -> None:
        """In a gang, the engine itself must start the wave in which it runs a request, as it does since vLLM 0.35.

        Earlier clients wake only the other ranks. If the request ends before its first step, this rank sleeps on, and
        they wait for it in a collective. An engine starts the wave itself if a request names one that is over.
        """
        if self.is_in_a_gang:
            self._client.engines_running, self._client.current_wave = True, -1
        await self._client.add_request_async(request)

    async def ping(self) -> None:
        """Returns once every rank has finished the steps that were already scheduled."""
        await self._call_ranks("get_supported_tasks")  # any cheap call will do

    async def _call_ranks(self, method: str, *args: Any) -> list[Any]:
        """Calls a method on every rank of the engine, and returns all results."""
        return list(await self._client.collective_rpc_async(method, args=args))

    def cause_of_death(self) -> str | None:
        """Names the signal, exception type or exit code that ended the engine. None unless it failed by itself."""
        return self._diagnosis.cause() if self._client.resources.engine_dead else None

    @property
    def is_in_a_gang(self) -> bool:
        return self._gang_rank is not None

    def has_lost_its_gang(self) -> bool:
        """Whether the engine has failed in a collective, which happens when another rank of its gang has failed."""
        return self.is_in_a_gang and self._diagnosis.failed_in_a_collective()

    async def supported_tasks(self) -> tuple[str, ...]:
        return tuple(await self._client.get_supported_tasks_async())

    async def nonfinite_weight(self) -> str | None:
        """The name of a loaded weight with an inf or a NaN, if there is one."""
        return next(filter(None, await self._call_ranks("epd_nonfinite_weight")), None)

    def probe_requests(self, length: int) -> tuple[m.Frames, m.Frames]:
        """Returns a prefill request and a decode request for one prompt of this length, salted to miss every cache."""
        lengths = (length if self._handoff.cuts_last_token else length - 1, length)
        prefill, decode = (text_request([1] * count, SamplingParams(max_tokens=1, temperature=0)) for count in lengths)
        prefill.cache_salt = decode.cache_salt = uuid4().hex
        return encode_request(prefill), encode_request(decode)

    def status(self) -> m.WorkerStatus:
        reported = self._stats.num_running_reqs  # as of the end of the last step
        # An engine reports nothing until its first step has ended. So count at least one job as running, unless every
        # job may still be waiting for its KV to load.
        at_least = int(any(not running.job.kv for running in self._running.values()))
        running = min(len(self._running), reported or at_least)
        blocks = (self._config.cache_config.num_gpu_blocks or 0) - 1  # one is vLLM's null block
        return m.WorkerStatus(
            running=running,
            waiting=len(self._running) - running,
            kv_blocks_held=round(self._stats.kv_cache_usage * blocks),
            kv_blocks_total=blocks,
        )

    def cache_used(self) -> float:
        return float(self._stats.kv_cache_usage)

    def facts(self) -> EngineFacts:
        model, cache = self._config.model_config, self._config.cache_config
        return EngineFacts(
            dtype=str(model.dtype).removeprefix("torch."),
            kv_dtype=cache.cache_dtype,
            quantization=model.quantization,
            block=cache.block_size,
            chunk=self._config.scheduler_config.max_num_batched_tokens,
            max_model_len=model.max_model_len,
            caches_prefixes=bool(cache.enable_prefix_caching),
        )

    def metrics(self) -> list[Family]:
        return metrics.collect(REGISTRY, metrics.OF_ENGINES.match)

    def _report_wait(self, running: _Running, first: EngineCoreOutput) -> None:
        """Tells the job how long it waited in the engine's own queue, including the time to load its KV."""
        times = {event.type: event.timestamp for event in reversed(first.events or ())}
        queued, scheduled = times.get(EngineCoreEventType.QUEUED), times.get(EngineCoreEventType.SCHEDULED)
        if running.job.urgency and queued and scheduled and scheduled - queued > _NOTABLE_WAIT_S:
            running.steps.put(m.Waited(scheduled - queued))

    def _translate(
        self, running: _Running, part: EngineCoreOutputs
    ) -> m.Output | m.Prefilled | m.NeedsPixels | CallError:
        """Returns the job's reply for its part of a step. May first put a report of loaded KV into the job's inbox."""
        (output,) = part.outputs
        job, stats = running.job, output.prefill_stats
        # The error is taken to mean that the left-out pixels were needed. Any other cause will show in the next
        # attempt.
        if output.finish_reason == FinishReason.ERROR and job.left_out:
            return m.NeedsPixels()
        if output.finish_reason == FinishReason.ERROR and (job.stage != "decode" or self._lost_load(job, output)):
            return CallError(f"the engine failed the {job.stage} job")
        if job.stage == "prefill":
            return self._prefilled(running, output)
        external_tokens = stats.num_external_cached_tokens if stats else 0
        if job.kv and external_tokens and (loaded := self._handoff.loaded(job, external_tokens)):
            running.steps.put(loaded)
        return m.Output(encode(part), part.timestamp, output.finished, part.weight_version)

    def _prefilled(self, running: _Running, output: EngineCoreOutput) -> m.Prefilled | CallError:
        where = m.PendingKV(worker=self._address, job=running.job.id, tokens=running.tokens)
        kv: m.Prefilled | None
        if running.job.is_head:
            kv = m.HeldKV(**asdict(where), tables=())
        elif (kv := self._handoff.held(where, output.kv_transfer_params, self._gang_rank)) is None:
            return CallError(f"prefill ended with '{output.finish_reason}' and left no KV")
        cached, added = output.prefill_stats.num_cached_tokens, output.prefill_stats.num_cache_creation_tokens
        return msgspec.structs.replace(kv, cached_tokens=cached, cacheable_tokens=cached + added)

    def _lost_load(self, job: m.Job, failed: EngineCoreOutput) -> bool:
        """Whether a decode request may have failed because its KV did not arrive, so that the proxy should try again.

        That happens only under the `fail` policy. Under `recompute`, the engine computes what it could not load.
        """
        transfer = self._config.kv_transfer_config
        loads = job.kv is not None or bool(job.pages)
        return loads and transfer.kv_load_failure_policy == "fail" and not vllm_version.blames_request(failed)


def _engine_priority(priority: int) -> int:
    """Returns vLLM's priority for a request: the current time in microseconds, shifted by the request's `priority`.

    It decides the order of the engine's own queue when the engine is full.
    """
    steps = max(-_PRIORITY_STEPS, min(priority, _PRIORITY_STEPS))
    return int((time.monotonic() + steps * _PRIORITY_STEP_S) * 1e6)


def lora_request(adapter: m.Adapter) -> LoRARequest:
    return LoRARequest(
        lora_name=adapter.name,
        lora_int_id=adapter.id,
        lora_path=adapter.path,
        base_model_name=adapter.base_model_name,
        is_3d_lora_weight=adapter.is_3d,
    )


def _adapter(lora: LoRARequest) -> m.Adapter:
    return m.Adapter(
        name=lora.lora_name, path=lora.lora_path, base="", id=lora.lora_int_id, is_3d=lora.is_3d_lora_weight
    )


def encode_request(request: EngineCoreRequest) -> m.Frames:
    """Encodes a request in the form that vLLM's decoder of EngineCoreRequest takes."""
    if vllm_version.PACKS_PROMPTS and request.prompt_token_ids is not None:
        request = msgspec.structs.replace(request, prompt_token_ids=np.array(request.prompt_token_ids, np.int32))
    return encode(request)


def text_request(tokens: list[int], params: SamplingParams) -> EngineCoreRequest:
    """A request of the worker's own, with no media and no LoRA."""
    unset = dict.fromkeys(("mm_features", "pooling_params", "lora_request", "cache_salt", "data_parallel_rank"))
    return EngineCoreRequest(
        request_id=uuid4().hex, prompt_token_ids=tokens, sampling_params=params, arrival_time=time.time(), **unset
    )
