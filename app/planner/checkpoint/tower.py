"""A vision tower's geometry, from its section of `config.json`. Pure."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf, prod

from ray_epd.app.planner.checkpoint.model_config import ModelSection

_SECTIONS = ("vision_config", "vision_tower_config", "vision_encoder_config", "vit_config")


@dataclass(frozen=True)
class Tower:
    layers: int
    width: int
    heads: int
    pixel_values: int  # values per patch, which are copied to the device
    patches: float  # how many patches are merged into one embedding
    global_layers: int  # the number of layers in which a patch attends to its whole image or tile
    tile_patches: float  # the most patches in one tile


def of(whole: ModelSection) -> Tower | None:
    if not (vision := whole.part(*_SECTIONS)):
        return None
    layers = vision.size("depth", "num_hidden_layers", "vt_num_hidden_layers", "layers")
    width = vision.size("embed_dim", "vt_hidden_size", "hidden_size", "width")
    nested = vision.part("img_token_compression_config") or vision  # MiniMax's
    merge = nested.get("spatial_merge_size", "pooling_kernel_size", "merge_kernel_size")
    side, patch = vision.get("image_size"), vision.get("patch_size", default=14)
    tile = (side / patch) ** 2 if isinstance(side, int) and isinstance(patch, int) and not merge else inf
    merge = merge or whole.own("spatial_merge_size", "scale_factor")
    merge = merge or 1 / (whole.own("downsample_ratio") or vision.get("pixel_shuffle_ratio", default=1))
    per_tile = whole.own("mm_tokens_per_image")
    return Tower(
        layers=layers,
        width=width,
        heads=vision.size("num_heads", "num_attention_heads", "vt_num_attention_heads", "heads"),
        pixel_values=3 * nested.get("temporal_patch_size", default=1) * _area(patch),
        patches=tile / per_tile if per_tile and tile < inf else _area(merge),
        global_layers=len(vision.get("fullatt_block_indexes", default=range(layers))),
        tile_patches=tile,
    )


def counted(whole: ModelSection, text_width: int) -> Iterator[tuple[str, int]]:
    """Yields the tower's matrix sizes, assuming the usual design: a ViT, and mergers of two layers."""
    if not ((tower := of(whole)) and (vision := whole.part(*_SECTIONS))):
        return
    width, merged = tower.width, round(tower.patches * tower.width)
    inner = vision.get("intermediate_size", "vt_intermediate_size") or width * vision.get("mlp_ratio", default=4)
    layer = 4 * vision.get("qkv_hidden_size", default=width) + (3 if vision.get("hidden_act") == "silu" else 2) * inner
    yield "visual.blocks", round(width * (tower.pixel_values + tower.layers * layer))
    mergers = 1 + len(vision.get("deepstack_visual_indexes", default=()))
    averages = whole.own("mm_tokens_per_image")  # Gemma averages the patches, so its merger is a single projection
    yield "visual.merger", width * text_width if averages else mergers * merged * (merged + text_width)


def _area(side: int | list[int]) -> int:
    return prod(side) if isinstance(side, list) else side * side
