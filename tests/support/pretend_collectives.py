"""NCCL's and HCCL's process groups for the pretend device, between threads. They keep to torch's and torch_npu's C++.

A group connects within its first send or receive, takes a stream from the pool, and runs each operation there after
the caller's stream. A send ends only when it is received. `wait` orders streams, unless blocking waits are asked for.
"""

import os
import sys
import threading
from collections import deque
from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from tests.support.pretend_device import CUDA, raw


class _Work:
    def __init__(self, group):
        self._group, self._end = group, group.pretend.Event()
        self._end.record(group.stream)

    def is_completed(self):
        return self._end.query()

    def wait(self):
        if self._group.blocking:
            self._end.synchronize()
        self._group.pretend.current_stream().wait_event(self._end)
        if self._group.aborted:
            raise RuntimeError("the communicator was aborted")


class _Group:
    network = None  # set for each test

    def __init__(self, store, rank, size, options):
        self.pretend, self.options, self.rank = self.network.pretend, options, rank
        self.blocking = os.environ.get(self.BLOCKING_WAIT) == "1"
        self.stream, self.aborted = None, False
        name = store.compare_set("name", "", str(id(self)))
        self._link = self.network.links.setdefault(name, SimpleNamespace(both=threading.Barrier(size), sent=deque()))
        self.network.groups.append(self)

    @property
    def watchdog_ends_the_process(self):
        """When an operation outlasts the timeout, or its peer dies."""
        return not self.blocking

    def send(self, tensors, peer, tag):
        (tensor,) = tensors
        self._begin(tensor, peer)
        self.stream.put(lambda: self._link.sent.append(raw(tensor).clone()))
        self.stream.put(lambda: self.aborted or not self._link.sent)
        return _Work(self)

    def recv(self, tensors, peer, tag):
        def receive():
            if self.aborted or not self._link.sent or self.network.stalled:
                return self.aborted
            assert self._link.sent[0].shape == tensor.shape, "both ends must agree on the size"
            raw(tensor).copy_(self._link.sent.popleft())
            return True

        (tensor,) = tensors
        self._begin(tensor, peer)
        self.stream.put(receive)
        return _Work(self)

    def _begin(self, tensor, peer):
        if tensor.device.type == "cpu" or not tensor.is_contiguous() or peer != 1 - self.rank or self.aborted:
            raise RuntimeError("needs a contiguous device tensor, the other rank and a live communicator")
        if self.stream is None:
            self._link.both.wait()  # with no deadline
            self.stream = self.pretend.Stream(tensor.device, self._priority())
        (queued := self.pretend.Event()).record(self.pretend.current_stream(tensor.device))
        self.stream.wait_event(queued)


class _NCCL(_Group):
    BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"

    class Options:
        __slots__ = ("_timeout", "is_high_priority_stream")

        def __init__(self):
            self._timeout, self.is_high_priority_stream = timedelta(minutes=10), False

    def _priority(self):
        return -1 if self.options.is_high_priority_stream else 0

    def abort(self):
        self.aborted = True


class _HCCL(_Group):
    BLOCKING_WAIT = "TORCH_HCCL_BLOCKING_WAIT"

    class Options:
        __slots__ = ("_timeout", "global_ranks_in_group", "group_id")

        def __init__(self):
            self._timeout, self.global_ranks_in_group, self.group_id = timedelta(minutes=30), [], ""

    def __init__(self, store, rank, size, options):
        assert options.global_ranks_in_group, "this group would replace the process's global one"
        taken = {(group.options.group_id, group.rank) for group in self.network.groups}
        assert options.group_id and (options.group_id, rank) not in taken, "each group needs an id of its own"
        super().__init__(store, rank, size, options)
        self.destroyed = False

    def _begin(self, tensor, peer):
        if tensor.dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
            raise RuntimeError("HCCL has no fp8")
        super()._begin(tensor, peer)

    def _priority(self):
        return -1 if os.environ.get("TORCH_HCCL_HIGH_PRIORITY") == "1" else 0

    def abort(self):
        """The base class's."""

    def abort_hccl_comm(self, reason):
        """Frees the communicator. Nothing says that what is queued stops, so here it does not."""
        self.destroyed = True


@contextmanager
def pretend_collectives(pretend):
    network = SimpleNamespace(pretend=pretend, groups=[], links={}, stalled=False)
    torch_npu = SimpleNamespace(_C=SimpleNamespace(_distributed_c10d=SimpleNamespace(ProcessGroupHCCL=_HCCL)))
    with patch.object(_Group, "network", network), patch.dict(os.environ):
        if pretend.kind == CUDA:
            with patch.object(dist, "ProcessGroupNCCL", _NCCL, create=True):
                yield network
        else:
            with pytest.MonkeyPatch.context() as patches:
                patches.setitem(sys.modules, "torch_npu", torch_npu)
                yield network
