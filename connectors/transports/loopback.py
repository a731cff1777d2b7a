"""Blocks other hosts from the ports of libraries that always listen on all interfaces.

A socket that listens cannot change its address. But it can still be bound to the interface `lo`, and the kernel then
refuses connections that arrive on any other interface.
"""

import errno
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

from ray_epd.connectors.layout.copies import TransferError

_DEVICE = b"lo"
_IFNAMSIZ = 16  # from <net/if.h>
_CONNECTED = ("01", "03", "08")  # ESTABLISHED, SYN_RECV and CLOSE_WAIT in /proc/net/tcp


def on_private_cluster() -> bool:
    """Whether this process belongs to a cluster that `epd serve`, `epd demo` or `launch` has started."""
    return "RAY_EPD_CLUSTER" in os.environ


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_permission() -> None:
    """Raises TransferError if `restrict_listeners` would not be allowed to do its work."""
    with socket.socket() as probe:
        _bind_to_device(probe)


def restrict_listeners() -> None:
    """Makes each TCP socket of this process that listens on all interfaces refuse other hosts.

    Call it as soon as the library listens, and before the library is given anything to serve. Raises TransferError if
    another host has connected in between, since that connection would stay open.
    """
    ports = set()
    for listener in _listeners_on_all_interfaces():
        # Once the device is set, only root may set it again.
        if not listener.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, _IFNAMSIZ):
            _bind_to_device(listener)
            ports.add(listener.getsockname()[1])
    if not ports:
        return
    for port, peer in _connections():
        if port in ports and not is_loopback(peer):
            raise TransferError(f"{peer} connected to port {port} before it was closed to other hosts: start again")


def _bind_to_device(listener: socket.socket) -> None:
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, _DEVICE)
    except OSError as error:
        raise TransferError(
            f"a port cannot be closed to other hosts ({error.strerror}): that needs Linux 5.7, or CAP_NET_RAW"
        ) from None


def _listeners_on_all_interfaces() -> Iterator[socket.socket]:
    """Yields a duplicate of each TCP socket that listens on all interfaces. Each is closed when the next is taken."""
    for link in list(Path("/proc/self/fd").iterdir()):
        if (copy := _copy_of_socket(link)) is None:
            continue
        with copy:
            is_tcp = copy.family in (socket.AF_INET, socket.AF_INET6)
            listens = is_tcp and copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            if listens and ip_address(copy.getsockname()[0]).is_unspecified:
                yield copy


def _copy_of_socket(link: Path) -> socket.socket | None:
    """Returns None if the descriptor is not a socket, or if another thread has closed it meanwhile."""
    if not link.is_socket():  # checked first, since closing a duplicate of a file would drop our locks on it
        return None
    try:
        descriptor = os.dup(int(link.name))
    except OSError as error:
        if error.errno != errno.EBADF:
            raise
        return None
    try:
        # With this flag Python leaves the blocking mode alone, which the copy shares with the library's descriptor.
        return socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
    except OSError:
        os.close(descriptor)
        return None


def _connections() -> Iterator[tuple[int, str]]:
    """Yields the local port and the peer's address of each TCP connection, including those not yet accepted."""
    for table in ("tcp", "tcp6"):
        with suppress(FileNotFoundError):  # the kernel has no IPv6
            for row in Path("/proc/self/net", table).read_text().splitlines()[1:]:
                _, local, peer, state, *_ = row.split()
                if state in _CONNECTED:
                    # The kernel prints an address as 32-bit words in this machine's byte order.
                    words = struct.iter_unpack(">I", bytes.fromhex(peer.partition(":")[0]))
                    address = ip_address(b"".join(struct.pack("=I", *word) for word in words))
                    yield int(local.partition(":")[2], 16), str(getattr(address, "ipv4_mapped", None) or address)
