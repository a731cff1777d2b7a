"""The load that a fleet is sized for, and shorter excerpts of it, which a search can afford to simulate many times."""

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

_RATE_SECONDS, _RATE_REQUESTS = 300, (1000, 10_000)  # a fixed-rate load lasts this long, within these request counts
# A closed-loop load has `ROUNDS` requests for each client, and at least `_FEWEST_REQUESTS` after the first round.
ROUNDS, _FEWEST_REQUESTS = 10, 100
_SPAN_S = 300  # the window in which a trace's busiest part is measured


@dataclass(frozen=True)
class OfferedLoad:
    arrivals: Sequence[Arrival]
    at_once: int | None = None  # closed-loop concurrency: each client sends a request when its last one has ended
    shape: Arrival | None = None  # the sizes that all requests have; None for a trace
    origin: str = ""  # the kind of file that it was read from
    notes: Sequence[str] = ()  # on what was left out of that file, or assumed

    @classmethod
    def of_log(cls, log: Log, rate: float | None = None, clients: int | None = None) -> Self:
        """Builds a load from a log. It keeps the log's arrival times, unless `rate` or `clients` is given."""
        arrivals = log.arrivals
        if not (log.has_times or rate or clients):
            raise DeploymentError("the requests have no `timestamp`; send them at a --rate or a --concurrency")
        if clients:
            arrivals = [arrival._replace(at=0.0, delay=None) for arrival in arrivals]
        elif rate:
            arrivals = workload.at_rate(arrivals if arrivals[-1].at else _at_random(arrivals), rate)
        return cls(arrivals, clients, origin=log.kind, notes=log.notes)

    @classmethod
    def at_rate(cls, shape: Arrival, rate: float, requests: int | None = None) -> Self:
        """Builds a load of equal requests with Poisson arrivals, as from many independent users."""
        requests = requests or min(max(round(rate * _RATE_SECONDS), _RATE_REQUESTS[0]), _RATE_REQUESTS[1])
        return cls(workload.at_rate(_at_random([shape] * requests), rate), shape=shape)

    @classmethod
    def of_clients(cls, shape: Arrival, clients: int) -> Self:
        """Builds a closed-loop load. The first answers differ in length, so that the clients do not run in lockstep."""
        first = [shape._replace(answer=max(1, shape.answer * (n + 1) // clients)) for n in range(clients)]
        return cls(first + [shape] * max(_FEWEST_REQUESTS, (ROUNDS - 1) * clients), clients, shape)

    def as_served(self, config: Config) -> Self:
        """Returns the load as this config serves it: without prefix hashes if prefix caching is off.

        Raises DeploymentError if a request has more images than the config allows.
        """
        most = settings.most_images(config)
        if most is not None and (refused := sum(len(arrival.images) > most for arrival in self.arrivals)):
            raise DeploymentError(f"{refused:,} requests have more than the {most} images of `limit_mm_per_prompt`")
        if settings.caches_prefixes(config):
            return self
        return replace(self, arrivals=[arrival._replace(hashes=()) for arrival in self.arrivals])

    @cached_property
    def rate(self) -> float:
        """Requests a second. A closed-loop load has no known rate, and counts as arriving within one second."""
        return len(self.arrivals) / max(1.0, self.arrivals[-1].at - self.arrivals[0].at)

    @cached_property
    def usual(self) -> TypicalSizes:
        """The load's mean sizes.

        Sequences are weighted by their output tokens and images by their tokens, since larger ones cause more work.
        """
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
        """Returns `requests` requests at `rate`. From a trace it takes the busiest stretch, with its bursts."""
        if self.shape:
            return self.at_rate(self.shape, rate, requests)
        arrivals = self.busiest(requests).arrivals
        if arrivals[0].at == arrivals[-1].at:
            arrivals = [arrival._replace(at=number) for number, arrival in enumerate(arrivals)]
        return OfferedLoad(workload.at_rate(arrivals, rate))

    def busiest(self, requests: int) -> "OfferedLoad":
        """Returns `requests` consecutive requests, centred on the busiest minutes."""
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
