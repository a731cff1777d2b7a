"""Chooses the application for a request. These are pure functions, so all gateway replicas choose alike."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Backend:
    """What the gateway last knew of one application."""

    name: str
    share: float
    prefix: str | None = None  # its route prefix with no slash at the end, or None if Serve has no such application
    health: Literal["up", "silent", "down"] = "down"  # "silent": /health gave no answer, which may only mean load
    models: tuple[str, ...] = ()  # kept while it is down, so that its clients get a 503 and not a 404


def serving(backends: Iterable[Backend], model: str | None) -> list[Backend]:
    """Returns the applications that have this model. No model means the first model of the first application."""
    backends = list(backends)
    model = model or next(iter(backends[0].models), None)
    return [backend for backend in backends if model in backend.models]


def ranked(backends: Iterable[Backend], conversation: str) -> list[Backend]:
    """Returns the applications that are not down, in the order in which to try them for this conversation.

    This is weighted rendezvous hashing. Each application comes first for its share of all conversations. When one
    share grows, conversations move only to that application.
    """
    usable = [backend for backend in backends if backend.health != "down"]
    return sorted(usable, key=lambda backend: (backend.health != "up", _distance(backend, conversation)))


def _distance(backend: Backend, conversation: str) -> float:
    """Returns a repeatable draw from the exponential distribution whose rate is the application's share."""
    digest = hashlib.sha256(f"{backend.name}\0{conversation}".encode()).digest()
    uniform = (int.from_bytes(digest[:6]) + 1) / 2**48
    return -math.log(uniform) / backend.share
