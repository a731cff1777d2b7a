"""vLLM's API layer as the proxy runs it: `build` assembles it, and `engine_client` stands in for its engine.

May import from app: media, pipeline, admission, observe, routing.
"""
