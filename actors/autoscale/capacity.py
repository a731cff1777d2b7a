"""Computes how many workers of each role some traffic needs, from their step-time models. Pure."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil, inf

from ray_epd.configs.schema import Role, Split
from ray_epd.connectors.messages import Speeds
from ray_epd.connectors.messages.traffic import Traffic
from ray_epd.connectors.step_time import GAP_SHARE

# The highest utilisation (of time, KV cache or `max_num_seqs`) that is planned for encoders and for decode's streams.
FULL = 0.85
# An encoder worker is started once encoding takes the first of these shares of a device's time, and kept while it takes
# the second. Below that, the workers that compute prompts do the encoding.
_WORTH_AN_ENCODER, _WORTH_KEEPING = 0.7, 0.35
# The least share of a decode worker's time that counts as usable, even if a step's fixed cost alone misses the ITL
# target.
_LEAST_LEFT = 0.1


@dataclass(frozen=True)
class RoleCapacity:
    """The speeds and limits of one role's workers. For data-parallel ranks, a "worker" here is a whole replica."""

    speeds: Speeds
    devices: float = 1  # per worker
    kv_tokens: float = inf
    streams: float = inf  # the most that one worker runs at a time
    least: int = 0  # the bounds on the number of workers
    most: int = 1 << 20

    def bounded(self, count: int) -> int:
        return max(self.least, min(self.most, count))

    def times(self, workers: int) -> "RoleCapacity":
        """The capacity of a replica that has so many workers like this one, if they get even shares of the work."""
        speeds = self.speeds.shared_by(workers)
        return replace(self, speeds=speeds, kv_tokens=self.kv_tokens * workers, streams=self.streams * workers)


@dataclass(frozen=True)
class FleetCapacity:
    kinds: Mapping[Role, RoleCapacity]  # of all three roles
    split: Split
    gap: float  # the ITL target, in seconds

    @property
    def has_prefill(self) -> bool:
        return self.split != "never" and self.kinds["prefill"].most > 0


def filled(traffic: Traffic, seconds: float, supply: FleetCapacity) -> dict[Role, float]:
    """Returns how many workers each role's own work (media, prompts or streams) would fully use, with no margin."""
    kinds = supply.kinds
    return {
        "encoder": traffic.embeddings * kinds["encoder"].speeds.encoding / seconds,
        "prefill": _prompt_seconds(traffic, kinds["prefill"].speeds) / seconds,
        "decode": _StreamLoad(traffic, seconds, supply).workers(),
    }


def filled_unsplit(traffic: Traffic, seconds: float, supply: FleetCapacity) -> float:
    """Returns how many decode workers the traffic would fully use without disaggregation."""
    speeds = supply.kinds["decode"].speeds
    rest = _prompt_seconds(traffic, speeds) + traffic.embeddings * speeds.embedding
    return _StreamLoad(traffic, seconds, supply).workers(rest / seconds)


