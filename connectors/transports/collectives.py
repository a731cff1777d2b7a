"""Process groups of two ranks over gloo, NCCL or HCCL, and what differs between the three."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ray_epd.connectors.layout.copies import TransferError

CONNECT_TIMEOUT = timedelta(seconds=60)
_NEVER = timedelta(days=365)  # the timeout of NCCL and HCCL groups, since a Channel enforces its own deadlines


def engine_environment(device: str) -> dict[str, str]:
    """Returns the variables that an engine must start with if it uses p2p.

    By default, torch_npu launches all work of a device from one queue. There the model's kernels would wait behind a
    send that is still connecting, and a send that fails would end the process.
    """
    return {"TASK_QUEUE_ENABLE": "0"} if device == "npu" else {}


def prepare(device: torch.device) -> None:
    """Sets the variables that our groups read when they are made. Raises TransferError if HCCL could not pair.

    Call it once, after vLLM has made its own groups, so that those keep their settings.
    """
    if device.type == "cpu":
        return
    # A group's watchdog kills the whole process when a peer is slow or dies. We turn blocking waits on because the
    # watchdog then monitors no work.
    os.environ["TORCH_NCCL_BLOCKING_WAIT" if device.type == "cuda" else "TORCH_HCCL_BLOCKING_WAIT"] = "1"
    if device.type == "cuda":
        return
    os.environ["TORCH_HCCL_HIGH_PRIORITY"] = "1"  # HCCL ignores the option `is_high_priority_stream`
    for name in ("RANK_TABLE_FILE", "ROOTINFO_SUBCOMM_ENABLE"):
        if os.environ.get(name, "") not in ("", "0"):
            raise TransferError(
                f"with {name}, HCCL looks for the peer among this engine's own ranks: "
                "unset it, or set `transfer.backend: mooncake`"
            )


def group(store: dist.Store, name: str, rank: int, host: str, device: torch.device) -> Any:
    """Returns this `rank`'s end of a group of two. NCCL and HCCL connect only within its first send or receive."""
    backend: Any
    if device.type == "cpu":
        backend = dist.ProcessGroupGloo
        options = backend._Options()
        options._devices, options._timeout = [backend.create_device(hostname=host)], CONNECT_TIMEOUT
    elif device.type == "cuda":
        backend = dist.ProcessGroupNCCL
        options = backend.Options()
        options._timeout = _NEVER
        # Each group takes a stream from torch's pool of 32 for its priority. The model never runs on a high-priority
        # stream, so the group cannot end up sharing the model's.
        options.is_high_priority_stream = True
    else:
        import torch_npu

        backend = torch_npu._C._distributed_c10d.ProcessGroupHCCL
        options = backend.Options()
        options._timeout, options.group_id = _NEVER, name
        options.global_ranks_in_group = [0, 1]  # if this were empty, the group would become the global one
    return backend(dist.PrefixStore(name, store), rank, 2, options)


def abort(group: Any, device: torch.device) -> None:
    """Aborts a group's communicator, which ends its pending sends and receives. Does nothing for gloo."""
    if device.type == "cuda":
        group.abort()
    elif device.type != "cpu":
        group.abort_hccl_comm("the channel is closed")  # HCCL's `abort` is the base class's, which does nothing
