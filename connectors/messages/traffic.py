"""What the proxies measure of their requests, for the autoscaler, the status, `epd profile` and the tenants' quotas."""

from collections.abc import Iterable
from typing import NamedTuple

from ray_epd.configs.schema import Role
from ray_epd.connectors.records import Message, Record
from ray_epd.connectors.step_time import Speeds


class Traffic(NamedTuple):
    """Sums over some span of time. Work counts as it arrives, and not when a worker gets to it."""

    requests: float = 0
    first_token: float = 0  # the sum of their TTFT targets, in seconds
    items: float = 0  # media items that no cache has
    embeddings: float = 0  # the embeddings of those items
    tokens: float = 0  # prompt tokens that no cache has
    pairs: float = 0  # attention pairs of those tokens
    generated: float = 0  # tokens of answers
    context: float = 0  # tokens that the generated tokens have attended to
    ended: float = 0  # requests that have ended
    judged: float = 0  # requests that are known to have met or missed the SLO
    missed: float = 0
    waiting: float = 0  # requests that had no token yet, at the span's end

    @staticmethod
    def total(parts: Iterable["Traffic"]) -> "Traffic":
        return Traffic(*map(sum, zip(*parts, strict=True)))


class TakeTraffic(Message, frozen=True):
    """From the fleet to a proxy: collects the proxy's traffic counts.

    Replies: TrafficSample, with what has come since the last such call.
    """


class TrafficSample(Message, frozen=True):
    traffic: Traffic
    speeds: dict[Role, Speeds]  # a typical worker's speeds, for each role that has a ready one
    gap: float  # the ITL target in effect, in seconds


class HistoryPoint(Record, frozen=True):
    time: float  # by the wall clock; the counts of requests are those since the point before
    workers: dict[Role, int]  # ready
    judged: int
    within: int  # of the `judged` requests, those that met the SLO


class Sent(Record, frozen=True, array_like=True):
    """The sizes of one finished sequence that a client has sent, without its content."""

    at: float  # when it arrived, by the wall clock
    text: int  # text tokens in the prompt
    answer: int  # generated tokens
    images: tuple[int, ...]  # the number of embeddings of each media item
    hashes: bytes  # a hash of `HASH_BYTES` bytes for every `TRACE_BLOCK` tokens of the prompt
    image_offsets: tuple[int, ...] = ()  # the tokens before each item
    image_keys: tuple[bytes, ...] = ()  # a hash of each item's content, `HASH_BYTES` long
    seconds: float = 0.0  # from its arrival to its end
    session: str = ""  # a digest of the client's name for its session, or else its proxy's name for that


TRACE_BLOCK, HASH_BYTES = 512, 8
TRACE_FORMAT = 2  # the version of the request log's format; lines without a `format` are of version 1


class GetSent(Message, frozen=True):
    """To a proxy for its recent requests, or to the fleet for those of all proxies.

    Replies: SentLately.
    """


class SentLately(Message, frozen=True):
    requests: list[Sent]


class Spending(Record, frozen=True, array_like=True):
    """One tenant's tokens on one proxy."""

    per_minute: int  # its quota
    total: float  # since the proxy started; it falls when held tokens are given back
    confirmed: float  # `total` in the last report that was answered
    level: float  # of its bucket after that report, for a fleet that has just started


class TokensSpent(Message, frozen=True):
    """From a proxy to the fleet, for the tenants that have a quota.

    Replies: TokensLeft.
    """

    proxy: str
    tenants: dict[str, Spending]


class TokensLeft(Message, frozen=True):
    levels: dict[str, float]
    proxies: int  # how many share them


class TenantUse(NamedTuple):
    """Sums over requests that have ended."""

    requests: int = 0
    throttled: int = 0  # refused because of the quota
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt tokens
    output_tokens: int = 0
    media_items: int = 0
    judged: int = 0  # known to have met or missed the SLO
    within: int = 0

    @staticmethod
    def total(parts: Iterable["TenantUse"]) -> "TenantUse":
        return TenantUse(*map(sum, zip(*parts, strict=True)))


class GetTenantUses(Message, frozen=True):
    """To a proxy for its last few minutes, or to the fleet for those of all proxies.

    Replies: TenantUses.
    """


class TenantUses(Message, frozen=True):
    by_tenant: dict[str, TenantUse]

    @staticmethod
    def total(parts: Iterable["TenantUses"]) -> "TenantUses":
        sums: dict[str, TenantUse] = {}
        for part in parts:
            sums |= {name: TenantUse.total([sums.get(name, TenantUse()), use]) for name, use in part.by_tenant.items()}
        return TenantUses(sums)
