"""The boundary to vLLM, Ray and FastAPI: all that we patch in them, copy from them or assume about them.

Nothing here imports those libraries. Each entry is checked against their source, which takes no GPU and little time.

May import from connectors: nothing.
"""
