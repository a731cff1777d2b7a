"""A private copy of a LoRA's files, so that whatever happens to its folder, an engine always reads the same adapter."""

import hashlib
import os
import shutil
import tempfile
from pathlib import Path

from ray_epd.connectors.messages.plugin_params import AdapterFiles
from ray_epd.connectors.rpc.rank_link import machine

CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")  # vLLM takes the first that it finds
_MAX_ADAPTER_ID = (1 << 31) - 1  # vLLM keeps adapter ids in 32 bits, and 0 means no adapter


class AdapterCopy:
    """A copy of one adapter. Its weights are in an unnamed temporary file, which is freed however the process ends."""

    def __init__(self, name: str, folder: Path, *, is_3d: bool) -> None:
        """Copies the adapter in `folder`, blocking. Raises OSError if a file is missing, or the disk is full."""
        config = (folder / CONFIG).read_bytes()
        weights = next((folder / file for file in _WEIGHTS if (folder / file).is_file()), folder / _WEIGHTS[0])
        with weights.open("rb") as original:
            self._file = tempfile.TemporaryFile(prefix="ray-epd-lora-")  # noqa: SIM115
            shutil.copyfileobj(original, self._file)
        self._file.seek(0)
        content = name, is_3d, config, hashlib.file_digest(self._file, "sha256").digest()
        self.files = AdapterFiles(
            id=1 + int(hashlib.sha256(ascii(content).encode()).hexdigest(), 16) % _MAX_ADAPTER_ID,
            name=name,
            folder=str(folder),
            is_3d=is_3d,
            config=config,
            weights_name=weights.name,
            weights_path=f"/proc/{os.getpid()}/fd/{self._file.fileno()}",
            machine=machine(),
        )

    def close(self) -> None:
        self._file.close()
