"""As `worker_extension_cls`, makes an engine die while it loads its weights, which no check of a config can foresee."""

import os

ENGINE = {"worker_extension_cls": "tests.support.dying_engine.Extension"}
CAUSE = "the weights are cursed"


class Extension:
    """Nothing but a reason for the engine to import this module."""


def _load_model(*_, **__):
    raise RuntimeError(CAUSE)


if "RAY_EPD_CLUSTER" in os.environ:
    from vllm.v1.worker.cpu_worker import CPUWorker

    CPUWorker.load_model = _load_model
