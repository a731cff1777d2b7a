"""What a worker says of itself for a bug report: its versions, environment and KV layout.

Driver versions are read from files, since asking a device would open a context on it.
"""

import os
import platform
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from ray_epd.connectors.layout.layout import Layout
from ray_epd.connectors.messages import Description
from ray_epd.connectors.records import EngineFacts

_PACKAGES = re.compile(r"ray$|ray.epd|vllm|torch|triton|transformers|mooncake|nixl|flashinfer|nvidia.nccl", re.I)
_VARIABLES = ("VLLM_", "MC_", "NCCL_", "HCCL_", "GLOO_", "UCX_", "ASCEND_", "CUDA_", "PYTORCH_", "TRITON_")
_DRIVERS = {"nvidia-driver": "/proc/driver/nvidia/version", "ascend-driver": "/usr/local/Ascend/driver/version.info"}


def describe(engine: EngineFacts, layouts: Sequence[Layout]) -> Description:
    environment = {name: value for name, value in sorted(os.environ.items()) if name.startswith(_VARIABLES)}
    return Description(engine, _versions(), environment, [kind for layout in layouts for kind in _plane_kinds(layout)])


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "system": platform.platform()}
    for package in metadata.distributions():
        if _PACKAGES.match(name := package.name or ""):
            versions.setdefault(name, package.version)  # the first on the path is the one that is imported
    for name, path in _DRIVERS.items():
        with suppress(OSError):
            versions[name] = Path(path).read_text().partition("\n")[0]
    return dict(sorted(versions.items()))


def _plane_kinds(layout: Layout) -> list[dict[str, Any]]:
    """Shortens a rank's layout: planes that differ only in name and address become one entry, with their count."""
    counts = Counter(replace(plane, name="", address=0) for plane in layout.planes)
    return [
        {"rank": layout.rank, "planes": count}
        | {k: v for k, v in asdict(plane).items() if k not in ("name", "address")}
        for plane, count in counts.items()
    ]
