"""The environment variables with which several CPU workers share one node, and whether they allow forking."""

import os

START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"
_BINDING = "VLLM_CPU_OMP_THREADS_BIND"


def prepare() -> None:
    """Sets the variables for OpenMP and vLLM. Call in the actor, before its server imports vLLM."""
    os.environ["OMP_NUM_THREADS"] = "1"  # `cores.set_threads` raises it just before the engine starts
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # or vLLM would give even a single rank a process of its own
    os.environ.setdefault(_BINDING, "nobind")  # or all workers would bind their threads to the same cores


def threads_are_free() -> bool:
    """False if the user has asked for threads that are bound to cores. Call after `prepare`."""
    return os.environ[_BINDING] == "nobind"


def may_fork() -> bool:
    """False if the user has asked for spawned processes or for bound threads. Call after `prepare`."""
    return threads_are_free() and os.environ.get(START_METHOD, "fork") == "fork"


def fork_engine() -> None:
    """Has vLLM fork the engine's processes. Call after building vLLM's config, which selects `spawn` on a CPU."""
    os.environ[START_METHOD] = "fork"
