"""What only workers on CPUs need, since they share their cores and may fork. No GPU or NPU runs any of it.

May import from actors: nothing.
"""