class Workload:
    """Traffic at `margin` times its measured rate. Each method returns a fractional number of workers for it."""

    def __init__(self, traffic: Traffic, seconds: float, supply: FleetCapacity, margin: float) -> None:
        self._traffic, self._seconds, self._supply = traffic, seconds / margin, supply
        # While requests arrive faster than they end, the generated tokens understate the demand, so scale them up.
        arrivals_per_end = min(2.0, (traffic.requests + 10) / (traffic.ended + 10))
        # A KV cache is in effect full once the next request does not fit, so about one request's tokens stay unused.
        unused = min(traffic.context / (traffic.generated or 1), supply.kinds["decode"].kv_tokens / 2)
        self._streams = _StreamLoad(traffic, self._seconds / max(1.0, arrivals_per_end), supply, unused)

    def encoders(self, present: int) -> float:
        """Returns the encoder workers needed.

        Under `split: auto` that is 0, unless encoding is much of the work, or an average item takes too long to
        encode within the ITL target.
        """
        traffic, supply = self._traffic, self._supply
        if not traffic.items or supply.split == "never":
            return 0.0
        speeds = supply.kinds["encoder"].speeds
        seconds = traffic.embeddings * speeds.encoding
        stalls = traffic.embeddings * speeds.embedding / traffic.items > supply.kinds["decode"].speeds.room(
            supply.gap, 1, 0
        )
        is_much = seconds / self._seconds >= (_WORTH_KEEPING if present else _WORTH_AN_ENCODER)
        return seconds / self._seconds / FULL if stalls or is_much or supply.split == "always" else 0.0

    def streams(self) -> float:
        """Returns the decode workers needed if they compute no prompts."""
        return self._streams.workers() / FULL

    def prefills(self, encoders: int, decodes: int) -> float:
        """Returns the prefill workers needed. Under `split: auto`, the decode workers' spare time counts too."""
        lent = self._streams.spare(decodes) * self._prefill_speedup if self._supply.split == "auto" else 0.0
        return self._prompts("prefill", encoders) - lent

    def decodes(self, encoders: int, prefills: int) -> float:
        """Returns the decode workers needed if they also compute the prompts that the prefill workers cannot."""
        if not prefills:
            return self._streams.workers(self._prompts("decode", encoders))
        return self._streams.workers(max(0.0, self._prompts("prefill", encoders) - prefills) / self._prefill_speedup)

    @property
    def _prefill_speedup(self) -> float:
        """The seconds of a prefill worker that one second of a decode worker saves."""
        return self._supply.kinds["prefill"].speeds.token / self._supply.kinds["decode"].speeds.token

    def _prompts(self, role: Role, encoders: int) -> float:
        """Returns the `role` workers needed for all prompts, and for the media that the encoders leave."""
        kinds, traffic = self._supply.kinds, self._traffic
        needed = traffic.embeddings * kinds["encoder"].speeds.encoding
        available = encoders * self._seconds if self._supply.split != "never" else 0.0
        share_left = 1 - available / needed if needed > available else 0.0
        media = share_left * traffic.embeddings * kinds[role].speeds.embedding
        return (_prompt_seconds(traffic, kinds[role].speeds) + media) / self._seconds


def needs(
    at_least: Sequence[Workload], at_most: Sequence[Workload], present: Mapping[Role, int], supply: FleetCapacity
) -> dict[Role, int]:
    """Returns the replica counts nearest to the present ones that the workloads allow.

    A role grows until it serves every workload in `at_least`, and shrinks to what the largest in `at_most` needs.
    Between those two bounds it stays as it is.
    """
    kinds = supply.kinds

    def settled(role: Role, workers: Callable[[Workload], float]) -> int:
        least, most = (ceil(max(map(workers, loads))) for loads in (at_least, at_most))
        return kinds[role].bounded(max(least, min(most, present[role])))

    encoder = settled("encoder", lambda load: load.encoders(present["encoder"]))
    decode = settled("decode", Workload.streams)
    if not supply.has_prefill:
        decode = settled("decode", lambda load: max(load.streams(), load.decodes(encoder, 0)))
        return {"encoder": encoder, "prefill": kinds["prefill"].least, "decode": decode}
    prefill = settled("prefill", lambda load: load.prefills(encoder, decode))
    if prefill == kinds["prefill"].most and supply.split == "auto":
        decode = settled("decode", lambda load: max(load.streams(), load.decodes(encoder, prefill)))
    return {"encoder": encoder, "prefill": prefill, "decode": decode}


def _prompt_seconds(traffic: Traffic, speeds: Speeds) -> float:
    return traffic.tokens * speeds.token + traffic.pairs * speeds.pair


class _StreamLoad:
    """The load that streams put on the decode workers.

    A worker pays a step's fixed cost at least as often as the ITL target demands. If the open streams would then exceed
    its KV cache or `max_num_seqs`, it must step more often: quicker steps end each stream sooner, so fewer are open at
    a time.
    """

    def __init__(self, traffic: Traffic, seconds: float, supply: FleetCapacity, unused_kv_tokens: float = 0) -> None:
        kind = supply.kinds["decode"]
        speeds, tokens, context = kind.speeds, traffic.generated / seconds, traffic.context / seconds
        self._work = tokens * speeds.stream + context * speeds.context
        self._left = max(_LEAST_LEFT, 1 - speeds.step / (GAP_SHARE * supply.gap)) if tokens else 1.0
        self._to_fit = speeds.step * max(context / (kind.kv_tokens - unused_kv_tokens), tokens / kind.streams)

    def workers(self, other_work: float = 0.0) -> float:
        work = self._work + other_work
        return max(work / self._left, work + self._to_fit)

    def spare(self, workers: int) -> float:
        """The workers' time that is left for prompts."""
        return max(0.0, min(workers * self._left, workers - self._to_fit) - self._work)
