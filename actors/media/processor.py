"""Runs the model's own processor on one item, which may be blank, and sums up the result as an outline.

A *blank* item is a tensor on PyTorch's `meta` device, which has a shape and no values. A processor that is written in
torch takes it like any other, at almost no cost. One that needs the values raises an error.
"""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from transformers.image_utils import SizeDict
from transformers.video_processing_utils import BaseVideoProcessor
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.processing import ProcessorInputs, TimingContext
from vllm.utils.jsontree import json_map_leaves


@dataclass(frozen=True)
class Processed:
    item: Any  # vLLM's MultiModalKwargsItem
    updates: Sequence[Any]  # vLLM's ResolvedPromptUpdate objects, which have the placeholder's tokens


class _Recorder:
    """Stands in for the processor's cache, since vLLM gives an item's prompt updates to nothing else."""

    processed: Processed

    def is_cached(self, mm_hashes: list[str]) -> list[bool]:
        return [False] * len(mm_hashes)

    def get_cached_item(self, mm_hash: str) -> None:
        return None

    def get_and_update_item(self, mm_item: Any, mm_hash: str) -> Any:
        self.processed = Processed(*mm_item)
        return mm_item

    def touch_sender_cache_item(self, mm_hash: str) -> None:
        """Nothing is ever evicted."""

    def release_sender_touches(self) -> None:
        """Nothing is ever evicted."""


class ItemProcessor:
    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        """`model` is vLLM's ModelConfig."""
        self._processor = MULTIMODAL_REGISTRY.create_processor(model, **({"tokenizer": tokenizer} if tokenizer else {}))

    @classmethod
    def for_blanks(cls, model: Any, tokenizer: Any) -> "ItemProcessor":
        """Returns a processor that moves no tensor to another device, which would fail for a blank one."""
        model = copy(model)
        model.multimodal_config = media = copy(model.multimodal_config)
        media.mm_tensor_ipc = "torch_shm"
        media.mm_processor_kwargs = {k: v for k, v in (media.mm_processor_kwargs or {}).items() if k != "device"}
        return cls(model, tokenizer)

    def process(self, modality: str, data: Any, options: Mapping[str, Any]) -> Processed:
        """`options` are a request's `mm_processor_kwargs`."""
        processor, recorder = self._processor, _Recorder()
        prompt = processor.info.get_tokenizer().encode(processor.dummy_inputs.get_dummy_text({modality: 1}))
        items = processor.info.parse_mm_data({modality: [data]})
        inputs = ProcessorInputs(prompt, items, {modality: ["unhashed"]}, options, cache=recorder)
        processor.apply(inputs, TimingContext(enabled=False))
        return recorder.processed

    def resized(self, size: tuple[int, int], frames: Any) -> torch.Tensor:
        """Returns some decoded frames at the size that the processor has chosen for their whole video."""
        videos = self._processor.info.get_hf_processor().video_processor
        planes = torch.from_numpy(frames).permute(0, 3, 1, 2)
        resized: torch.Tensor = BaseVideoProcessor.resize(
            videos, planes, SizeDict(width=size[0], height=size[1]), videos.resample
        )
        return resized

    def process_segment(self, frames: torch.Tensor, options: Mapping[str, Any]) -> Processed:
        """Processes frames that `resized` has returned."""
        # These go only into the placeholder, and the proxy has already made that.
        metadata = {"total_num_frames": len(frames), "fps": 1.0, "frames_indices": list(range(len(frames)))}
        return self.process("video", (frames, metadata), {**options, "do_resize": False})

    def video_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Returns all options that reach the processor of videos: the config's and these."""
        merged = self._processor.info.ctx.get_merged_mm_kwargs(options)
        return {**merged, **merged.get("videos_kwargs", {})}

    def outline(self, processed: Processed, pixels: Collection[str]) -> str:
        """Returns a digest of all but the values of the fields in `pixels`. A blank item has the real one's digest."""
        fields = {
            name: _shape(field.data) if name in pixels else json_map_leaves(_plain, field.data)
            for name, field in processed.item.items()
        }
        return self._digest(fields, [update.content.full for update in processed.updates])

    def outline_of_segment(self, pixels: Mapping[str, torch.Tensor]) -> str:
        return self._digest({name: _shape(tensor) for name, tensor in pixels.items()})

    @cached_property
    def _settings(self) -> list[Any]:
        """What the processor has read from the model's files, which may have changed since the proxy read them."""
        whole = self._processor.info.get_hf_processor()
        parts: list[Any] = [getattr(whole, name, None) for name in ("image_processor", "video_processor")]
        return [json.loads(part.to_json_string()) | {"device": None} for part in parts if hasattr(part, "to_dict")]

    def _digest(self, *parts: Any) -> str:
        return hashlib.sha256(json.dumps([self._settings, *parts], sort_keys=True).encode()).hexdigest()[:32]


def _shape(tensor: torch.Tensor) -> tuple[str, list[int]]:
    return str(tensor.dtype), list(tensor.shape)


def _plain(leaf: Any) -> Any:
    return leaf.tolist() if hasattr(leaf, "tolist") else leaf
