"""The keys under which the proxies and the fleet store traces. Pure.

A client chooses its request's id, and may repeat it. So a key is `<name>/<tenant>/<arrival>`: a hash of the id, whose
request it was, and a part that no other request shares. A search by id is a search for the beginning of a key.
"""

import secrets
from collections.abc import Iterable


def new(name: str, tenant: str, arrived_at: float) -> str:
    return f"{beginning(name, tenant)}{arrived_at:020.6f}-{secrets.token_hex(4)}"


def beginning(name: str, tenant: str | None) -> str:
    """How the keys of this name begin: those of one tenant, or with None everyone's."""
    return f"{name}/" if tenant is None else f"{name}/{tenant}/"


def belongs_to(key: str, tenant: str | None) -> bool:
    """Every key belongs to the tenant None."""
    return tenant is None or f"/{tenant}/" in key


def best(keys: Iterable[str], beginnings: tuple[str, ...]) -> str | None:
    """Returns the latest request's key among those with the first beginning that any key has."""
    found = [key for key in keys if key.startswith(beginnings)]
    for wanted in beginnings:
        if matches := [key for key in found if key.startswith(wanted)]:
            return max(matches, key=lambda key: key.rpartition("/")[2])
    return None
