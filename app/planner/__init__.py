"""Capacity planning: `epd simulate` predicts how a config serves a load, and `epd plan` searches for a better config.

Speeds come from a profile, or from the `roofline` of a `checkpoint` on one of the `accelerators`; `sources` turns
either into a config for the `simulator`. `logs` reads the load, and `search` tries the `allocations` of devices to
roles. None of it needs vLLM, Ray or a device.

May import from app: proxy.
"""
