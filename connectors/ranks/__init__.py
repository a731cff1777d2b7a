"""What the plugins do in each rank: move KV, cached prefixes and embeddings while the engine keeps stepping.

May import from connectors: pool, transports, device, rpc, messages, layout, records.
"""
