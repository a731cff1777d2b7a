"""What moves embeddings and KV pages: vLLM plugins, layouts, planner, transports and the pool."""
