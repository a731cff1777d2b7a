"""Fits the step-time model of `connectors/step_time.py` to the steps that an engine has run. No I/O.

Steps are grouped into *kinds*: two steps are of one kind if each amount in their `Work` rounds down to the same power
of two. Only a few steps of each kind are kept, so that a million decode steps do not outweigh the last long prompt. The
fit uses each kind's median step, so it ignores a step that had to compile a kernel or wait for a core.

In a gang, a step takes what the busiest rank takes, so most of one rank's steps are longer than its own work explains.
There the fit follows the quickest steps.
"""

from collections import OrderedDict, deque
from collections.abc import Sequence
from itertools import combinations

import numpy as np
from msgspec.structs import replace

from ray_epd.connectors.step_time import TERMS, Part, Speeds, Work

FEW_TOKENS = 32  # a step with fewer prompt tokens says nothing about the time per prompt token
_STEPS_KEPT = 7  # of each kind
_KINDS_KEPT = 32  # for each part of the model (streams, prompts, media); the most recently seen are kept
# A further term is used only if it cuts the squared error to this share. A smaller gain would only be fitted noise.
_WORTH_A_TERM = 0.7
_LEAST_SHARE = 0.02  # at least this share of a step's time is attributed to the part being fitted
# A gang's step that is this many times as long as predicted has waited for another rank. It must be less than a
# prompt's chunk can add to a step, or the model and the chunks that it sizes would make each other grow.
_WAITED = 1.25

_Step = tuple[Work, float]


class StepFit:
    def __init__(self) -> None:
        self.waits_for_others = False  # the steps are those of a rank of a gang
        self._kinds: dict[Part, OrderedDict[tuple[int, ...], deque[_Step]]] = {part: OrderedDict() for part in TERMS}

    def add(self, work: Work, seconds: float) -> None:
        if seconds <= 0 or not is_telling(work):
            return
        kinds, kind = self._kinds[part_of(work)], _kind(work)
        kinds.setdefault(kind, deque(maxlen=_STEPS_KEPT)).append((work, seconds))
        kinds.move_to_end(kind)
        if len(kinds) > _KINDS_KEPT:
            kinds.popitem(last=False)

    def remove(self, work: Work, seconds: float) -> None:
        """Takes back a step, if it is still kept."""
        kinds, kind = self._kinds[part_of(work)], _kind(work)
        if (work, seconds) in kinds.get(kind, ()):
            kinds[kind].remove((work, seconds))
            if not kinds[kind]:
                del kinds[kind]

    def fitted(self, assumed: Speeds, *, unhindered: bool = False) -> Speeds:
        """Returns fitted speeds. Parts with no recorded steps keep the values in `assumed`.

        The parts are fitted in order, each to the time that the parts before it do not explain.

        With `unhindered`, each kind's lower quartile replaces its median, as if no other worker shared the device.
        """
        speeds, unhindered = assumed, unhindered or self.waits_for_others
        for part, terms in TERMS.items():
            if not (kinds := self._kinds[part].values()):
                continue
            steps = [
                sorted(kind, key=lambda step: step[1])[(len(kind) - 1) // (4 if unhindered else 2)] for kind in kinds
            ]
            if part == "prompts" and self._kinds["streams"]:
                # No step can be faster than the fixed cost of a step, so cap that cost. A prefill worker may have timed
                # only one step without a prompt, and that one may have been slow.
                speeds = replace(speeds, step=min(speeds.step, *(took for _, took in steps)))
            without = replace(speeds, **dict.fromkeys(terms, 0.0))
            seconds = np.array([took for _, took in steps])
            left = np.maximum(seconds - [without.seconds(work) for work, _ in steps], _LEAST_SHARE * seconds)
            weights = np.sqrt([len(kind) for kind in kinds]) / seconds  # errors count as shares of a step's time
            amounts = np.array([_amounts(part, work) for work, _ in steps], float)
            # Steps that have waited a little would distort what attention costs, so a gang keeps the ratio that it has.
            is_fixed = self.waits_for_others and part == "prompts" and assumed.pair > 0
            while True:
                values = _least_squares(
                    amounts * weights[:, None], left * weights, _proportions(part, assumed), is_fixed
                )
                own = seconds <= _WAITED * (seconds - left + amounts @ values)  # the other kinds have always waited
                if not self.waits_for_others or own.all() or not own.any():
                    break
                amounts, seconds, left, weights = amounts[own], seconds[own], left[own], weights[own]
            speeds = replace(speeds, **dict(zip(terms, values, strict=True)))
        return replace(speeds, guessed=tuple(part for part in TERMS if not self._kinds[part]))


def has_waited(speeds: Speeds, work: Work, seconds: float) -> bool:
    """Whether a step in a gang took so much longer than its own work that another rank must have held it up."""
    return part_of(work) not in speeds.guessed and seconds > _WAITED * speeds.seconds(work)


def is_telling(work: Work) -> bool:
    return bool(work.embeddings) or not 0 < work.tokens < FEW_TOKENS


def part_of(work: Work) -> Part:
    return "media" if work.embeddings else "prompts" if work.tokens else "streams"


def _kind(work: Work) -> tuple[int, ...]:
    return tuple(amount.bit_length() for amount in work)


def _amounts(part: Part, work: Work) -> Sequence[int]:
    """What each of the part's terms is multiplied by."""
    if part == "streams":
        return 1, work.streams, work.context
    return (work.tokens, work.pairs) if part == "prompts" else (work.embeddings,)


def _proportions(part: Part, assumed: Speeds) -> np.ndarray:
    """The assumed ratios between the part's terms, which hold until the steps show otherwise.

    Short prompts do not show what attention costs in a long one, but a peer may have measured that.
    """
    return np.array([1, assumed.pair / assumed.token]) if part == "prompts" else np.eye(len(TERMS[part]))[0]


def _least_squares(amounts: np.ndarray, seconds: np.ndarray, proportions: np.ndarray, is_fixed: bool) -> list[float]:
    """Returns the non-negative coefficients that fit best.

    They stay in the ratios that `proportions` gives, unless those are not fixed and others fit much better.
    """
    rows, terms = amounts.shape
    usual = amounts @ proportions
    best = proportions * (usual @ seconds) / (usual @ usual)
    lowest = np.square(amounts @ best - seconds).sum() + 1e-12
    for count in range(1, 1 if is_fixed else min(terms, rows - 1)):
        for others in combinations(range(1, terms), count):
            columns = amounts[:, [0, *others]]
            values = np.linalg.lstsq(columns, seconds)[0]
            error = (np.square(columns @ values - seconds).sum() + 1e-12) / _WORTH_A_TERM**count
            if (values > 0).all() and error < lowest:
                best, lowest = np.zeros(terms), error
                best[[0, *others]] = values
    return [float(value) for value in best]
