"""Finds and removes overlaps between the placeholders of neighbouring media items in a prompt."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any


def untangled(features: Sequence[Any]) -> list[Any]:
    """Returns the features. Where two adjacent placeholders share text tokens, the first is cut short before them.

    Gemma 3 puts a blank line before and after each image, and its tokenizer has one token for two blank lines, so both
    placeholders include that token. An engine would then need both images in its encoder cache at once, and would wait
    for ever if they do not fit. Items that really interleave, as a video and its audio do, stay as they are.
    """
    return [_ending_before(feature, following) for feature, following in pairwise(features)] + list(features[-1:])


def overlap(features: Sequence[Any]) -> bool:
    """Whether any item's placeholder reaches into the next one's."""
    return any(a.mm_position.offset + a.mm_position.length > b.mm_position.offset for a, b in pairwise(features))


def _ending_before(feature: Any, following: Any) -> Any:
    """Returns `feature` cut off where `following` starts, if they share only text. Otherwise returns it unchanged."""
    first, second = feature.mm_position, following.mm_position
    own = second.offset - first.offset
    shared = first.length - own
    if own <= 0 or not 0 < shared < second.length or first.is_embed is None or second.is_embed is None:
        return feature
    if first.is_embed[own:].any() or second.is_embed[:shared].any():
        return feature
    return replace(feature, mm_position=replace(first, length=own, is_embed=first.is_embed[:own]))
