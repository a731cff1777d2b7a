"""What only workers on CPUs need, since they share their cores and may fork. No GPU or NPU runs any of it.

`defaults` and `environment` configure vLLM, and `cores` sets an engine's threads and niceness. `patches` corrects
vLLM's CPU code, and `patch_hook` brings those corrections into each rank's process.

May import from actors: nothing.
"""
