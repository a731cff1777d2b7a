"""Cuts an image that the processor has split into tiles into one media item for each tile.

Later stages simply see more items. So the tiles spread over the encoders, and an encoder can serve another
request between two tiles.

    placeholder   <row 1, col 1> e e e <row 1, col 2> e e e <whole image> e e e <end>      e is an embedding
    tiles         |------- 0 --------| |------- 1 --------| |----------- 2 -----------|

This is right only if a tile's embeddings depend on no other tile, and if their positions in the prompt depend on no
field of the item. Before you add a model to `_FAMILIES`, read its `embed_multimodal` in vLLM to make sure.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch

from ray_epd.app.proxy.media.file_item import part_of


@dataclass(frozen=True)
class _Fields:
    """The fields of one family's images after processing, by their names in vLLM."""

    rows: tuple[str, ...]  # the fields that have one row for each tile
    count: str  # the field that holds the number of tiles
    shared: tuple[str, ...]  # the fields that are the same for all tiles
    shrink: Callable[[Any], float]  # given the model's config, returns the embeddings per patch of the vision tower


_IDEFICS3 = _Fields(("pixel_values", "pixel_attention_mask"), "num_patches", (), lambda c: 1 / c.scale_factor**2)
_INTERNVL = _Fields(("pixel_values_flat",), "image_num_patches", ("image_token_id",), lambda c: c.downsample_ratio**2)
_FAMILIES = {
    "Idefics3ForConditionalGeneration": _IDEFICS3,
    "SmolVLMForConditionalGeneration": _IDEFICS3,
    "InternVLChatModel": _INTERNVL,
}


class Tiling:
    def __init__(self, model: Any) -> None:
        """`model` is vLLM's ModelConfig."""
        family = _FAMILIES.get(model.architecture)
        if family and (model.using_transformers_backend() or model.uses_mrope or model.is_mm_prefix_lm):
            # The Transformers backend runs other model code. M-RoPE and prefix-LM models must know where an image ends.
            family = None
        self._family, self._embeddings = family, 0  # embeddings per tile
        if family:
            vision = model.hf_config.vision_config
            self._embeddings = round((vision.image_size // vision.patch_size) ** 2 * family.shrink(model.hf_config))

    def cut(self, feature: Any) -> list[Any]:
        """Returns one feature for each tile of an image, or `[feature]` if the item is not an image of several tiles.

        The tiles share the image's memory. A tile's key is the image's key plus the tile's number, so it covers
        everything that the image's key covers.
        """
        family, item, place = self._family, feature.data, feature.mm_position
        if family is None or (count := self._count(family, feature)) < 2:
            return [feature]
        embeds = place.is_embed.nonzero().flatten().tolist()
        ends = [embeds[self._embeddings * index - 1] + 1 for index in range(1, count)]
        one = {family.count: torch.ones_like(item[family.count].data)}
        tiles = []
        for index, (start, stop) in enumerate(pairwise([0, *ends, place.length])):
            data = part_of(item, dict.fromkeys(family.rows, (index, index + 1)), **one)
            own = replace(place, offset=place.offset + start, length=stop - start, is_embed=place.is_embed[start:stop])
            key = f"{feature.identifier}{index:04x}"
            tiles.append(replace(feature, data=data, identifier=key, mm_position=own, mm_hash=None))
        return tiles

    def _count(self, family: _Fields, feature: Any) -> int:
        """Returns the number of tiles, or 0 if the item is not exactly in the form that the processor produces.

        An item that a client has processed itself may have another form.
        """
        item, place = feature.data, feature.mm_position
        if feature.modality != "image" or set(item or ()) != {*family.rows, family.count, *family.shared}:
            return 0
        count, tensors = item[family.count].data, [item[name].data for name in family.rows]
        if not all(isinstance(tensor, torch.Tensor) for tensor in (count, place.is_embed, *tensors)):
            return 0
        if count.ndim or count.dtype not in (torch.int32, torch.int64):
            return 0
        if any(tensor.ndim < 3 or len(tensor) != count for tensor in tensors):
            return 0
        if place.is_embed.dtype != torch.bool or place.is_embed.shape != (place.length,):
            return 0
        return int(count) if place.get_num_embeds() == int(count) * self._embeddings else 0
