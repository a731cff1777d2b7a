"""Keeps apart what different API keys, and different values of `cache_salt`, leave in caches.

Every cache knows an entry by a name that is made within the request's *namespace*. A request with no salt, to an
application with at most one key, has the empty namespace.
"""

import hashlib


def name_in(namespace: str, *parts: object) -> str:
    """A digest of all arguments, which are JSON values. Each is quoted, so no other arguments give the same text."""
    return hashlib.sha256(ascii((namespace, *parts)).encode()).hexdigest()


def narrowed(namespace: str, kind: str, value: object) -> str:
    """The part of `namespace` that belongs to one value of this kind, such as a salt. With no value, the whole."""
    return name_in(namespace, kind, value) if value else namespace
