"""Lets vLLM's `AsyncLLM` be built without starting an engine."""

from contextlib import AbstractContextManager

from vllm.v1.engine.core_client import EngineCoreClient

from ray_epd.app.proxy.vllm_api.patches.temporary_attribute import replaced


def using_client(client: object) -> AbstractContextManager[None]:
    """An `AsyncLLM` that is built inside this block uses `client` as its engine client."""
    return replaced(EngineCoreClient, "make_async_mp_client", staticmethod(lambda *_, **__: client))
