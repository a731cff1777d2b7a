"""The keys under which the proxies and the fleet store traces. Pure.

A client chooses its request's id, and may repeat it. So a key is `<name>/<tenant>/<arrival>`: a hash of the id, the
tenant, and the time of arrival with a random suffix. A search by id is a search for a prefix of the key.
"""

import secrets
from collections.abc import Iterable


def new(name: str, tenant: str, arrived_at: float) -> str:
    return f"{beginning(name, tenant)}{arrived_at:020.6f}-{secrets.token_hex(4)}"


def beginning(name: str, tenant: str | None) -> str:
    """Returns the prefix of the keys with this name: those of one tenant, or of all if `tenant` is None."""
    return f"{name}/" if tenant is None else f"{name}/{tenant}/"


def belongs_to(key: str, tenant: str | None) -> bool:
    """Whether the key is this tenant's. None stands for any tenant."""
    return tenant is None or f"/{tenant}/" in key


def best(keys: Iterable[str], beginnings: tuple[str, ...]) -> str | None:
    """Finds the first of `beginnings` that any key starts with, and returns the latest request's key among those."""
    found = [key for key in keys if key.startswith(beginnings)]
    for wanted in beginnings:
        if matches := [key for key in found if key.startswith(wanted)]:
            return max(matches, key=lambda key: key.rpartition("/")[2])
    return None
