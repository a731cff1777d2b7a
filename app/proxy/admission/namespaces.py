"""Isolates the cache entries of different tenants and API keys, and of different values of `cache_salt`.

Every cache key includes the request's *namespace*. The namespace is empty if the request has no salt and no
named tenant, and the application has at most one API key.
"""

import hashlib


def name_in(namespace: str, *parts: object) -> str:
    """Returns a digest of all arguments, which are JSON values. Each is quoted, so the encoding is unambiguous."""
    return hashlib.sha256(ascii((namespace, *parts)).encode()).hexdigest()


def narrowed(namespace: str, kind: str, value: object) -> str:
    """Returns the sub-namespace for one value of this kind, such as a salt, or `namespace` if there is no value."""
    return name_in(namespace, kind, value) if value else namespace
