"""vLLM 0.36's worker for an emulated device. It has no weights, and every token that it samples is the same.

As on a GPU, `execute_model` only launches a step. Its output is ready when the device is done, and meanwhile the engine
schedules the next one. The connectors' hooks are called through vLLM's own adapters for its GPU runner.
"""

import os
import random
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import ec_transfer, kv_transfer, parallel_state
from vllm.distributed.ec_transfer.ec_connector import encoder_output_width
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, get_kv_quant_mode
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.gpu import ec_connector, kv_connector
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from benchmarks.emulated import device, links, settings  # noqa: F401 (importing `links` installs it)
from benchmarks.emulated.true_times import TrueTimes
from ray_epd.app.planner.roofline import MEMORY_UTILIZATION, RESERVED_BYTES
from ray_epd.connectors.step_time import Work
from ray_epd.connectors.upstream.entries import Patch

TOKEN = 700
_JITTER = 0.03  # the standard deviation of a step's time, as a share of it


@dataclass
class _Request:
    known: int  # tokens: the prompt, and after a preemption the answer so far
    media: list


class _Output(AsyncModelRunnerOutput):
    def __init__(self, output, ready_at, add_finished_loads):
        self._output, self._ready_at, self._add_finished_loads = output, ready_at, add_finished_loads

    def get_output(self):
        device.sleep_until(self._ready_at)
        if self._add_finished_loads:
            self._add_finished_loads(self._output)
        return self._output

    def get_kv_connector_output(self):
        return self.get_output().kv_connector_output


