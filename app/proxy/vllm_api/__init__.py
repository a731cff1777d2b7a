"""vLLM's API layer as the proxy runs it: `build` assembles it, and `engine_client` stands in for its engine.

May import from proxy: media, pipeline, admission, observe, routing.
"""
