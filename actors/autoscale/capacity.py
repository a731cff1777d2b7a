"""How many workers some traffic needs, by their step-time models. Pure.

A mean would hide bursts. So prompts and media are replayed second by second through a queue with the workers' speed,
and what could not be done before its first token is due counts as late. Streams last long enough for their mean to do.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil, inf

from ray_epd.configs.schema import Role, Split
from ray_epd.connectors.messages import Speeds
from ray_epd.connectors.messages.speeds import GAP_SHARE
from ray_epd.connectors.messages.traffic import Traffic

FULL = 0.85  # of a worker's time, cache or places; the rest is for what the model leaves out
_WORTH_AN_ENCODER = 0.5  # of a device's time. Below that, media are better left to the workers that compute prompts
_WAIT_SHARE = 0.8  # of the time to the first token, as the queues allow
_LEAST_LEFT = 0.1  # of a worker's time, even if its bare steps miss the gap


@dataclass(frozen=True)
class Kind:
    """The workers of one role."""

    speeds: Speeds
    devices: float = 1  # that each takes
    kv_tokens: float = inf
    streams: float = inf  # that each runs at a time
    least: int = 0  # workers
    most: int = 1 << 20

    def bounded(self, count: int) -> int:
        return max(self.least, min(self.most, count))


@dataclass(frozen=True)
class Supply:
    kinds: Mapping[Role, Kind]  # of all three roles
    split: Split
    gap: float  # the target, in seconds


@dataclass(frozen=True)
class Needs:
    replicas: dict[Role, int]
    filled: dict[Role, float]  # how many workers each role's own kind of work would fill


def filled(traffic: Traffic, seconds: float, supply: Supply) -> dict[Role, float]:
    """How many workers each role's own kind of work would fill, with no margin."""
    kinds = supply.kinds
    return {
        "encoder": traffic.embeddings * kinds["encoder"].speeds.embedding / seconds,
        "prefill": _prompt_seconds(traffic, kinds["prefill"].speeds) / seconds,
        "decode": _StreamLoad(traffic, seconds, supply).workers(),
    }


def filled_unsplit(traffic: Traffic, seconds: float, supply: Supply) -> float:
    """How many decode workers would be filled if they did all of it."""
    speeds = supply.kinds["decode"].speeds
    rest = _prompt_seconds(traffic, speeds) + traffic.embeddings * speeds.embedding
    return _StreamLoad(traffic, seconds, supply).workers(rest / seconds)


def needs(series: Sequence[Traffic], supply: Supply, growth: float, tolerance: float, decodes: int = 0) -> Needs:
    """The fewest workers for `growth` times this traffic, which has one entry for each second.

    `tolerance` is the share of the work that may be late. So many `decodes` are there anyway, and lend what they spare.
    """
    total, seconds, kinds = Traffic.total(series), len(series), supply.kinds
    # While answers pile up, fewer tokens are generated than are asked for.
    piling = min(2.0, (total.requests + 10) / (total.ended + 10))
    streams = _StreamLoad(total, seconds / max(growth, piling), supply)
    shares = filled(total, seconds / growth, supply)
    shares["decode"] = streams.workers()
    decode = kinds["decode"].bounded(ceil(shares["decode"] / FULL))
    most_prefill = 0 if supply.split == "never" else kinds["prefill"].most
    speeds = kinds["prefill" if most_prefill else "decode"].speeds
    alone = (_prompt_seconds(total, speeds) + total.embeddings * speeds.embedding) / (total.requests or 1)
    wait = max(alone, _WAIT_SHARE * total.first_token / (total.requests or 1) - alone)

    encoder = kinds["encoder"].least
    if _wants_encoders(total, shares["encoder"], supply):
        media = [growth * t.embeddings * kinds["encoder"].speeds.embedding for t in series]
        encoder = kinds["encoder"].bounded(ceil(shares["encoder"] / FULL))
        while encoder < kinds["encoder"].most and not _keeps_up(media, encoder, wait, tolerance):
            encoder += 1
    encoded = min(1.0, encoder / shares["encoder"]) if shares["encoder"] and supply.split != "never" else 0.0

    prompts = [growth * (_prompt_seconds(t, speeds) + (1 - encoded) * t.embeddings * speeds.embedding) for t in series]
    prefill, lends = kinds["prefill"].least, supply.split != "always" or not most_prefill
    rate = kinds["prefill" if most_prefill else "decode"].speeds.token / kinds["decode"].speeds.token
    while not _keeps_up(
        prompts, prefill * bool(most_prefill) + lends * rate * streams.spare(max(decode, decodes)), wait, tolerance
    ):
        if prefill < most_prefill:
            prefill += 1
        elif lends and decode < kinds["decode"].most:
            decode += 1
        else:
            break
    if not most_prefill:  # so the prompts are decode's work
        shares["decode"], shares["prefill"] = streams.workers(sum(prompts) / seconds), 0.0
    return Needs({"encoder": encoder, "prefill": prefill, "decode": decode}, shares)


def _wants_encoders(total: Traffic, share: float, supply: Supply) -> bool:
    """Whether media are much of the work, or an item is too large to be encoded between two tokens of a stream."""
    encoder, decode = supply.kinds["encoder"], supply.kinds["decode"]
    if not total.items or supply.split == "never":
        return False
    stalls = total.embeddings / total.items * encoder.speeds.embedding > decode.speeds.room(supply.gap, 1, 0)
    return stalls or share >= _WORTH_AN_ENCODER or supply.split == "always"


def _prompt_seconds(traffic: Traffic, speeds: Speeds) -> float:
    return traffic.tokens * speeds.token + traffic.pairs * speeds.pair


def _keeps_up(work: Sequence[float], workers: float, wait: float, tolerance: float) -> bool:
    """`work` has the seconds of it that arrive in each second."""
    if (total := sum(work)) > FULL * workers * len(work):
        return False
    queue = late = 0.0
    longest = workers * wait
    for arrived in work:
        queue = max(0.0, queue + arrived - workers)
        if queue > longest:
            late, queue = late + queue - longest, longest
    return late <= tolerance * total


class _StreamLoad:
    """The fixed part of a step is paid as often as the gap asks, or so often that the streams fit the cache and places.

    The quicker the steps, the sooner a stream ends, and so the fewer are open.
    """

    def __init__(self, traffic: Traffic, seconds: float, supply: Supply) -> None:
        kind = supply.kinds["decode"]
        speeds, tokens, context = kind.speeds, traffic.generated / seconds, traffic.context / seconds
        self._work = tokens * speeds.stream + context * speeds.context
        self._left = max(_LEAST_LEFT, 1 - speeds.step / (GAP_SHARE * supply.gap)) if tokens else 1.0
        self._to_fit = speeds.step * max(context / kind.kv_tokens, tokens / kind.streams)

    def workers(self, other_work: float = 0.0) -> float:
        work = self._work + other_work
        return max(work / self._left, work + self._to_fit)

    def spare(self, workers: int) -> float:
        """The workers' time that is left for prompts."""
        return max(0.0, min(workers * self._left, workers - self._to_fit) - self._work)
