"""The code behind the patches in `connectors/upstream/patches/api.py`. `build.py` applies them.

The patches of how media is fetched, decoded and cached are in `app/proxy/media/`.

May import from vllm_api: nothing.
"""
