"""The requests of a comparison. An emulated run and its simulation get the very same ones."""

import math
import random
from itertools import groupby, pairwise
from pathlib import Path

from benchmarks.emulated import models
from ray_epd.app.planner.load import OfferedLoad
from ray_epd.app.planner.logs import reader
from ray_epd.app.planner.simulator import workload
from ray_epd.app.planner.simulator.workload import BLOCK, Arrival

TARGETS = {"first_token": 2.0, "token_gap": 0.1}
GOOD_SHARE = 0.9
LEAST_REQUESTS, LEAST_S = 300, 60
FULL_HD = 2040  # embeddings of a 1080p image
SHAPES = {
    "short": Arrival(0, 256, 128),
    "chat": Arrival(0, 1000, 128),
    "images": Arrival(0, 100, 150, (FULL_HD,) * 4),
}
HELP = "`short`, `chat`, `images` (four of 1080p in a request), or the path of a trace"
_WORDS = [f"w{token}" for token in range(200, 150_000)]  # the tokens below are letters, and those above are special


def text(arrival, number):
    """Equal hashes give equal blocks, and the rest is this request's own."""
    words = [word for name in arrival.hashes for word in random.Random(name).choices(_WORDS, k=BLOCK)]
    return " ".join(words + random.Random(number).choices(_WORDS, k=arrival.text - len(words)))


def grid(embeddings):
    """The rows and columns of an image with about so many embeddings, at 16:9. Qwen's processors make at least 4."""
    rows = max(2, round(math.sqrt(embeddings * 9 / 16)))
    return rows, max(2, round(embeddings / rows))


class Load:
    def __init__(self, name):
        self.name, self._shape = Path(name).stem, SHAPES.get(name)
        self._trace = [] if self._shape else [_as_sent(arrival) for arrival in _spread(reader.read(name).arrivals)]
        self.has_images = any(arrival.images for arrival in self._trace or [self._shape])
        self.model = models.QWEN3_VL_4B if self.has_images else models.QWEN3_8B

    def at(self, rate, count=None):
        """A trace keeps its bursts, and its time is scaled to the rate. Other requests come at random times."""
        count = count or max(LEAST_REQUESTS, math.ceil(LEAST_S * rate))
        if self._shape:
            return OfferedLoad.at_rate(self._shape, rate, count)
        return OfferedLoad(workload.at_rate(self._trace[:count], rate))


def _spread(arrivals):
    """Requests with one timestamp come evenly until the next, since a trace's clock may tick only every few seconds."""
    ticks = [list(group) for _, group in groupby(arrivals, key=lambda arrival: arrival.at)]
    for tick, following in pairwise([*ticks, ticks[-1]]):
        period = (following[0].at - tick[0].at) / len(tick)
        yield from (arrival._replace(at=arrival.at + number * period) for number, arrival in enumerate(tick))


def _as_sent(arrival):
    """Images become rectangles of at most 1080p."""
    return arrival._replace(images=tuple(math.prod(grid(min(size, FULL_HD))) for size in arrival.images))
