"""The ways in which bytes cross from one process's memory to another's: Mooncake, and p2p over NCCL, HCCL or gloo.

A new transport for KV implements `Transport` (`connectors/ranks/kv_reader.py`), and is built in `kv_rank.py` beside it.
Its name goes into `configs/schema.py`, and `actors/transport_choice.py` says when `auto` picks it.

May import from connectors: device, rpc, messages, layout, records.
"""
