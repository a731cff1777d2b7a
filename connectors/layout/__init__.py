"""Where KV lies in memory, and which bytes must be copied where. Arithmetic only: nothing here copies.

May import from connectors: records.
"""
