"""Validates the embeddings and processed items that clients send.

An engine takes them for its own processor's output, and does not check them.
"""

import math
from typing import Any

import torch
from vllm.utils.jsontree import json_iter_leaves

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.int32, torch.int64)
_PIXELS = {"image": "pixel_values", "video": "pixel_values_videos"}


def embedding_width(model: Any) -> int:
    """The width of an image's or video's embeddings.

    Qwen3-VL and related models append the features of some inner vision layers ("deepstack") to each embedding.
    """
    whole = getattr(model.hf_config, "thinker_config", model.hf_config)
    inner = getattr(getattr(whole, "vision_config", None), "deepstack_visual_indexes", None) or ()
    return int(model.get_inputs_embeds_size()) * (1 + len(inner))


class MediaChecks:
    """Each `of_` method returns what is wrong with an item that fills `tokens` tokens of the prompt, or None."""

    def __init__(self, model: Any) -> None:
        whole = getattr(model.hf_config, "thinker_config", model.hf_config)
        self._vision = getattr(whole, "vision_config", None)
        self._text_width, self._vision_width = int(model.get_inputs_embeds_size()), embedding_width(model)
        self._merge: int = getattr(self._vision, "spatial_merge_size", None) or 1
        self._prunes = bool(model.multimodal_config and model.multimodal_config.is_multimodal_pruning_enabled())
        self._dtype = model.dtype
        self._is_qwen = str(model.hf_config.model_type).startswith("qwen")

    @staticmethod
    def embeddings_of(modality: str, item: Any) -> list[Any]:
        """Returns the item's embeddings as a list, since some models take them in several parts.

        The list is empty if the item was not given as embeddings.
        """
        name = "embedding" if modality == "prompt_embeds" else f"{modality}_embeds"
        if name not in item:
            return []
        given = item[name].data
        return list(given) if isinstance(given, list | tuple) and given else [given]

    def of_embeddings(self, modality: str, item: Any, tokens: int) -> str | None:
        """Checks the type, width and number of the item's embeddings. An item that has none passes."""
        if not (parts := self.embeddings_of(modality, item)):
            return None
        if modality == "prompt_embeds" and self._vision_width != self._text_width:
            return "this model cannot take `prompt_embeds` beside other media, whose embeddings are wider"
        width = self._vision_width if modality in _PIXELS else self._text_width
        has_grid = f"{modality}_grid_thw" in item
        for part in parts:
            if not isinstance(part, torch.Tensor) or part.dtype not in _FLOATS:
                return f"its embeddings must be floats of 16, 32 or 64 bits, not {getattr(part, 'dtype', type(part))}"
            if part.ndim < 2 or (has_grid and (part.ndim, len(parts)) != (2, 1)) or part.shape[-1] != width:
                return f"its embeddings must have the shape (tokens, {width}), not {tuple(part.shape)}"
        rows = sum(part.numel() for part in parts) // width
        if not rows or (rows != tokens and not self._is_pruned(modality)):
            return f"it has {rows} embeddings for {tokens} tokens of the prompt"
        return self._of_grid(modality, item, tokens) if has_grid else None

    def of_processed(self, modality: str, item: Any, tokens: int) -> str | None:
        """Checks an item that claims to be the processor's output.

        Each family of models has fields of its own. Beyond embeddings, only Qwen's images and videos are checked.
        """
        if not item:
            return "it has no fields"
        if problem := self.of_embeddings(modality, item, tokens):
            return problem
        if not self._is_qwen or modality not in _PIXELS:
            return None
        if problem := self._of_grid(modality, item, tokens):
            return problem
        if self.embeddings_of(modality, item):
            return None
        vision, name = self._vision, _PIXELS[modality]
        channels, frames = getattr(vision, "in_channels", 3), getattr(vision, "temporal_patch_size", 2)
        patches = math.prod(item[f"{modality}_grid_thw"].data.tolist())
        shape = (patches, channels * frames * getattr(vision, "patch_size", 14) ** 2)  # one row for each patch
        pixels = item[name].data if name in item else None
        if not isinstance(pixels, torch.Tensor) or pixels.dtype not in (*_FLOATS, torch.uint8) or pixels.shape != shape:
            return f"`{name}` must be pixels of the shape {shape}"
        return None

    def finite(self, tensors: Any) -> bool:
        """Whether all floats are finite once they are in the model's dtype.

        A NaN or an infinity would spread through the KV cache, whose pages other requests use next.
        """
        floats = (t for t in json_iter_leaves(tensors) if isinstance(t, torch.Tensor) and t.is_floating_point())
        return all(tensor.to(self._dtype).isfinite().all() for tensor in floats)

    def _of_grid(self, modality: str, item: Any, tokens: int) -> str | None:
        name = f"{modality}_grid_thw"
        grid = item[name].data if name in item else None
        if not isinstance(grid, torch.Tensor) or grid.dtype not in _INTEGERS or grid.shape != (3,) or grid.min() < 1:
            return f"`{name}` must be three positive integers"
        frames, height, width = grid.tolist()
        if height % self._merge or width % self._merge or (modality == "image" and frames != 1):
            return f"`{name}` must have a height and width that {self._merge} divides, and one frame for an image"
        if self._is_qwen and not self._is_pruned(modality) and frames * height * width != tokens * self._merge**2:
            return f"`{name}` does not match its {tokens} tokens of the prompt"
        return None

    def _is_pruned(self, modality: str) -> bool:
        return self._prunes and modality == "video"
