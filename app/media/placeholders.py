"""Where the media items of one of vLLM's requests lie in its prompt."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any


def untangled(features: Sequence[Any]) -> list[Any]:
    """Where two neighbours share tokens that are plain text to both, gives those to the second.

    Gemma 3 puts a blank line before and after each picture, and its tokenizer has one token for two blank lines. Left
    like that, an engine would also need both pictures in its encoder cache at once, and wait for ever if they do not
    fit. Items that really interleave, as a video and its sound do, stay as they are.
    """
    return [_ending_before(feature, following) for feature, following in pairwise(features)] + list(features[-1:])


def overlap(features: Sequence[Any]) -> bool:
    return any(a.mm_position.offset + a.mm_position.length > b.mm_position.offset for a, b in pairwise(features))


def _ending_before(feature: Any, following: Any) -> Any:
    first, second = feature.mm_position, following.mm_position
    own = second.offset - first.offset
    shared = first.length - own
    if own <= 0 or not 0 < shared < second.length or first.is_embed is None or second.is_embed is None:
        return feature
    if first.is_embed[own:].any() or second.is_embed[:shared].any():
        return feature
    return replace(feature, mm_position=replace(first, length=own, is_embed=first.is_embed[:own]))
