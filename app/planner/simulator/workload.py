"""The requests of a simulation: their sizes, and when they arrive."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, repeat
from typing import NamedTuple

from ray_epd.connectors.messages.traffic import TRACE_BLOCK

BLOCK = TRACE_BLOCK  # tokens for each of a trace's `hash_ids`, and so in each block of a simulated cache


class Arrival(NamedTuple):
    at: float  # seconds
    text: int  # tokens
    answer: int  # tokens
    images: tuple[int, ...] = ()  # the tokens of each
    hashes: tuple[str, ...] = ()  # one for each whole block of the prompt; equal ones mean an equal prefix
    image_offsets: tuple[int, ...] = ()  # the tokens of the prompt before each image; without any, images come first
    image_ids: tuple[int | None, ...] = ()  # equal ids mean the same image; an image with no id is used only once
    session: int | None = None
    delay: float | None = None  # if given, it is sent so many seconds after its session's last answer, and not `at`

    @property
    def prompt(self) -> int:
        return self.text + sum(self.images)

    def placed_images(self) -> Iterator[tuple[int, int, int | None]]:
        """Yields each image's offset in the prompt, its tokens and its id."""
        offsets = self.image_offsets or accumulate(self.images, initial=0)
        return zip(offsets, self.images, self.image_ids or repeat(None), strict=False)


def next_turns(arrivals: Sequence[Arrival]) -> dict[int, int]:
    """Maps a request's index to that of the request which waits for its answer, if there is one."""
    latest, following = dict[int, int](), {}
    for serial, arrival in enumerate(arrivals):
        if arrival.session is not None:
            if arrival.delay is not None and arrival.session in latest:
                following[latest[arrival.session]] = serial
            latest[arrival.session] = serial
    return following


def at_rate(arrivals: Sequence[Arrival], rate: float) -> list[Arrival]:
    """The same requests from time 0, with time compressed or stretched to a mean of `rate` a second.

    No request then waits for its session's last answer, since the rate would depend on the fleet.
    """
    start = arrivals[0].at
    scale = len(arrivals) / rate / ((arrivals[-1].at - start) or 1)
    return [arrival._replace(at=(arrival.at - start) * scale, delay=None) for arrival in arrivals]
