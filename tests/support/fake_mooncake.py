"""Mooncake's TransferEngine for links that the tests do not have. It refuses what the real one refuses.

    network = Network("ascend")
    with network.process(current_device):  # inside, `from mooncake.engine import TransferEngine` gives the fake
        transport = Mooncake("127.0.0.1", "ascend", enter_device)

All pretend processes live in this one, so a read is a plain copy. Like the real engine, it knows no stream: it moves
the bytes that are there now. Each rule names where in Mooncake's or vllm-ascend's source it was read.
"""

import ctypes
import os
import sys
from contextlib import contextmanager
from itertools import count, pairwise
from types import SimpleNamespace
from unittest.mock import patch

FAILED, OVERLAPPED, CONTEXT = -1, -7, -202  # error.h
ASCEND_ALIGNMENT = 2 << 20  # ascend_direct_transport.md, "Memory Alignment for HCCS"
ASCEND_REGIONS = 256  # vllm-ascend, MAX_HCCL_REGISTER_REGIONS
TCP_PIECES = 4 + 1024 + 1024  # tcp_transport.cpp: a peer's lanes, its queue, and those that wait for the queue


class Network:
    def __init__(self, build="cuda", *, nics=1, locked_bytes=None, dmabuf=True, peermem=False, copy=ctypes.memmove):
        """`build` is the wheel: cpu, cuda or ascend. `copy` takes target, source and size."""
        self.build, self.nics, self.locked_bytes, self.copy = build, nics, locked_bytes, copy
        self.dmabuf, self.peermem = dmabuf, peermem
        self.engines = {}  # by endpoint; remove one to kill it
        self.refusals = []  # why each call failed, which the real one only logs
        self.batches = []  # the sizes of the pieces of each batch that was accepted
        self.connect_s = 0  # how long the first connection to a peer would take; nothing really waits
        self.fail_next = False  # the next batch fails, and its pieces stay on their way until `land`
        self._late, self._ports = [], count(15000)

    @contextmanager
    def process(self, current_device=lambda: 0):
        """One more process, with its own environment. `current_device` gives the calling thread's, or None."""
        process = SimpleNamespace(current_device=current_device, started=False)
        engine = SimpleNamespace(TransferEngine=lambda: TransferEngine(self, process))
        before = sys.modules.get("mooncake.engine")
        sys.modules["mooncake.engine"] = engine
        try:
            with patch.dict(os.environ):
                for leaked in ("MC_FORCE_TCP", "MC_TRANSFER_TIMEOUT"):  # by tests that run the real engine
                    os.environ.pop(leaked, None)
                yield
        finally:
            del sys.modules["mooncake.engine"]
            if before:
                sys.modules["mooncake.engine"] = before

    def land(self):
        """Writes the pieces of failed batches."""
        while self._late:
            self.copy(*self._late.pop())

    def refuse(self, why, code=FAILED):
        self.refusals.append(why)
        return code


