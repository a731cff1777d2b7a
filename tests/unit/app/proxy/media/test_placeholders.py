from dataclasses import dataclass

import numpy as np
import pytest

from ray_epd.app.proxy.media.cutting.placeholders import overlap, untangled


@dataclass
class Place:
    offset: int
    length: int
    is_embed: np.ndarray | None


@dataclass
class Feature:
    mm_position: Place


def features(*rows):
    """Each row draws one item in the prompt: `#` is an embedding, and `.` is a text token that belongs to the item."""
    places = [(len(row) - len(row.lstrip()), np.array([c == "#" for c in row.lstrip()])) for row in rows]
    return [Feature(Place(offset, len(mask), None if mask.all() else mask)) for offset, mask in places]


def drawn(items):
    places = [item.mm_position for item in items]
    masks = [[True] * p.length if p.is_embed is None else p.is_embed for p in places]
    assert [len(mask) for mask in masks] == [p.length for p in places]
    return [" " * p.offset + "".join(".#"[int(bit)] for bit in mask) for p, mask in zip(places, masks, strict=True)]


def test_a_text_token_that_two_images_share_goes_to_the_second():
    apart = untangled(features("..##..", "     ..##..", "          ..##.."))
    assert drawn(apart) == ["..##.", "     ..##.", "          ..##.."] and not overlap(apart)


@pytest.mark.parametrize("rows", [(), ("##",), ("##", "  ##"), (".#.", "    .#.")])
def test_items_that_share_nothing_stay_as_they_are(rows):
    assert drawn(same := untangled(features(*rows))) == list(rows) and not overlap(same)


@pytest.mark.parametrize(
    "rows",
    [
        ("##..##..", "..##..##"),  # a video and its audio
        ("####..", "....##"),  # the same, in a single chunk
        ("##..##", "  ##"),
        ("##....", "  .#."),
        (".##.#", "   ..##"),
        (".##.", "   ##."),
    ],
)
def test_interleaved_items_stay_together(rows):
    assert drawn(same := untangled(features(*rows))) == list(rows) and overlap(same)
