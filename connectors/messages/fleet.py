"""Calls between a proxy and the fleet. Each proxy dials the fleet, which calls back over the same link."""

from typing import Literal

from ray_epd.configs.schema import Role
from ray_epd.connectors.layout.prefix_keys import CacheSpec
from ray_epd.connectors.messages.engine_limits import EngineLimits
from ray_epd.connectors.records import Address, Message, Record

# Who is serving


class Member(Record, frozen=True, kw_only=True):
    """A worker, as the fleet lists it. The optional fields are filled in as it starts."""

    id: str
    role: Role
    state: Literal["placing", "configuring", "loading", "probing", "ready", "draining", "failed"]
    actor: str  # its name in Ray
    node: str | None = None
    pid: int | None = None
    devices: tuple[str, ...] = ()
    address: Address | None = None
    kv_tokens: int = 0  # the size of its cache
    cache: CacheSpec | None = None  # None if it shares no prefixes
    error: str | None = None
    takes_media: bool = False
    limits: EngineLimits = EngineLimits()


class ConnectorInfo(Record, frozen=True):
    """A connector, as the fleet lists it. Its address is that of its node's pool."""

    id: str
    node: str
    pid: int
    address: Address


class Watch(Message, frozen=True):
    """Makes a proxy known to the fleet for as long as the call is open.

    Replies: Members at once, and again after each change.
    """


class Members(Message, frozen=True, kw_only=True):
    workers: tuple[Member, ...] = ()
    connectors: tuple[ConnectorInfo, ...] = ()
    started: bool = False  # every configured worker has been ready
    wanted: dict[Role, int] = {}
    relabels: bool = False  # a worker can move between prefill and decode as it is
    guarded: bool = False  # the fleet has an API key


class ProxyStarted(Message, frozen=True):
    """Says that a proxy can serve, or why it cannot. The fleet's own start waits for the first of these.

    Replies: nothing.
    """

    error: str | None


class Scale(Message, frozen=True):
    """Sets how many workers these roles should have.

    Replies: Scaled, before any worker has started or left, or Refused.
    """

    replicas: dict[Role, int]


class Scaled(Message, frozen=True):
    replicas: dict[Role, int]  # wanted from now on, of every role


class Refused(Message, frozen=True):
    reason: str


# Requests that crash engines; see `app/pipeline/quarantine.py`


class Charge(Record, frozen=True, kw_only=True):
    """A request's content was a suspect when this worker's engine crashed."""

    worker: str
    at: float  # by the wall clock
    cause: str
    alone: bool  # it was the only suspect
    sent: int  # tokens that the client had by then
    outputs: int  # that the job had given


class Charged(Message, frozen=True):
    """News of suspects, by fingerprint. As a call, it has the fleet pass the news on to every proxy.

    Replies: nothing.
    """

    charges: dict[str, tuple[Charge, ...]] = {}  # to add to those that are known
    acquitted: tuple[str, ...] = ()


class FollowCharges(Message, frozen=True):
    """Keeps a proxy's copy of the charges current.

    Replies: Charged with all that are known, and again with each change.
    """


class Try(Message, frozen=True):
    """Takes the turn to put a content on trial. Other copies of it wait while the call is open.

    Replies: YourTurn, which arrives after the news of the trial before.
    """

    fingerprint: str


class YourTurn(Message, frozen=True):
    pass


# Traces


class PutTraces(Message, frozen=True):
    """Gives the fleet the traces of requests that have ended, so that they outlive their proxy.

    Replies: nothing.
    """

    traces: dict[str, bytes]  # JSON, by key


class GetTrace(Message, frozen=True):
    """To the fleet, which passes it on to the proxies if it lacks the trace.

    Replies: a Blob of JSON, or nothing.
    """

    ids: tuple[str, ...]  # any of these


class GetRecent(Message, frozen=True):
    """To a proxy for its latest traces, or to the fleet for those of all proxies.

    Replies: Recent.
    """


class Recent(Message, frozen=True):
    traces: list[bytes]


# Processed media items that a request names by `uuid` alone


class FindMedia(Message, frozen=True):
    """To the fleet, which passes it on to the proxies.

    Replies: MediaAt, or nothing if no proxy has the item.
    """

    name: bytes  # vLLM's hash of it


class MediaAt(Message, frozen=True):
    proxy: Address


class ReadMedia(Message, frozen=True):
    """To the proxy that MediaAt names.

    Replies: a Blob, or nothing if the item has been evicted since.
    """

    name: bytes
