"""A node's pool of shared memory, for embeddings and cached prefixes: its book-keeping, eviction and server.

May import from connectors: transports, rpc, messages, layout, records.
"""
