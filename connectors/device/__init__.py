"""Copies within one rank: on its GPU or NPU, and between that and the node's pool.

May import from connectors: layout.
"""
