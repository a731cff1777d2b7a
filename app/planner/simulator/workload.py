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

    @property
    def prompt(self) -> int:
        return self.text + sum(self.images)

    def placed_images(self) -> Iterator[tuple[int, int, int | None]]:
        """Yields each image's offset in the prompt, its tokens and its id."""
        offsets = self.image_offsets or accumulate(self.images, initial=0)
        return zip(offsets, self.images, self.image_ids or repeat(None), strict=False)


def at_rate(arrivals: Sequence[Arrival], rate: float) -> list[Arrival]:
    """The same requests from time 0, with time compressed or stretched to a mean of `rate` a second."""
    start = arrivals[0].at
    scale = len(arrivals) / rate / ((arrivals[-1].at - start) or 1)
    return [arrival._replace(at=(arrival.at - start) * scale) for arrival in arrivals]
