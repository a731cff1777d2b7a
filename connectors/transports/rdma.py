"""Checks whether RDMA works on this node, and gives advice if not. An active port alone does not prove it."""

import os
import resource
import subprocess
import sys
from pathlib import Path

_PORTS = Path("/sys/class/infiniband")
_DEVICES = Path("/dev/infiniband")
_NVIDIA = Path("/dev/nvidiactl")
_PEERMEM = Path("/sys/module/nvidia_peermem")
_DRIVER = Path("/proc/driver/nvidia/version")
_TRIAL_LIMIT_S = 120


def has_port() -> bool:
    return any("ACTIVE" in state.read_text() for state in _PORTS.glob("*/ports/*/state"))


def missing() -> str | None:
    """Returns why Mooncake would find no network card, or None if it would find one."""
    if not has_port():
        return f"no port in {_PORTS} is active"
    if not any(os.access(device, os.R_OK | os.W_OK) for device in _DEVICES.glob("uverbs*")):
        return f"a port is active, but {_DEVICES}/uverbs* cannot be opened: give the container `--device {_DEVICES}`"
    return None


def memory_limit() -> str | None:
    """Returns advice if locked memory is limited. Registered memory counts as locked, except with CAP_IPC_LOCK."""
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY:
        return None
    return f"`ulimit -l` is {limit >> 10} KiB: start Ray with `unlimited` (docker run --ulimit memlock=-1)"


def needs_peermem() -> bool:
    """Whether nvidia-peermem is the only way to register GPU memory here.

    The other way, DMA-BUF, needs NVIDIA's open kernel modules.
    """
    return _PEERMEM.exists() and _DRIVER.exists() and "Open Kernel Module" not in _DRIVER.read_text()


def advice(*, for_device: bool) -> str:
    """The likely reasons why memory could not be registered."""
    reasons = [missing(), memory_limit(), _gpu_advice() if for_device and _NVIDIA.exists() else None]
    return "; ".join(filter(None, reasons)) or "Mooncake's log says why"


def _gpu_advice() -> str | None:
    if os.environ.get("WITH_NVIDIA_PEERMEM", "0") != "0":
        return None if _PEERMEM.exists() else "WITH_NVIDIA_PEERMEM is set: unset it, or `modprobe nvidia-peermem`"
    load = "" if _PEERMEM.exists() else "`modprobe nvidia-peermem` and "
    return (
        "GPU memory is registered through DMA-BUF, which needs NVIDIA's open kernel modules and Linux 5.12; "
        f"without them, {load}set WITH_NVIDIA_PEERMEM=1"
    )


def trial(host: str, device: str) -> str | None:
    """Registers some memory of the device for RDMA. Returns why that failed, or None if it worked.

    It runs in its own process, since only exiting releases a CUDA context or a failed Mooncake engine.
    """
    if reason := missing():
        return reason
    code = f"from ray_epd.connectors.transports.mooncake import try_rdma; try_rdma({host!r}, {device!r})"
    try:
        ran = subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True, timeout=_TRIAL_LIMIT_S, check=False
        )
    except subprocess.TimeoutExpired:
        return f"a trial registration took more than {_TRIAL_LIMIT_S} s"
    if ran.returncode == 0:
        return None
    said = [line for line in ran.stderr.splitlines() if "Error: " in line]
    return said[-1].rpartition("TransferError: ")[2] if said else f"a trial registration ended with {ran.returncode}"
