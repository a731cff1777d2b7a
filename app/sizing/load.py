"""The load that a fleet is sized for, and the samples of it that a search can afford."""

import random
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Self

from ray_epd.app.planning import workload
from ray_epd.app.planning.workload import Arrival
from ray_epd.app.sizing.roofline import Usual
from ray_epd.configs.errors import DeploymentError

_RATE_SECONDS, _RATE_REQUESTS = 300, (1000, 10_000)  # how long a load of one rate lasts, within these bounds
_ROUNDS, _FEWEST_REQUESTS = 10, 100  # that each client of a fixed number sends, and all of them
_SPAN_S = 300  # of a trace, over which its busiest part is judged


@dataclass(frozen=True)
class OfferedLoad:
    arrivals: Sequence[Arrival]
    at_once: int | None = None  # so many clients each send their next request when the last has ended
    shape: Arrival | None = None  # of all requests, unless it is a trace

    @classmethod
    def from_trace(cls, path: Path) -> Self:
        try:
            arrivals = workload.read(path)
        except UnicodeDecodeError:
            raise DeploymentError(f"cannot read {path}: save the file as UTF-8") from None
        except (OSError, ValueError) as error:
            raise DeploymentError(f"cannot read {path}: {error}") from None
        if not arrivals:
            raise DeploymentError(f"{path} has no requests")
        return cls(arrivals)

    @classmethod
    def at_rate(cls, shape: Arrival, rate: float, requests: int | None = None) -> Self:
        """At random times, as from many independent users."""
        requests = requests or min(max(round(rate * _RATE_SECONDS), _RATE_REQUESTS[0]), _RATE_REQUESTS[1])
        chance = random.Random(0)
        times = accumulate(chance.expovariate(1) for _ in range(requests))
        return cls(workload.at_rate([shape._replace(at=at) for at in times], rate), shape=shape)

    @classmethod
    def of_clients(cls, shape: Arrival, clients: int) -> Self:
        """The first answers are cut to different lengths, or the clients would stay in step, as real ones do not."""
        first = [shape._replace(answer=max(1, shape.answer * (n + 1) // clients)) for n in range(clients)]
        return cls(first + [shape] * max(_FEWEST_REQUESTS, (_ROUNDS - 1) * clients), clients, shape)

    @cached_property
    def rate(self) -> float:
        """Requests a second. Of a fixed number of clients it is not known, and reads as all in one second."""
        return len(self.arrivals) / max(1.0, self.arrivals[-1].at - self.arrivals[0].at)

    @cached_property
    def usual(self) -> Usual:
        """Each size is weighted by the work that it brings."""
        arrivals, pictures = self.arrivals, [size for arrival in self.arrivals for size in arrival.pictures]
        return Usual(
            prompt=fmean(arrival.prompt for arrival in arrivals),
            sequence=fmean([a.prompt + a.answer / 2 for a in arrivals], [a.answer for a in arrivals]),
            picture=fmean(pictures, pictures) if pictures else 0.0,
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
