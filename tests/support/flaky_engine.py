"""As `worker_extension_cls`, crashes an engine on every tenth request for `MAX_TOKENS` tokens. No probe is one."""

import os
from itertools import count

import tests.support.sabotage  # noqa: F401

ENGINE = {"worker_extension_cls": "tests.support.flaky_engine.Extension"}
MAX_TOKENS = 24
_requests = count(1)


class Extension:
    """Nothing but a reason for the engine to import this module."""


def _crashing(execute):
    def execute_model(worker, step):
        for request in step.scheduled_new_reqs:
            if request.sampling_params.max_tokens == MAX_TOKENS and next(_requests) % 10 == 0:
                raise RuntimeError("the tenth request")
        return execute(worker, step)

    return execute_model


if "RAY_EPD_CLUSTER" in os.environ:
    from vllm.v1.worker.cpu_worker import CPUWorker

    CPUWorker.execute_model = _crashing(CPUWorker.execute_model)
