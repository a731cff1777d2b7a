"""Loaded into an engine as `worker_extension_cls`: no model runs, and each request gets a token a step."""

from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.cpu_worker import CPUWorker

TOKEN = 700


class Extension:
    """Nothing but a reason for the engine to import this module."""


def _step(worker, step):
    jobs = list(step.num_scheduled_tokens)
    output = ModelRunnerOutput(jobs, {job: n for n, job in enumerate(jobs)}, [[TOKEN] for _ in jobs])
    if has_kv_transfer_group():
        get_kv_transfer_group().handle_preemptions(step.kv_connector_metadata)
        hooks = worker.model_runner.kv_connector_no_forward(step, worker.vllm_config)
        output.kv_connector_output = hooks.kv_connector_output
    return output


CPUWorker.execute_model = _step
