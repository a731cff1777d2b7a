"""What the plugins do in each rank: move KV, cached prefixes and embeddings beside the engine's steps.

May import from connectors: pool, transports, device, rpc, messages, layout, records.
"""
