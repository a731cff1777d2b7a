"""What the proxies measure of their requests, for the autoscaler, for the page's last hour and for `epd profile`."""

from collections.abc import Iterable
from typing import NamedTuple

from ray_epd.configs.schema import Role
from ray_epd.connectors.records import Message, Record
from ray_epd.connectors.step_time import Speeds


class Traffic(NamedTuple):
    """Sums over some span of time. Work counts as it arrives, and not when a worker gets to it."""

    requests: float = 0
    first_token: float = 0  # their targets, in seconds
    items: float = 0  # of media, that no cache has
    embeddings: float = 0  # of those items
    tokens: float = 0  # of prompts, that no cache has
    pairs: float = 0  # of such a token and an earlier one
    generated: float = 0  # tokens of answers
    context: float = 0  # tokens that those have attended to
    ended: float = 0  # requests
    judged: float = 0  # requests that have kept or missed their targets
    missed: float = 0
    waiting: float = 0  # requests that had no token yet, at the span's end

    @staticmethod
    def total(parts: Iterable["Traffic"]) -> "Traffic":
        return Traffic(*map(sum, zip(*parts, strict=True)))


class TakeTraffic(Message, frozen=True):
    """From the fleet to a proxy.

    Replies: TrafficSample, with what has come since the last such call.
    """


class TrafficSample(Message, frozen=True):
    traffic: Traffic
    speeds: dict[Role, Speeds]  # of a typical worker, for each role that has a ready one
    gap: float  # the target in effect


class HistoryPoint(Record, frozen=True):
    time: float  # by the wall clock; the counts of requests are those since the point before
    workers: dict[Role, int]  # ready
    judged: int
    within: int


class Sent(Record, frozen=True, array_like=True):
    """The sizes of one sequence that has ended."""

    at: float  # when it arrived, by the wall clock
    text: int  # tokens
    answer: int
    images: tuple[int, ...]  # the embeddings of each item
    hashes: bytes  # `HASH_BYTES` for each whole `TRACE_BLOCK` of the prompt
    image_offsets: tuple[int, ...] = ()  # the tokens before each item
    image_keys: tuple[bytes, ...] = ()  # `HASH_BYTES` that stand for each one's content


TRACE_BLOCK, HASH_BYTES = 512, 8
TRACE_FORMAT = 2  # lines without a `format` have the first


class GetSent(Message, frozen=True):
    """To a proxy for its recent requests, or to the fleet for those of all proxies.

    Replies: SentLately.
    """


class SentLately(Message, frozen=True):
    requests: list[Sent]
