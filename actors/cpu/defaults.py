"""The engine arguments that a worker on a CPU gets unless the config sets them."""

from typing import Any

import torch

from ray_epd.configs.schema import Config, Role


def cpu_defaults(config: Config, role: Role) -> dict[str, Any]:
    """Returns the defaults. vLLM's own would give each engine most of the machine's memory, and compile for minutes."""
    pipelined = config.parallel_size(role, "pipeline") > 1
    native_bf16 = torch.cpu.get_capabilities().get("avx512_bf16", False)
    # Encoding items as a batch is no faster, and each of them would wait for the whole batch.
    one_by_one = {"max_num_seqs": 1} if role == "encoder" else {}
    return one_by_one | {
        "dtype": "auto" if native_bf16 else "float32",
        "enforce_eager": not pipelined,  # in eager mode, vLLM skips a warm-up without which pipeline stages crash
        "block_size": 32,
        "kv_cache_memory_bytes": 1 << 30,
        "skip_mm_profiling": True,
    }
