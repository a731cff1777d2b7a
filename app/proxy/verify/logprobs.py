"""Measures the distance between the logprobs of two answers to one request, and how far is too far. Does no I/O.

Correct answers differ too, since a kernel's rounding depends on the shape of its batch. The mean difference over many
logprobs is a steady measure of that noise. The largest difference is not, and neither are the chosen tokens.
"""

from collections.abc import Iterable, Mapping, Sequence
from math import isfinite
from statistics import median
from typing import NamedTuple

from ray_epd.connectors.records import EngineFacts

FAR = 99.0  # the cap on a distance, and also the distance of answers that cannot be compared

# The minimum tolerance, by the least precise dtype in use. docs/verify.md has the measurements.
_FLOORS = {"float32": 0.01, "float16": 0.03, "bfloat16": 0.15}
_QUANTIZED_FLOOR = 0.25
_NOISE_FACTOR = 3  # the tolerance is this multiple of the median distance between runs without a hand-off
_NEAR_MISS = 3  # a distance of up to this multiple of the tolerance is a near miss
_WIDEST = 3  # the tolerance is at most this multiple of its minimum; a wider one would hide real faults


class Generated(NamedTuple):
    token: int
    top: Mapping[int, float]  # logprobs by token, the chosen one among them


def distance(ours: Sequence[Generated], theirs: Sequence[Generated]) -> float:
    """Returns the mean difference of the top logprobs, up to and including the first step whose tokens differ.

    Each answer adds only the amounts by which its logprobs exceed the other's, so a token that both list counts once.
    If an answer does not list a token, its lowest listed logprob is used for that token, since the true one is no
    higher.
    """
    total, shared = 0.0, 0
    for our, their in zip(ours, theirs, strict=False):
        if not all(map(isfinite, (*our.top.values(), *their.top.values()))):
            return FAR
        for one, other in ((our.top, their.top), (their.top, our.top)):
            total += sum(max(0, one[token] - other.get(token, min(other.values()))) for token in one)
        shared += len(our.top.keys() & their.top.keys())
        if our.token != their.token:  # a near tie may fall either way, and later steps continue different texts
            break
    return min(FAR, total / max(1, shared)) if ours and theirs else FAR


def floor(engines: Iterable[EngineFacts]) -> float:
    """Returns the minimum tolerance for these engines, which is set by their least precise dtype of weights or KV."""

    def of(engine: EngineFacts) -> float:
        quantized = engine.quantization or engine.kv_dtype not in ("auto", *_FLOORS)
        types = (engine.dtype, engine.dtype if engine.kv_dtype == "auto" else engine.kv_dtype)
        return _QUANTIZED_FLOOR if quantized else max(_FLOORS.get(name, _QUANTIZED_FLOOR) for name in types)

    return max(map(of, engines), default=0.0)


def widest(least: float) -> float:
    """Returns the maximum tolerance, given the minimum one."""
    return _WIDEST * least


def tolerance(least: float, noise: Iterable[float]) -> float:
    """Returns the largest distance with which a check passes. It lies between `least` and `widest(least)`.

    `noise` has the distances between runs without a hand-off. Those above `widest(least)` are faults and not noise, so
    they are ignored.
    """
    plausible = [value for value in noise if value <= widest(least)]
    return min(widest(least), max(least, _NOISE_FACTOR * median(plausible or [0])))


def is_near_miss(found: float, allowed: float) -> bool:
    """Whether a distance is over the tolerance by so little that the check is worth repeating.

    Among a thousand checks, noise alone pushes a few over the tolerance, but hardly ever the same one twice.
    """
    return allowed < found <= _NEAR_MISS * allowed
