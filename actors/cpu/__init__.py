"""What only workers on CPUs need, since they share their cores and may fork. No GPU or NPU runs any of it.

`defaults` and `environment` configure vLLM, and `cores` sets an engine's threads and niceness. `fork_server` forks
processes that have vLLM imported, and `forked_server` runs a worker's server in one of them. `patches` corrects vLLM's
CPU code, and `patch_hook` brings those corrections into each rank's process.

May import from actors: nothing.
"""
