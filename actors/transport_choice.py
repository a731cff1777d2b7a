"""Chooses, once for the whole fleet, how KV will move."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import Backend, Config, Device, TransferConfig
from ray_epd.connectors.messages import Member
from ray_epd.connectors.transports.trial import TimedRead

# p2p is chosen over RDMA only if it is this many times as fast, since it takes device memory and kernel time from the
# model. Over NVLink, p2p is that fast.
_WORTH_P2P = 1.5

# A worker's error reaches the fleet as text, so `after_failure` looks for these phrases.
HAND_OFF_FAILED = "KV cannot move from prefill to decode"
_MOONCAKE_FAILED = "Mooncake could not", "Mooncake would"


@dataclass(frozen=True)
class Obstacles:
    """Why Mooncake, or RDMA, cannot be used on one worker's node. None where the worker has found no obstacle."""

    to_mooncake: str | None = None
    to_rdma: str | None = None


@dataclass(frozen=True)
class Choice:
    backend: Backend
    protocol: str  # the protocol that Mooncake uses
    warning: str | None = None
    won_by_speed: bool = False  # p2p was chosen because it was faster, though Mooncake works too

    @property
    def pools_use_mooncake(self) -> bool:
        return self.backend != "p2p" or self.won_by_speed


def choose(config: Config, device: Device, found: Mapping[str, Obstacles]) -> Choice:
    """Resolves `auto` to what works on every worker; `found` has the obstacles by worker id.

    A backend or protocol that the config names is never replaced. If it cannot work, this raises DeploymentError.
    """
    wanted = config.transfer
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
        if wanted.backend == "auto" and not config.may_hand_off_within_a_device:
            return Choice("p2p", protocol, f"KV will move by p2p, because RDMA does not work on {no_rdma}")
        return Choice("mooncake", protocol, f"KV will move slowly, over TCP: RDMA does not work on {no_rdma}")
    return Choice("mooncake", protocol)


def trial_pair(wanted: TransferConfig, choice: Choice, workers: Sequence[Member]) -> tuple[Member, Member] | None:
    """Picks the two workers for the *trial*, a timed read that compares RDMA with p2p. None if there is to be none.

    Workers on different nodes are preferred.
    """
    if (choice.backend, choice.protocol, wanted.protocol) != ("mooncake", "rdma", "auto") or len(workers) < 2:
        return None
    if any(worker.state == "ready" for worker in workers):  # the trial would take memory from a serving engine
        return None
    first, *others = workers
    return first, max(others, key=lambda other: (other.node != first.node, other.devices != first.devices))


def after_trial(config: Config, device: Device, pair: str, rdma: TimedRead, p2p: TimedRead) -> Choice:
    """Chooses the transport from timed reads between two workers, both of which could register memory for RDMA."""
    choice = choose(config, device, {pair: Obstacles(to_rdma=rdma.error)})
    if rdma.error or p2p.error or not _may_replace(config, choice) or _WORTH_P2P * p2p.seconds > rdma.seconds:
        return choice
    speeds = f"{1e-9 / p2p.seconds:.0f} GB/s between {pair}, and RDMA {1e-9 / rdma.seconds:.0f}"
    return Choice("p2p", choice.protocol, f"KV will move by p2p, which carried {speeds}", won_by_speed=True)


def after_failure(config: Config, choice: Choice, error: str) -> Choice | None:
    """What to try instead, if a worker's start has failed with this error. None if another transport would not help."""
    again = f"and the workers start again, because of {error}"
    if choice.won_by_speed and HAND_OFF_FAILED in error:
        return Choice("mooncake", choice.protocol, f"KV will move by Mooncake, {again}")
    if any(words in error for words in _MOONCAKE_FAILED) and _may_replace(config, choice):
        return Choice("p2p", "tcp", f"KV will move by p2p, {again}")
    return None


def _may_replace(config: Config, choice: Choice) -> bool:
    """Whether p2p may stand in for Mooncake. It needs prefill and decode on different devices."""
    is_left_to_us = config.transfer.backend == config.transfer.protocol == "auto"
    return choice.backend == "mooncake" and is_left_to_us and not config.may_hand_off_within_a_device
