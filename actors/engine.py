"""Drives one vLLM engine, or one data-parallel group of them, through vLLM's own client."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any
from uuid import uuid4

from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.executor import Executor
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from ray_epd.actors.engine_config import EngineConfig
from ray_epd.connectors import messages as m
from ray_epd.connectors.plugin_params import ECParams, KVParams, KVResult
from ray_epd.connectors.wire import CallError


class VllmEngine:
    def __init__(self, config: EngineConfig, address: m.Address) -> None:
        """Blocks until the weights are loaded."""
        self._config = config.vllm
        self._address = address
        self._client = EngineCoreClient.make_async_mp_client(config.vllm, Executor.get_class(config.vllm), True)
        self._decoder = MsgpackDecoder(EngineCoreRequest)
        self._encoder = MsgpackEncoder()
        self._running: dict[str, tuple[m.Job, int, int, asyncio.Queue[m.Output | m.HeldKV | CallError]]] = {}
        self._jobs = Counter(dict.fromkeys(self._client.engine_ranks_managed, 0))
        self._stats: dict[int, Any] = {}

    async def pump(self) -> None:
        """Hands outputs to their jobs. Raises when the engine dies."""
        while True:
            step = await self._client.get_output_async()
            if step.scheduler_stats is not None:
                self._stats[step.engine_index] = step.scheduler_stats
            for output in step.outputs:
                if running := self._running.get(output.request_id):
                    job, engine, tokens, queue = running
                    queue.put_nowait(self._translate(job, engine, tokens, output, step.timestamp))
                    if output.finished:
                        del self._running[job.id]

    @asynccontextmanager
    async def run(
        self, job: m.Job, embeddings: Mapping[str, m.Extent]
    ) -> AsyncIterator[asyncio.Queue[m.Output | m.HeldKV | CallError]]:
        """On leaving, the request is gone, its held pages are released, and no rank will read `embeddings` again."""
        request = self._decoder.decode(job.request)
        engine = request.data_parallel_rank
        if engine not in self._jobs:
            engine = min(self._jobs, key=self._jobs.__getitem__)
        params = {}
        if embeddings:
            params["ec_transfer_params"] = ECParams(dict(embeddings)).dump()
        if job.stage == "prefill" or job.kv:
            params["kv_transfer_params"] = KVParams(hold=job.stage == "prefill", source=job.kv).dump()
        if params:
            request.sampling_params.extra_args = (request.sampling_params.extra_args or {}) | params
        request.request_id, request.data_parallel_rank = job.id, engine
        queue: asyncio.Queue[m.Output | m.HeldKV | CallError] = asyncio.Queue()
        self._running[job.id] = (job, engine, len(request.prompt_token_ids or ()), queue)
        self._jobs[engine] += 1
        try:
            await self._client.add_request_async(request)
            yield queue
        finally:
            self._jobs[engine] -= 1
            if self._running.pop(job.id, None):
                await self._client.abort_requests_async([job.id])
                if embeddings or job.publish:
                    await self.ping()
            if job.stage == "prefill":
                await self.release(job.id, engine)

    async def release(self, job: str, engine: int) -> None:
        """Frees a job's held pages, if any. A request that aborts itself is vLLM's way to reach a connector."""
        params = SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": KVParams(release=job).dump()})
        request = _request([0], params)
        request.data_parallel_rank, request.abort_immediately = engine, True
        await self._client.add_request_async(request)

    async def ping(self) -> None:
        """Returns once every rank has finished the steps that were already scheduled."""
        await self._client.collective_rpc_async("check_health")

    async def supported_tasks(self) -> tuple[str, ...]:
        return tuple(await self._client.get_supported_tasks_async())

    async def add_lora(self, lora: Any) -> None:
        await self._client.add_lora_async(lora)

    def probe_requests(self) -> tuple[m.Frames, m.Frames]:
        """A short prompt that no cache has, as prefill and as decode see it."""
        prefill, decode = (_request([1] * tokens, SamplingParams(max_tokens=1, temperature=0)) for tokens in (3, 4))
        prefill.cache_salt = decode.cache_salt = uuid4().hex
        return self._frames(prefill), self._frames(decode)

    def status(self) -> m.WorkerStatus:
        running = min(len(self._running), sum(stats.num_running_reqs for stats in self._stats.values()))
        blocks = (self._config.cache_config.num_gpu_blocks or 0) // len(self._jobs) - 1  # one is vLLM's null block
        held = sum(round(stats.kv_cache_usage * blocks) for stats in self._stats.values())
        return m.WorkerStatus(running, len(self._running) - running, held)

    def _translate(
        self, job: m.Job, engine: int, tokens: int, output: EngineCoreOutput, timestamp: float
    ) -> m.Output | m.HeldKV | CallError:
        if job.stage != "decode" and output.finish_reason == FinishReason.ERROR:
            return CallError(f"the engine failed the {job.stage} job")
        if job.stage != "prefill":
            return m.Output(self._frames(output), timestamp, output.finished)
        if output.kv_transfer_params is None:
            return CallError(f"prefill ended with '{output.finish_reason}' and left no KV")
        cached, created = output.prefill_stats.num_cached_tokens, output.prefill_stats.num_cache_creation_tokens
        tables = KVResult.load(output.kv_transfer_params).tables
        return m.HeldKV(self._address, job.id, engine, tokens, tables, cached, cached + created)

    def _frames(self, value: object) -> m.Frames:
        return list(self._encoder.encode(value))


def _request(tokens: list[int], params: SamplingParams) -> EngineCoreRequest:
    return EngineCoreRequest(uuid4().hex, tokens, None, params, None, time.time(), None, None, None)
