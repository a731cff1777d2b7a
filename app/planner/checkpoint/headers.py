"""The matrices as the headers of the weights' safetensors files list them. No weight is read or downloaded."""

from collections import Counter
from pathlib import Path

import huggingface_hub as hub

from ray_epd.app.planner.checkpoint.model_config import Checkpoint
from ray_epd.app.planner.checkpoint.quantisation import Quantisation
from ray_epd.app.planner.checkpoint.tensors import Matrices, Matrix, short

_BESIDE_THE_VALUES = ("scale", "zero", "bias", "g_idx", "weight_shape", "offset")


def read(files: Checkpoint) -> Matrices | None:
    """Returns the matrices, or None if there are no safetensors files or they cannot be reached."""
    try:
        if isinstance(files.weights, Path):
            found = hub.get_local_safetensors_metadata(files.weights)
        elif files.weights:
            found = hub.get_safetensors_metadata(files.weights, revision=files.revision)
        else:
            return None
    except Exception:
        # The errors vary with the hub's HTTP client. The caller falls back to another source, which the report names.
        return None
    quantisation, values, bits = Quantisation(files, {}), Counter[str](), Counter[str]()
    for shard in found.files_metadata.values():
        for stored, tensor in shard.tensors.items():
            name, (start, end) = short(stored), tensor.data_offsets
            bits[name] += 8 * (end - start)
            if len(tensor.shape) < 2 or any(word in stored.rpartition(".")[2] for word in _BESIDE_THE_VALUES):
                continue
            packed = quantisation.of(name) if tensor.dtype.startswith(("I", "U")) else None
            values[name] += 8 * (end - start) // packed.bits if packed else tensor.parameter_count
    return {name: Matrix(count, bits[name] / count) for name, count in values.items() if count}
