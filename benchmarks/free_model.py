"""Loaded into an engine as `worker_extension_cls`: no model runs, and each request gets a token a step.

If the latest request has a `seed`, steps take that many milliseconds, asleep, as they would on a device. An image's
embedding is zeros. The plugins' hooks run as they would, so embeddings and KV really move.
"""

import time

import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.cpu_worker import CPUWorker

from ray_epd.connectors.upstream.entries import Patch

TOKEN = 700
_prompts = {}  # by job, while it is unfinished: the tokens that are left, and its media


class Extension:
    """Nothing but a reason for the engine to import this module."""


def _step(worker, step):
    runner, jobs = worker.model_runner, list(step.num_scheduled_tokens)
    for job in step.finished_req_ids:
        _prompts.pop(job, None)
    for new in step.scheduled_new_reqs:
        _prompts[new.req_id] = len(new.prompt_token_ids) - new.num_computed_tokens, new.mm_features
        worker.step_s = (new.sampling_params.seed or 0) / 1000
    if jobs and worker.step_s:
        time.sleep(worker.step_s - time.monotonic() % worker.step_s)
    if worker.model_config.is_multimodal_model:
        _encode(runner, step)
    for job in _prompts.keys() & jobs if _prompts else ():
        tokens, media = _prompts.pop(job)
        if (left := tokens - step.num_scheduled_tokens[job]) > 0:
            _prompts[job] = left, media
    silent = jobs if worker.vllm_config.is_mm_encoder_only else _prompts
    tokens = [[] if job in silent else [TOKEN] for job in jobs]
    output = ModelRunnerOutput(jobs, {job: n for n, job in enumerate(jobs)}, tokens)
    if has_kv_transfer_group():
        get_kv_transfer_group().handle_preemptions(step.kv_connector_metadata)
        output.kv_connector_output = runner.kv_connector_no_forward(step, worker.vllm_config).kv_connector_output
    return output


def _encode(runner, step):
    cache, config = runner.encoder_cache, runner.model_config
    vision = config.hf_config.vision_config
    width = vision.out_hidden_size * (1 + len(vision.deepstack_visual_indexes))
    for key in step.free_encoder_mm_hashes:
        cache.pop(key, None)
    with runner.maybe_get_ec_connector_output(step, encoder_cache=cache):
        for job, indices in step.scheduled_encoder_inputs.items():
            for item in map(_prompts[job][1].__getitem__, indices):
                assert item.data is not None, "a real engine would die without the pixels"
                cache[item.identifier] = torch.zeros(item.mm_position.get_num_embeds(), width, dtype=config.dtype)
                runner.maybe_save_ec_to_connector(cache, item.identifier)


STEP = Patch(
    target="vllm.v1.worker.cpu_worker:CPUWorker.execute_model",
    parameters="scheduler_output",
    why="The benchmark measures all but the model.",
    until="A worker extension may override the worker's methods.",
)
STEP.replace(CPUWorker, _step)
