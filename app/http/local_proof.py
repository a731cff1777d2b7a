"""Lets a command prove that it runs on a proxy's machine, and as the proxy's user or root.

The command writes a secret to a file that only it can read, and sends both the file's name and the secret. Where a
request comes from proves nothing: every user of a machine reaches loopback, and so does a tunnel.
"""

import hmac
import os
import re
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_FOLDER = "/tmp"  # not TMPDIR, which may differ between the two
_PREFIX = "epd-apply-"


@contextmanager
def offered() -> Iterator[str]:
    """Yields a proof that holds until the block ends."""
    with tempfile.NamedTemporaryFile("w", prefix=_PREFIX, dir=_FOLDER) as file:
        file.write(secret := secrets.token_hex(16))
        file.flush()
        yield f"{Path(file.name).name}:{secret}"


def holds(proof: str) -> bool:
    if not (match := re.fullmatch(rf"({_PREFIX}[a-z0-9_]+):([0-9a-f]{{32}})", proof)):
        return False
    path = Path(_FOLDER, match[1])
    with suppress(OSError), os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        found = os.fstat(file.fileno())
        is_ours = found.st_uid in (0, os.geteuid()) and not found.st_mode & 0o077
        return is_ours and hmac.compare_digest(file.read(64) or b"", match[2].encode())
    return False
