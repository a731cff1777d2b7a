"""Chooses, once for the whole fleet, how KV will move."""

from collections.abc import Mapping
from dataclasses import dataclass

from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import Backend, Device, TransferConfig


@dataclass(frozen=True)
class Obstacles:
    """Why Mooncake, or RDMA, cannot be used on one worker's node. None where the worker has found no obstacle."""

    to_mooncake: str | None = None
    to_rdma: str | None = None


@dataclass(frozen=True)
class Choice:
    backend: Backend
    protocol: str  # Mooncake's
    warning: str | None = None


def choose(wanted: TransferConfig, device: Device, found: Mapping[str, Obstacles]) -> Choice:
    """Resolves `auto` to what works on every worker; `found` has the obstacles by worker id.

    A backend or protocol that the config names is never replaced. If it cannot work, this raises DeploymentError.
    """
    no_mooncake = next((f"{worker}: {o.to_mooncake}" for worker, o in found.items() if o.to_mooncake), None)
    no_rdma = next((f"{worker}: {o.to_rdma}" for worker, o in found.items() if o.to_rdma), None)
    protocol: str = wanted.protocol
    if protocol == "auto":
        protocol = "ascend" if device == "npu" else "tcp" if no_rdma else "rdma"

    if wanted.backend in ("p2p", "vllm"):
        return Choice(wanted.backend, protocol)
    if no_mooncake and wanted.backend == "mooncake":
        raise DeploymentError(f"transfer.backend: {no_mooncake}")
    if no_mooncake:
        return Choice("p2p", protocol, f"KV will move by p2p, because of {no_mooncake}")
    if no_rdma and protocol == "rdma":
        raise DeploymentError(f"transfer.protocol: RDMA does not work on {no_rdma}")
    if no_rdma and device == "cuda" and wanted.protocol == "auto":
        # Over TCP, Mooncake makes a blocking copy from the GPU for each 64 KiB. NCCL uses NVLink or PCIe where it can.
        if wanted.backend == "auto":
            return Choice("p2p", protocol, f"KV will move by p2p, because RDMA does not work on {no_rdma}")
        return Choice("mooncake", protocol, f"KV will move slowly, over TCP: RDMA does not work on {no_rdma}")
    return Choice("mooncake", protocol)
