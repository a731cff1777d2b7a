"""Changes to vLLM's API layer and to FastAPI. `registry.py` lists them, each with its reason, and applies them.

The patches of how media is fetched, decoded and cached are in `app/proxy/media/`.

May import from vllm_api: nothing.
"""