class TransferEngine:
    def __init__(self, network, process):
        self._network, self._process = network, process
        self._timeout_s = max(5, int(os.environ.get("MC_TRANSFER_TIMEOUT", "30")))  # transfer_engine_py.cpp
        self._transport, self._regions, self._connected = None, {}, set()

    def initialize(self, local_hostname, metadata_server, protocol, device_name, /):
        """TransferEngineImpl::init. It is the build, the NICs and the environment that pick the transport."""
        network = self._network
        if metadata_server != "P2PHANDSHAKE":
            return network.refuse("there is no metadata server")
        if "MC_FORCE_TCP" in os.environ:
            transport = "tcp"
        elif network.build == "ascend":
            transport = "ascend"
            if self._process.started:  # vllm-ascend, GlobalTE
                return network.refuse("a second engine in one process")
            self._process.started = True
            if self._process.current_device() is None:  # allocateLocalSegmentID
                return network.refuse("initialize in a thread with no device")
        elif network.nics or "MC_FORCE_HCA" not in os.environ:
            transport = "rdma" if network.nics else "tcp"
        else:
            return network.refuse("no available RNIC")
        self._transport, self._port, self._ipv6 = transport, next(network._ports), "MC_USE_IPV6" in os.environ
        self._peermem = os.environ.get("WITH_NVIDIA_PEERMEM", "1") != "0"  # the default in the wheel of 0.3.13
        host = f"[{local_hostname}]" if ":" in local_hostname else local_hostname
        network.engines[f"{host}:{self._port}"] = self
        return 0

    def get_rpc_port(self):
        return self._port

    def batch_register_memory(self, buffer_addresses, capacities, location="*"):
        """TransferEngineImpl::registerLocalMemoryBatch, and each transport's. A failure registers nothing."""
        network, new = self._network, list(zip(buffer_addresses, capacities, strict=True))
        regions = sorted([*self._regions.items(), *new])
        if not all(capacities):
            return network.refuse("a region of no bytes")
        if any(address + size > following for (address, size), (following, _) in pairwise(regions)):
            return network.refuse("overlapping regions", OVERLAPPED)
        if self._transport == "ascend":
            if self._process.current_device() is None:
                return network.refuse("a registration in a thread with no device")
            if any(address % ASCEND_ALIGNMENT for address in buffer_addresses):
                return network.refuse("a region that is not aligned to 2 MiB")
            if len(regions) > ASCEND_REGIONS:
                return network.refuse("more than 256 regions")
        if self._transport == "rdma":  # RdmaContext::exportDmabuf and registerMemoryRegionInternal
            on_gpu = network.build == "cuda" and self._process.current_device() is not None
            if on_gpu and not (network.peermem if self._peermem else network.dmabuf):
                return network.refuse("no nvidia-peermem" if self._peermem else "no DMA-BUF", CONTEXT)
            locks = network.locked_bytes is not None and (self._peermem or not on_gpu)
            if locks and sum(size for _, size in regions) > network.locked_bytes:
                return network.refuse("more than `ulimit -l`", CONTEXT)
        self._regions = dict(regions)
        return 0

    def batch_transfer_sync_read(self, target_hostname, buffers, peer_buffer_addresses, lengths, transport_hint=""):
        """TransferEnginePy::batchTransferSync."""
        network, peer = self._network, self._network.engines.get(target_hostname)
        if peer is None:
            return network.refuse("no such peer")
        if target_hostname.startswith("[") and not (self._ipv6 and peer._ipv6):  # transfer_metadata_plugin.cpp
            return network.refuse("an IPv6 address without MC_USE_IPV6")
        if peer._transport != self._transport:  # MultiTransport::selectTransport
            return network.refuse(f"the peer speaks {peer._transport}")
        if not len(buffers) == len(peer_buffer_addresses) == len(lengths):
            return network.refuse("lists of different lengths")
        if self._transport == "ascend" and self._process.current_device() is None:  # as vllm-ascend's threads have
            return network.refuse("a read in a thread with no device")
        if self._transport == "tcp" and len(lengths) > TCP_PIECES:
            return network.refuse("queue-full")
        pieces = list(zip(buffers, peer_buffer_addresses, lengths, strict=True))
        if not all(peer._has(source, size) for _, source, size in pieces):
            return network.refuse("a read of unregistered memory")
        if self._transport != "tcp" and not all(self._has(target, size) for target, _, size in pieces):
            return network.refuse("a read into unregistered memory")
        too_slow = target_hostname not in self._connected and network.connect_s > self._timeout_s
        self._connected.add(target_hostname)
        if too_slow or network.fail_next:
            network.fail_next = False
            network._late += pieces
            return network.refuse("timeout")
        network.batches.append(list(lengths))
        for piece in pieces:
            network.copy(*piece)
        return 0

    def _has(self, address, size):
        return any(start <= address and address + size <= start + length for start, length in self._regions.items())
