"""The ways in which bytes cross from one process's memory to another's: Mooncake, and p2p over NCCL, HCCL or gloo.

May import from connectors: device, rpc, messages, layout, records.
"""
