"""Lets a command prove that it runs on a proxy's machine, and as the proxy's user or root.

The command writes a secret to a file that only its user can read, and sends both the file's name and the secret. The
proxy checks the file's owner and compares the secret. A request's source address would prove nothing: every user of a
machine can connect from loopback, and so can a tunnel.

The file also names the address to which the command has connected, and a proxy accepts the proof only if that address
is its own. So another server, or the far end of a tunnel, cannot pass a proof on to the proxy.
"""

import hmac
import ipaddress
import os
import re
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

HEADER = "X-Local-Proof"
_FOLDER = "/tmp"  # not TMPDIR, which may differ between the command and the proxy
_PREFIX = "epd-proof-"

Endpoint = tuple[str, int]  # an IP address and a port


def is_on_this_machine(own_host: str, peer_host: str) -> bool:
    """Whether both ends of a connection are on this machine.

    A connection to one of this machine's own addresses has that same address as its source.
    """
    return _ip(peer_host).is_loopback or _ip(peer_host) == _ip(own_host)


@contextmanager
def offered(server: Endpoint) -> Iterator[str]:
    """Yields a proof that holds until the block ends, and only for `server`, which must be on this machine."""
    with tempfile.NamedTemporaryFile("w", prefix=_PREFIX, dir=_FOLDER) as file:
        secret = secrets.token_hex(16)
        file.write(f"{secret} {server[0]} {server[1]}")
        file.flush()
        yield f"{Path(file.name).name}:{secret}"


def holds(proof: str, listeners: Iterable[Endpoint]) -> bool:
    """Whether the proof is valid, and was made for one of `listeners`.

    `listeners` are the addresses on which this proxy takes requests. Their host may be 0.0.0.0 or ::.
    """
    if not (match := re.fullmatch(rf"({_PREFIX}[a-z0-9_]+):([0-9a-f]{{32}})", proof)):
        return False
    path, flags = Path(_FOLDER, match[1]), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with suppress(OSError, ValueError), open(path, "rb", opener=lambda name, _: os.open(name, flags)) as file:
        found = os.fstat(file.fileno())
        if found.st_uid not in (0, os.geteuid()) or found.st_mode & 0o077:
            return False
        secret, host, port = (file.read(256) or b"").decode("ascii").split()
        return hmac.compare_digest(secret, match[2]) and any(_takes(ours, (host, int(port))) for ours in listeners)
    return False


def _takes(listener: Endpoint, dialled: Endpoint) -> bool:
    ours, theirs = _ip(listener[0]), _ip(dialled[0])
    return listener[1] == dialled[1] and (ours == theirs or (ours.is_unspecified and ours.version == theirs.version))


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Parses an IP address, and unwraps the IPv4-mapped form in which a dual-stack socket reports IPv4."""
    address = ipaddress.ip_address(host)
    return getattr(address, "ipv4_mapped", None) or address
