"""The load that a fleet is sized for, and the samples of it that a search can afford."""

import random
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from statistics import fmean
from typing import Self

from ray_epd.app.planner import settings
from ray_epd.app.planner.logs.reader import Log
from ray_epd.app.planner.roofline import TypicalSizes
from ray_epd.app.planner.simulator import workload
from ray_epd.app.planner.simulator.workload import Arrival
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import Config

_RATE_SECONDS, _RATE_REQUESTS = 300, (1000, 10_000)  # how long a load of one rate lasts, within these bounds
ROUNDS, _FEWEST_REQUESTS = 10, 100  # that each client of a fixed number sends, and all of them
_SPAN_S = 300  # of a trace, over which its busiest part is judged


@dataclass(frozen=True)
class OfferedLoad:
    arrivals: Sequence[Arrival]
    at_once: int | None = None  # so many clients each send their next request when the last has ended
    shape: Arrival | None = None  # of all requests, unless it is a trace
    origin: str = ""  # the kind of file that it was read from
    notes: Sequence[str] = ()  # on what was left out of that file, or assumed

    @classmethod
    def of_log(cls, log: Log, rate: float | None = None, clients: int | None = None) -> Self:
        """At the log's own times, unless a rate or a number of clients is given."""
        arrivals = log.arrivals
        if not (log.has_times or rate or clients):
            raise DeploymentError("the requests have no `timestamp`; send them at a --rate or a --concurrency")
        if clients:
            arrivals = [arrival._replace(at=0.0) for arrival in arrivals]
        elif rate:
            arrivals = workload.at_rate(arrivals if arrivals[-1].at else _at_random(arrivals), rate)
        return cls(arrivals, clients, origin=log.kind, notes=log.notes)

    @classmethod
    def at_rate(cls, shape: Arrival, rate: float, requests: int | None = None) -> Self:
        """At random times, as from many independent users."""
        requests = requests or min(max(round(rate * _RATE_SECONDS), _RATE_REQUESTS[0]), _RATE_REQUESTS[1])
        return cls(workload.at_rate(_at_random([shape] * requests), rate), shape=shape)

    @classmethod
    def of_clients(cls, shape: Arrival, clients: int) -> Self:
        """The first answers are cut to different lengths, or the clients would stay in step, as real ones do not."""
        first = [shape._replace(answer=max(1, shape.answer * (n + 1) // clients)) for n in range(clients)]
        return cls(first + [shape] * max(_FEWEST_REQUESTS, (ROUNDS - 1) * clients), clients, shape)

    def as_served(self, config: Config) -> Self:
        """Without the prefixes that these workers would not cache. Raises DeploymentError if they would refuse some."""
        most = settings.most_images(config)
        if most is not None and (refused := sum(len(arrival.images) > most for arrival in self.arrivals)):
            raise DeploymentError(f"{refused:,} requests have more than the {most} images of `limit_mm_per_prompt`")
        if settings.caches_prefixes(config):
            return self
        return replace(self, arrivals=[arrival._replace(hashes=()) for arrival in self.arrivals])

    @cached_property
    def rate(self) -> float:
        """Requests a second. Of a fixed number of clients it is not known, and reads as all in one second."""
        return len(self.arrivals) / max(1.0, self.arrivals[-1].at - self.arrivals[0].at)

    @cached_property
    def usual(self) -> TypicalSizes:
        """Each size is weighted by the work that it brings."""
        arrivals, images = self.arrivals, [size for arrival in self.arrivals for size in arrival.images]
        return TypicalSizes(
            prompt=fmean(arrival.prompt for arrival in arrivals),
            sequence=fmean([a.prompt + a.answer / 2 for a in arrivals], [a.answer for a in arrivals]),
            image=fmean(images, images) if images else 0.0,
            images=len(images) / sum(bool(arrival.images) for arrival in arrivals) if images else 1.0,
        )

    @cached_property
    def answer(self) -> float:
        return fmean(arrival.answer for arrival in self.arrivals)

    def sped_up(self, rate: float, requests: int) -> "OfferedLoad":
        """So many requests at this rate. Of a trace they are the busiest stretch, with its bursts and prefixes."""
        if self.shape:
            return self.at_rate(self.shape, rate, requests)
        arrivals = self.busiest(requests).arrivals
        if arrivals[0].at == arrivals[-1].at:
            arrivals = [arrival._replace(at=number) for number, arrival in enumerate(arrivals)]
        return OfferedLoad(workload.at_rate(arrivals, rate))

    def busiest(self, requests: int) -> "OfferedLoad":
        """So many requests in a row, around the busiest minutes."""
        start = max(0, min(self._peak - requests // 2, len(self.arrivals) - requests))
        return replace(self, arrivals=self.arrivals[start : start + requests])

    @cached_property
    def _peak(self) -> int:
        times, tokens = [a.at for a in self.arrivals], [0, *accumulate(a.prompt for a in self.arrivals)]
        ends = [bisect_left(times, at + _SPAN_S) for at in times]
        first = max(range(len(times)), key=lambda n: tokens[ends[n]] - tokens[n])
        return 0 if self.shape else (first + ends[first]) // 2


def _at_random(arrivals: Sequence[Arrival]) -> list[Arrival]:
    chance = random.Random(0)
    times = accumulate(chance.expovariate(1) for _ in arrivals)
    return [arrival._replace(at=at) for arrival, at in zip(arrivals, times, strict=True)]
