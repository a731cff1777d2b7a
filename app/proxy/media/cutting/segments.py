"""Cuts a video into segments of frames, each of which is a media item of its own.

    placeholder   <0.2 s> ( e e e ) <1.2 s> ( e e e ) <2.2 s> ( e e e ) <3.2 s> ( e e e )      e is an embedding
    segments      |-------------- 0 ----------------| |-------------- 1 ----------------|

The tower takes a few frames at a time, a *group*. Cutting is right only if a group's embeddings depend on no other
group, and if their positions in the prompt depend only on the tokens before them. Qwen2-VL and Qwen2.5-VL fail the
second condition. Before you add a model to `_MODELS`, read its tower and its M-RoPE code in vLLM.
"""

import hashlib
from dataclasses import replace
from math import ceil
from typing import Any

import torch
from msgspec import structs

from ray_epd.actors.media.video import FRAMES_AT_ONCE
from ray_epd.app.proxy.media.file_item import FileSource, part_of, source_of, with_source
from ray_epd.app.proxy.media.memory import video_cost
from ray_epd.connectors.messages.media import Segment

_MODELS = tuple(f"{name}ForConditionalGeneration" for name in ("Qwen3VL", "Qwen3VLMoe", "Qwen3_5", "Qwen3_5Moe"))
_PIXELS, _GRID, _TIMES = "pixel_values_videos", "video_grid_thw", "timestamps"
# A segment's size depends on the video alone, so that its cache key does not change with the number of encoders.
_SEGMENTS = 8  # of a short clip
_FEWEST_EMBEDDINGS = 256  # with fewer, launching the tower takes a GPU longer than running it
_MOST_EMBEDDINGS = 2048  # as many as a 1080p image has, since another request may have to wait for one segment
_MOST_FRAMES = 64  # a long video's frames are small, and decoding them is most of its cost
_PROCESSING_BYTES = 256 << 20  # for the largest segment, once its frames have been resized


def segment_peak_bytes(frames: int, frame_pixels: int) -> int:
    """The most memory that decoding and processing one segment takes, of a video with so many sampled frames."""
    largest_segment = video_cost(FRAMES_AT_ONCE, frame_pixels).peak + _PROCESSING_BYTES
    return min(largest_segment, video_cost(frames, frame_pixels).peak)


class Segmenting:
    def __init__(self, model: Any) -> None:
        """`model` is vLLM's ModelConfig."""
        media = model.multimodal_config
        self.is_on = model.architecture in _MODELS and not (
            model.using_transformers_backend() or media is None or media.is_multimodal_pruning_enabled()
        )
        self._vision: Any = model.hf_config.vision_config if self.is_on else None

    def cut(self, feature: Any) -> list[Any]:
        """Returns one feature for each segment of a video, or `[feature]` if it is no video or too small to cut."""
        item, place = feature.data, feature.mm_position
        if not (ends := self._ends_of_groups(feature)):
            return [feature]
        groups, height, width = item[_GRID].data.tolist()
        source, per_group = source_of(item), place.get_num_embeds() // groups
        size = max(ceil(groups / _SEGMENTS), ceil(_FEWEST_EMBEDDINGS / per_group))
        size = max(1, min(size, _MOST_EMBEDDINGS // per_group, _MOST_FRAMES // self._vision.temporal_patch_size))
        if size >= groups:
            return [feature]
        segments = []
        for first in range(0, groups, size):
            stop = min(groups, first + size)
            grid = item[_GRID].data.new_tensor([stop - first, height, width])
            rows = {_PIXELS: (first * height * width, stop * height * width)}
            data = part_of(item, rows, **{_GRID: grid, _TIMES: item[_TIMES].data[first:stop]})
            if source and source.outline_segment:
                data = self._decoded_by_itself(data, source, range(first, stop), (stop - first) * per_group)
            start, end = ends[first - 1] if first else 0, ends[stop - 1] if stop < groups else place.length
            own = replace(place, offset=place.offset + start, length=end - start, is_embed=place.is_embed[start:end])
            key = hashlib.sha256(f"{feature.identifier} {first} {stop}".encode()).hexdigest()[: len(feature.identifier)]
            segments.append(replace(feature, data=data, identifier=key, mm_position=own, mm_hash=None))
        return segments

    def _decoded_by_itself(self, data: Any, source: FileSource, groups: range, embeddings: int) -> Any:
        """Has the worker decode only this segment's frames, and not the whole video."""
        file, sampled, vision = source.file, source.file.sampled, self._vision
        assert sampled is not None and source.outline_segment is not None
        first = groups.start * vision.temporal_patch_size
        stop = min(sampled.frames, groups.stop * vision.temporal_patch_size)
        indices = sampled.metadata["frames_indices"]
        skipped = indices[first - 1] + 1 if first else 0
        _, height, width = data[_GRID].data.tolist()
        segment = Segment(
            after_ms=sampled.times_ms[first - 1] if first else None,
            key_ms=sampled.key_times_ms[first - 1] if first else 0.0,
            frames=tuple(index - skipped for index in indices[first:stop]),
            last_ms=sampled.times_ms[stop - 1],
            size=(width * vision.patch_size, height * vision.patch_size),
        )
        blank = data[_PIXELS].data
        work = structs.replace(
            source.work,
            segment=segment,
            rows={_PIXELS: (0, len(blank))},
            outline=source.outline_segment({_PIXELS: blank}),
            embeddings=embeddings,
            nbytes=blank.nbytes,
            peak_bytes=segment_peak_bytes(sampled.frames, file.width * file.height),
        )
        return with_source(data, replace(source, work=work))

    def _ends_of_groups(self, feature: Any) -> list[int]:
        """Returns where each group's tokens end in the placeholder.

        The list is empty unless the item is exactly in the form that the processor produces. One that a client has
        processed itself may have another form.
        """
        item, mask = feature.data, feature.mm_position.is_embed
        if not self.is_on or feature.modality != "video" or set(item or ()) != {_PIXELS, _GRID, _TIMES}:
            return []
        pixels, grid, times = (item[name].data for name in (_PIXELS, _GRID, _TIMES))
        if not all(isinstance(tensor, torch.Tensor) for tensor in (pixels, grid, mask)) or grid.shape != (3,):
            return []
        groups, patches, embeds = int(grid[0]), int(grid.prod()), mask.nonzero().flatten()
        if (
            len(pixels) != patches
            or len(embeds) * self._vision.spatial_merge_size**2 != patches
            or len(embeds) % groups
        ):
            return []
        firsts, lasts = embeds.view(groups, -1)[:, [0, -1]].T
        ends = lasts + 2  # after the token that closes the group
        are_apart = (lasts - firsts + 1 == len(embeds) // groups).all() and (ends[:-1] < firsts[1:]).all()
        has_times = (isinstance(times, list) or getattr(times, "ndim", 0) == 1) and len(times) == groups
        return ends.tolist() if are_apart and has_times else []