class EmulatedRank(WorkerBase):
    def init_device(self):
        parallel, model, emulation = self.parallel_config, self.model_config, settings.current()
        with set_current_vllm_config(self.vllm_config):
            parallel_state.init_distributed_environment(
                parallel.world_size, self.rank, self.distributed_init_method, self.local_rank, "gloo"
            )
            parallel_state.ensure_model_parallel_initialized(
                parallel.tensor_parallel_size, parallel.pipeline_parallel_size
            )
        engine = {
            "tensor_parallel_size": parallel.tensor_parallel_size,
            "data_parallel_size": parallel.data_parallel_size,
            "enable_expert_parallel": parallel.enable_expert_parallel,
            "all2all_backend": parallel.all2all_backend,
            "quantization": model.quantization,
            "kv_cache_dtype": self.cache_config.cache_dtype,
            "hf_overrides": model.hf_overrides,
        }
        self._times = TrueTimes(emulation, model.model, {key: value for key, value in engine.items() if value})
        self._refuse_what_is_not_emulated()
        name = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[self.local_rank]
        self.device, self._stream = torch.device("meta"), device.install(emulation.folder, name, self._times)
        self._stages, self._random = parallel_state.get_pp_group(), random.Random(name)
        self._requests, self._embeddings = {}, {}
        self._batches = Path(emulation.folder, f"{name}.batches")  # the images in each, for tests
        ec_transfer.ensure_ec_transfer_initialized(self.vllm_config)
        self._kv, self._ec = kv_connector.NO_OP_KV_CONNECTOR, ec_connector.NO_OP_EC_CONNECTOR
        if ec_transfer.has_ec_transfer():
            self._ec = ec_connector.ActiveECConnector(self.vllm_config, self._embeddings)

    def _refuse_what_is_not_emulated(self):
        model, parallel = self._times.model, self.parallel_config
        lacking = {
            "MLA, sliding windows or recurrent layers": not model.has_plain_attention,
            "context parallelism": parallel.decode_context_parallel_size > 1,
            "a gang of pipelines": min(parallel.data_parallel_size, parallel.pipeline_parallel_size) > 1,
            "LoRAs": self.lora_config,
            "speculative decoding": self.speculative_config,
        }
        if names := [name for name, is_wanted in lacking.items() if is_wanted]:
            raise ValueError(f"emulated devices cannot run {'; '.join(names)}")

    def load_model(self, **_):
        """There is nothing to load."""

    def get_model(self):
        return torch.nn.Module()

    def get_supported_tasks(self):
        return ("generate",)

    def get_supported_kv_cache_layouts(self):
        return ["LBNHC", "LBHNC"]  # as FlashAttention

    def get_kv_cache_layer_configs(self):
        if self.vllm_config.is_mm_encoder_only:
            return {}
        model, cache = self.model_config, self.cache_config
        spec = AttentionSpec(
            block_size=cache.block_size,
            num_kv_heads=model.get_num_kv_heads(self.parallel_config),
            head_size=model.get_head_size(),
            dtype=torch.uint8 if "8" in cache.cache_dtype else model.dtype,
            kv_quant_mode=get_kv_quant_mode("fp8" if "8" in cache.cache_dtype else "auto"),
        )
        layers = range(*model.get_layers_start_end_indices(self.parallel_config))
        return {f"model.layers.{layer}.self_attn.attn": FullAttentionManager.layer_config(spec) for layer in layers}

    def determine_available_memory(self):
        cache, total = self.cache_config, self._times.accelerator.memory_gib * 2**30
        weights = self._times.weight_bytes() / self.parallel_config.world_size
        free = (cache.gpu_memory_utilization or MEMORY_UTILIZATION) * total - weights - RESERVED_BYTES
        return cache.kv_cache_memory_bytes or int(free)

    def initialize_from_config(self, kv_cache_config):
        cache = self.cache_config
        cache.num_gpu_blocks, cache.hash_block_size = kv_cache_config.num_blocks, kv_cache_config.hash_block_size
        cache.cache_hit_alignment_tokens = kv_cache_config.cache_hit_alignment_tokens
        kv_transfer.ensure_kv_transfer_initialized(self.vllm_config, kv_cache_config)
        caches = allocate_kv_cache(kv_cache_config, self.device, cache.get_resolved_kv_cache_layout())
        self._kv = kv_connector.get_kv_connector(self.vllm_config, kv_cache_config, caches, output_copy_stream=None)

    def get_kv_connector_handshake_metadata(self):
        """Ours have none."""

    def compile_or_warm_up_model(self):
        return CompilationTimes(0.0, 0.0)

    def execute_model(self, step):
        self._kv.handle_preemptions(step)
        for name in step.finished_req_ids:
            self._requests.pop(name, None)
        for key in step.free_encoder_mm_hashes:
            self._embeddings.pop(key, None)
        for new in step.scheduled_new_reqs:
            self._requests[new.req_id] = _Request(len(new.prefill_token_ids), new.mm_features)
        if not step.total_num_scheduled_tokens:
            moved = self._ec.no_forward(step).ec_connector_output
            return ModelRunnerOutput.with_ec_conn_output(self._kv.no_forward(step), moved)

        names = list(step.num_scheduled_tokens)
        output = ModelRunnerOutput(names, [[] for _ in names])
        with self._ec.maybe_get_output(step) as output.ec_connector_output:
            if self._stages.is_first_rank:
                self._encode(step)
        if self.vllm_config.is_mm_encoder_only:
            return output  # as on a GPU, before the device is done
        self._kv.pre_forward(step)
        self._run_language_model(self._work_of(step, output))
        self._kv.finish_forward()
        output.kv_connector_output = self._kv.post_forward(step.finished_req_ids)
        ready_at = self._stream.done_at if self._stages.is_last_rank else 0.0
        self._output = _Output(output, ready_at, self._kv.transfer_results_taker())
        return None

    def execute_dummy_batch(self):
        device.sleep_until(self._stream.done_at)
        self._step_with_the_gang(Work())

    def next_kv_transfer_poll_time(self):
        return self._kv.next_poll_time()

    def poll_kv_transfers(self):
        self._kv.poll()

    def sample_tokens(self, grammar_output):
        return self._output

    def _encode(self, step):
        inputs = step.scheduled_encoder_inputs.items()
        items = [self._requests[name].media[index] for name, indices in inputs for index in indices]
        if not items:
            return
        assert all(item.data is not None for item in items), "a real engine would die without the pixels"
        sizes = [int(item.mm_position.get_num_embeds()) for item in items]
        # The tower's attention stays within each group of a video's frames.
        groups = [int(item.data["video_grid_thw"].data[0]) if item.modality == "video" else 1 for item in items]
        grouped = [size // count for size, count in zip(sizes, groups, strict=True) for _ in range(count)]
        self._launch(self._times.tower(grouped), self._times.tower_launch())
        with self._batches.open("a") as batches:
            print(len(sizes), file=batches)
        width = self.embedding_width()
        for item, size in zip(items, sizes, strict=True):
            self._embeddings[item.identifier] = torch.empty(size, width, dtype=self.model_config.dtype, device="meta")

    def embedding_width(self):
        deepstack = getattr(self.model_config.hf_config.vision_config, "deepstack_visual_indexes", ())
        return self.model_config.get_inputs_embeds_size() * (1 + len(deepstack))

    def _work_of(self, step, output):
        """Also gives `output` a token for each request that the step takes to its end."""
        running = step.scheduled_cached_reqs
        computed = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
        computed |= {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}
        streams = context = tokens = pairs = 0
        for (name, count), sampled in zip(step.num_scheduled_tokens.items(), output.sampled_token_ids, strict=True):
            end = computed[name] + count
            if end >= self._requests[name].known:
                sampled.append(TOKEN)
            if count == 1:
                streams, context = streams + 1, context + end
            else:
                tokens, pairs = tokens + count, pairs + count * (end - count // 2)
        return Work(streams, context, tokens, pairs)

    def _run_language_model(self, work):
        """Each pipeline stage takes an equal part, and tells the next one when it will be done."""
        if self.parallel_config.data_parallel_size > 1:
            self._step_with_the_gang(work)
            return
        stages, ready_at = self._stages, torch.zeros(1, dtype=torch.float64)
        if not stages.is_first_rank:
            torch.distributed.recv(ready_at, stages.prev_rank, stages.cpu_group)
        seconds, launch = self._times.language(work), self._times.language_launch(work.streams + work.tokens)
        self._launch(seconds / stages.world_size, launch / stages.world_size, float(ready_at))
        if not stages.is_last_rank:
            torch.distributed.send(ready_at.fill_(self._stream.done_at), stages.next_rank, stages.cpu_group)

    def _step_with_the_gang(self, work):
        """A real collective tells each rank the others' work. All devices then start together, and end together."""
        own = torch.tensor([*work, self._stream.done_at, self._random.gauss(1, _JITTER)], dtype=torch.float64)
        gathered = [torch.empty_like(own) for _ in range(self.parallel_config.data_parallel_size)]
        torch.distributed.all_gather(gathered, own, parallel_state.get_dp_group().cpu_group)
        *amounts, free_at, jitters = torch.stack(gathered).T.tolist()
        works = [Work(*map(int, one)) for one in zip(*amounts, strict=True)]
        launched_at = time.monotonic() + self._times.language_launch(max(1, *(w.streams + w.tokens for w in works)))
        self._stream.queue(
            self._times.in_a_gang(works) * jitters[0], ready_at=max(free_at), not_done_before=launched_at
        )
        device.sleep_until(launched_at)

    def _launch(self, seconds, launch, ready_at=0.0):
        launched_at = time.monotonic() + launch
        self._stream.queue(seconds * self._random.gauss(1, _JITTER), ready_at=ready_at, not_done_before=launched_at)
        device.sleep_until(launched_at)


EMBEDDING_WIDTH = Patch(
    target="vllm.distributed.ec_transfer.ec_connector.encoder_output_width:_measure_on_worker",
    parameters="worker",
    why="An encoder's engine finds the width of an embedding by running the model, and an emulated rank has none.",
    until="The engine asks a method of the worker class.",
)
EMBEDDING_WIDTH.replace(encoder_output_width, lambda rank: dict.fromkeys(("image", "video"), rank.embedding_width()))
