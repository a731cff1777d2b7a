"""The requests of a simulation: their sizes, and when they arrive."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from ray_epd.connectors.messages.traffic import TRACE_BLOCK

BLOCK = TRACE_BLOCK  # tokens for each of a trace's `hash_ids`, and so in each block of a simulated cache


class Arrival(NamedTuple):
    at: float  # seconds
    text: int  # tokens
    answer: int  # tokens
    pictures: tuple[int, ...] = ()  # the tokens of each; they come before the text, and none is ever seen again
    hashes: tuple[str, ...] = ()  # one for each whole block of the prompt; equal ones mean an equal prefix

    @property
    def prompt(self) -> int:
        return self.text + sum(self.pictures)


_Tokens = Annotated[int, msgspec.Meta(ge=0, le=1 << 30)]


class _TraceLine(msgspec.Struct):
    timestamp: float  # ms
    input_length: _Tokens  # of text
    output_length: _Tokens
    images: list[_Tokens] = []
    hash_ids: list[int] = []


def read(path: str | Path) -> list[Arrival]:
    """Reads a trace, which has a `_TraceLine` as JSON on each line. Raises ValueError or OSError."""
    arrivals, decoder = [], msgspec.json.Decoder(_TraceLine)
    for number, text in enumerate(Path(path).read_text("utf-8-sig").splitlines(), 1):
        if not text.strip():
            continue
        try:
            line = decoder.decode(text)
        except msgspec.DecodeError as error:
            raise ValueError(f"line {number} is not a request of a trace: {error}") from None
        tokens, pictures = max(1, line.input_length), tuple(filter(None, line.images))
        hashes = tuple(f"{block:016x}" for block in line.hash_ids[: tokens // BLOCK])
        arrivals.append(Arrival(line.timestamp / 1000, tokens, max(1, line.output_length), pictures, hashes))
    return sorted(arrivals, key=lambda arrival: arrival.at)


def at_rate(arrivals: Sequence[Arrival], rate: float) -> list[Arrival]:
    """The same requests from time 0, with time compressed or stretched to a mean of `rate` a second."""
    start = arrivals[0].at
    scale = len(arrivals) / rate / ((arrivals[-1].at - start) or 1)
    return [arrival._replace(at=(arrival.at - start) * scale) for arrival in arrivals]
