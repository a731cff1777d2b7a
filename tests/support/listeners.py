"""Which sockets of some processes take connections or datagrams, as the kernel's tables say. Nothing is dialled."""

import re
import subprocess
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple

import psutil


class Listener(NamedTuple):
    address: str  # as `ss` shows it: 127.0.0.1:80, *:80, or *%lo:80 if it is bound to a device
    process: str

    @property
    def port(self):
        return int(self.address.rpartition(":")[2])

    @property
    def is_on_loopback(self):
        host, _, device = re.sub(r"[\[\]]", "", self.address.rpartition(":")[0]).partition("%")
        if device == "lo" or host == "*":
            return device == "lo"
        address = ip_address(host)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def listeners(processes):
    titles = {}
    for process in processes:
        with suppress(psutil.Error):
            titles[process.pid] = " ".join(process.cmdline()).strip()[:200]
    table = subprocess.check_output(["ss", "--no-header", "-lnp", "--tcp", "--udp"], text=True)
    return [
        Listener(line.split()[4], titles[pid])
        for line in table.splitlines()
        for pid in titles.keys() & set(map(int, re.findall(r"pid=(\d+)", line)))
    ]


def assert_only_on_loopback(cluster, *expected):
    """Each of `expected` is part of the title of a process that must listen, so that an empty list cannot pass."""
    found = listeners(cluster.processes())
    assert [listener for listener in found if not listener.is_on_loopback] == []
    for title in ("gcs_server", "raylet", "ServeReplica", "Connector", *expected):
        assert any(title in listener.process for listener in found), (title, found)
