"""Changes to vLLM's API layer and to FastAPI. Each module says why there is no public way to do the same.

May import from vllm_api: nothing.
"""
