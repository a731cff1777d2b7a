"""Which items are cut into tiles, and where. `test_tiles_in_vllm.py` shows that the embeddings stay the same."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch

from ray_epd.app.proxy.media.cutting.tiles import Tiling

MASK = "..eeee..eeee...eeee."


@dataclass
class Field:
    data: object


@dataclass
class Place:
    offset: int
    length: int
    is_embed: torch.Tensor | None

    def get_num_embeds(self):
        return int(self.is_embed.sum())


@dataclass
class Feature:
    data: dict | None
    mm_position: Place
    modality: str = "image"
    identifier: str = "image"
    mm_hash: str | None = "vllm's name"


def tiling(**changes):
    config = SimpleNamespace(vision_config=SimpleNamespace(image_size=8, patch_size=2), scale_factor=2)
    facts = {"architecture": "SmolVLMForConditionalGeneration", "uses_mrope": False, "is_mm_prefix_lm": False}
    return Tiling(SimpleNamespace(hf_config=config, **facts | {"using_transformers_backend": bool} | changes))


def image(mask=MASK, tiles=3, **changes):
    fields = {"pixel_values": torch.rand(tiles, 3, 8, 8), "pixel_attention_mask": torch.ones(tiles, 8, 8)}
    fields |= {"num_patches": torch.tensor(tiles)} | changes
    place = Place(5, len(mask), torch.tensor([token == "e" for token in mask]))
    return Feature({name: Field(data) for name, data in fields.items()}, place)


def test_each_tile_gets_its_pixels_its_part_of_the_placeholder_and_a_key_of_its_own():
    tiles = tiling().cut(whole := image())
    assert [(tile.mm_position.offset, tile.mm_position.length) for tile in tiles] == [(5, 6), (11, 6), (17, 8)]
    assert torch.equal(torch.cat([tile.mm_position.is_embed for tile in tiles]), whole.mm_position.is_embed)
    assert torch.equal(torch.cat([tile.data["pixel_values"].data for tile in tiles]), whole.data["pixel_values"].data)
    assert [tile.data["num_patches"].data for tile in [*tiles, whole]] == [1, 1, 1, 3]
    others = tiling().cut(replace(whole, identifier="another"))
    assert len({tile.identifier for tile in tiles + others}) == 6


@pytest.mark.parametrize(
    "feature",
    [
        image("..eeee.", tiles=1),
        image("..eee..eee..eee."),
        image(num_patches=torch.tensor(2)),
        image(num_patches=torch.tensor([3])),
        image(num_patches=torch.tensor(3.0)),
        image(num_patches=3),
        image(pixel_values=[torch.rand(3, 8, 8)] * 3),
        image(pixel_attention_mask=torch.ones(2, 8, 8)),
        image(pixel_attention_mask=torch.tensor(1)),
        image(image_embeds=torch.rand(12, 4)),
        replace(image(), data=None),
        replace(image(), modality="video"),
        replace(image(), mm_position=Place(5, 12, None)),
        replace(image(), mm_position=replace(image().mm_position, length=9)),
    ],
)
def test_an_item_of_any_other_shape_is_left_whole(feature):
    (kept,) = tiling().cut(feature)
    assert kept is feature


@pytest.mark.parametrize(
    "model",
    [
        {"architecture": "LlavaNextForConditionalGeneration"},
        {"using_transformers_backend": lambda: True},
        {"uses_mrope": True},
        {"is_mm_prefix_lm": True},
    ],
)
def test_other_models_images_are_left_whole(model):
    assert len(tiling(**model).cut(image())) == 1
