"""A node's pool of shared memory, for embeddings and cached prefixes: its book-keeping, eviction, disk and server.

May import from connectors: byte_rate, transports, rpc, messages, layout, records.
"""
