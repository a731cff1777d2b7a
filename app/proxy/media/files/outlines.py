"""Has vLLM's processor finish a prompt whose media are still files.

The processor first gets a blank item of each file's size, and returns the item's outline. It then gets the prompt, and
finds those outlines in its cache, so it processes nothing. If either step fails, the files are decoded here after all,
and the client gets whatever answer or error that gives.
"""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Hashable, Mapping
from concurrent.futures import Future
from contextvars import ContextVar, copy_context
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from cachetools import LRUCache
from msgspec import structs
from vllm.utils.jsontree import json_iter_leaves

from ray_epd.actors.media.processor import ItemProcessor, Processed
from ray_epd.app.proxy.admission.request_budget import current_exchange
from ray_epd.app.proxy.media import decode
from ray_epd.app.proxy.media.cutting.segments import Segmenting, segment_peak_bytes
from ray_epd.app.proxy.media.file_item import Document, FileSource, MediaFile, Sampled, source_of, with_source
from ray_epd.app.proxy.media.files.reading import NO_OUTLINE, is_outlinable
from ray_epd.app.proxy.media.memory import ImageCosts, video_cost
from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.media import Recipe
from ray_epd.connectors.upstream.patches.media import APPLY_PROCESSOR, NAME_CACHE_MISSES, PROCESS_MEDIA

logger = logging.getLogger(__name__)

_Place = tuple[str, int]  # an item's modality, and its number among the items of that modality
_TOKENS_KEPT = 2_000_000  # of the placeholders of recent sizes, at 8 bytes each
_TRIAL_SIDE, _TRIAL_FRAMES = 224, 4
_SMALL_FIELD_BYTES = 64 << 10  # a larger field is left to the worker, even if it does not depend on the pixels
# With any of these options, a segment would get other frames or pixels than it has within the whole video.
_WHOLE_VIDEO_OPTIONS = ("do_sample_frames", "resample", "do_resize", "patch_size", "temporal_patch_size")

_current_outlines: ContextVar[Mapping[_Place, Processed]] = ContextVar("current_outlines")


class Outlines:
    def __init__(self, renderer: Any, images: ImageCosts, decoder: decode.FileDecoder) -> None:
        self._renderer, self._images, self._decoder = renderer, images, decoder
        self._segmenting = Segmenting(renderer.model_config)
        self._recent: LRUCache[Hashable, tuple[Processed, m.FileWork]] = LRUCache(_TOKENS_KEPT, _tokens)
        self.modalities: Future[set[str]] = renderer._mm_executor.submit(self._try_blanks)  # those that have outlines

    def install(self) -> None:
        """Patches the renderer and its processor. Call it before any other patch of those, so that it runs last."""
        APPLY_PROCESSOR.wrap(self._renderer.mm_processor, lambda apply: partial(_apply_with_outlines, apply))
        NAME_CACHE_MISSES.wrap(self._renderer.mm_processor, _learning_hashes)

    def surround(self) -> None:
        """Patches the renderer. Call it after its other patches, which do not know files."""
        PROCESS_MEDIA.wrap(self._renderer, lambda process: partial(self._process, process))

    async def _process(
        self, process: Callable[..., Awaitable[Any]], prompt: Any, mm_data: Any, *args: Any, **options: Any
    ) -> Any:
        if not (files := _files_in(mm_data)):
            return await process(prompt, mm_data, *args, **options)
        options |= dict(zip(("mm_uuids", "mm_processor_kwargs", "media_io_kwargs"), args, strict=False))
        options["mm_uuids"] = _replaced(options["mm_uuids"] or {}, dict.fromkeys(files))  # `chat.py` has taken those
        trace = current_exchange.get().trace
        if not (cause := _needs_pixels(mm_data, options)):
            cause = NO_OUTLINE
            if outlines := await self._on_thread(self._outline_all, files, options["mm_processor_kwargs"] or {}):
                blanks = _replaced(mm_data, {place: _blank(file) for place, file in files.items()})
                if result := await self._with_outlines(outlines, process, prompt, blanks, **options):
                    trace.media_files += len(files)
                    return result
        trace.note_decoded_in_proxy(cause)
        decoded = await asyncio.gather(*map(self._decoder.decode, files.values()))
        return await process(prompt, _replaced(mm_data, dict(zip(files, decoded, strict=True))), **options)

    async def _with_outlines(
        self, outlines: Mapping[_Place, Processed], process: Callable[..., Awaitable[Any]], *args: Any, **options: Any
    ) -> Any:
        """Returns the finished prompt, or None unless each outline is in it as it was."""
        token = _current_outlines.set(outlines)
        try:
            if self._renderer.mm_processor_cache is None:  # then `process` would not pass our context to its thread
                result = await self._on_thread(partial(self._renderer._process_multimodal, *args, **options))
            else:
                result = await process(*args, **options)
            return result if all(source_of(result["mm_kwargs"][kind][index]) for kind, index in outlines) else None
        except Exception as error:
            logger.debug("A prompt could not be finished from outlines: %s", type(error).__name__)
            return None
        finally:
            _current_outlines.reset(token)

    def _on_thread(self, work: Callable[..., Any], *args: Any) -> Awaitable[Any]:
        return asyncio.get_running_loop().run_in_executor(self._renderer._mm_executor, copy_context().run, work, *args)

    def _outline_all(self, files: Mapping[_Place, MediaFile], options: Mapping[str, Any]) -> dict[_Place, Processed]:
        """Returns the outline of each file, or nothing. Refuses the request if its pixels exceed `limits.memory`."""
        try:
            outlines = {place: self._outline(file, options) for place, file in files.items()}
        except Exception as error:
            logger.debug("An item has no outline: %s", type(error).__name__)
            return {}
        pixels = peak = 0
        for source in filter(None, (source_of(outline.item) for outline in outlines.values())):
            pixels += source.work.nbytes
            peak = max(peak, self._peak_bytes(source.file, by_segments=bool(source.outline_segment)))
            with decode.naming(source.file.label):
                current_exchange.get().require_room(pixels + peak)
        return outlines

    def _outline(self, file: MediaFile, options: Mapping[str, Any]) -> Processed:
        if not is_outlinable(file):
            raise ValueError("it is too narrow")
        recipe = structs.replace(file.recipe, processor=json.dumps(options, sort_keys=True))
        size = recipe.modality, file.width, file.height, file.sampled and json.dumps(file.sampled.metadata)
        if (known := self._recent.get(key := (size, recipe.processor))) is None:
            known = self._process_blank(file, options)
            if _tokens(known) <= _TOKENS_KEPT:
                self._recent[key] = known
        processed, work = known
        work = structs.replace(work, label=file.label, recipe=recipe, peak_bytes=self._peak_bytes(file))
        by_segments = self._processor.outline_of_segment if self._has_own_segments(file.sampled, options) else None
        return replace(processed, item=with_source(processed.item, FileSource(file, work, by_segments)))

    def _process_blank(self, file: MediaFile, options: Mapping[str, Any]) -> tuple[Processed, m.FileWork]:
        """Returns the outline of any file of this size, and the part of the worker's instructions that goes with it."""
        modality = file.recipe.modality
        if modality == "video" and _differs_by_video(self._processor.video_options(options)):
            raise ValueError("the options are not those of one video alone")
        processed = self._processor.process(modality, _blank(file), options)
        item = processed.item
        pixels = {name: field.data for name, field in item.items() if _is_left_to_worker(field.data)}
        if not pixels or any(item[name].field.keep_on_cpu or not data.ndim for name, data in pixels.items()):
            raise ValueError("a worker could not fill in its pixels")
        for name, data in pixels.items():
            item[name] = replace(item[name], data=data.to("meta"))
        tokens = processed.updates[0].content
        work = m.FileWork(
            item="",
            label="",
            recipe=file.recipe,
            outline=self._processor.outline(processed, pixels),
            rows={name: (0, len(data)) for name, data in pixels.items()},
            embeddings=int(tokens.is_embed(tokens.full).sum()) if tokens.is_embed else len(tokens.full),
            nbytes=sum(data.nbytes for data in pixels.values()),
        )
        return processed, work

    def _has_own_segments(self, sampled: Sampled | None, options: Mapping[str, Any]) -> bool:
        """Whether a segment of this video can be decoded and processed without the rest."""
        if not (self._segmenting.is_on and sampled and sampled.times_ms) or sampled.metadata.get("do_sample_frames"):
            return False
        return self._processor.video_options(options).keys().isdisjoint(_WHOLE_VIDEO_OPTIONS)

    def _peak_bytes(self, file: MediaFile, *, by_segments: bool = False) -> int:
        if file.sampled is None:
            return self._images.of(file.width, file.height, file.format).peak
        frames, pixels = file.sampled.frames, file.width * file.height
        return segment_peak_bytes(frames, pixels) if by_segments else video_cost(frames, pixels).peak

    def _try_blanks(self) -> set[str]:
        """Returns the modalities of which the model's processor takes a blank item."""
        theirs, found = self._renderer.mm_processor, set[str]()
        indices = list(range(_TRIAL_FRAMES))
        metadata = {"total_num_frames": _TRIAL_FRAMES, "fps": 2.0, "duration": 2.0, "video_backend": "opencv"}
        sampled = Sampled(_TRIAL_FRAMES, metadata | {"frames_indices": indices, "do_sample_frames": False}, ())
        for modality, frames in (("image", None), ("video", sampled)):
            if not theirs.info.allowed_mm_limits.get(modality):
                continue
            try:
                if not found:
                    self._processor = ItemProcessor.for_blanks(self._renderer.model_config, theirs.info.ctx.tokenizer)
                recipe = Recipe(modality, "", "")  # type: ignore[arg-type]
                self._process_blank(MediaFile(recipe, b"", "", _TRIAL_SIDE, _TRIAL_SIDE, sampled=frames), {})
                found.add(modality)
            except Exception as error:
                cause = error.__cause__ or error
                logger.info(
                    "The proxy decodes each %s, since the model's processor needs that: %.200r", modality, cause
                )
        return found


class _OutlineCache:
    """The processor's cache for one prompt: the outlines of its files, in front of the usual cache if there is one."""

    def __init__(self, outlines: Mapping[_Place, Processed], usual: Any) -> None:
        self._outlines, self._usual = outlines, usual
        self._by_hash: dict[str, Processed] = {}

    def learn(self, mm_hashes: Mapping[str, list[str]]) -> None:
        self._by_hash = {mm_hashes[modality][index]: outline for (modality, index), outline in self._outlines.items()}

    def entry(self, mm_hash: str) -> Any:
        return self._usual.entry(mm_hash)

    def is_cached(self, mm_hashes: list[str]) -> list[bool]:
        return [h in self._by_hash or bool(self._usual and self._usual.is_cached([h])[0]) for h in mm_hashes]

    def get_cached_item(self, mm_hash: str) -> Any:
        return self._usual.get_cached_item(mm_hash) if self._is_usual(mm_hash) else None

    def get_and_update_item(self, mm_item: Any, mm_hash: str) -> Any:
        if outline := self._by_hash.get(mm_hash):
            return outline.item, outline.updates
        return self._usual.get_and_update_item(mm_item, mm_hash) if self._usual else mm_item

    def touch_sender_cache_item(self, mm_hash: str) -> None:
        if self._is_usual(mm_hash):
            self._usual.touch_sender_cache_item(mm_hash)

    def release_sender_touches(self) -> None:
        if self._usual:
            self._usual.release_sender_touches()

    def _is_usual(self, mm_hash: str) -> bool:
        return bool(self._usual) and mm_hash not in self._by_hash


def _apply_with_outlines(apply: Callable[..., Any], inputs: Any, timing_ctx: Any) -> Any:
    if outlines := _current_outlines.get(None):
        # Each file needs a name in place of the hash of its blank. vLLM also uses it to tell a prompt's items apart.
        names = {place: repr(source_of(outline.item).work.recipe) for place, outline in outlines.items()}  # type: ignore[union-attr]
        uuids = {kind: [None] * len(items) for kind, items in inputs.mm_data_items.items()} | inputs.mm_uuid_items
        inputs = replace(inputs, mm_uuid_items=_replaced(uuids, names), cache=_OutlineCache(outlines, inputs.cache))
    return apply(inputs, timing_ctx)


def _learning_hashes(find_missing: Callable[..., Any]) -> Callable[..., Any]:
    def learn_and_find_missing(cache: Any, mm_data_items: Any, mm_hashes: dict[str, list[str]]) -> Any:
        if isinstance(cache, _OutlineCache):
            cache.learn(mm_hashes)
        return find_missing(cache=cache, mm_data_items=mm_data_items, mm_hashes=mm_hashes)

    return learn_and_find_missing


def _files_in(mm_data: Mapping[str, Any]) -> dict[_Place, MediaFile]:
    items = {
        (kind, index): item for kind, some in mm_data.items() if type(some) is list for index, item in enumerate(some)
    }
    if any(isinstance(item, Document) for item in items.values()):
        raise ValueError("A document with pages can be sent only as a part of a message's content.")
    return {place: item for place, item in items.items() if isinstance(item, MediaFile)}


def _replaced(by_modality: Mapping[str, Any], new: Mapping[_Place, Any]) -> dict[str, Any]:
    return {
        kind: [new.get((kind, index), item) for index, item in enumerate(items)] if type(items) is list else items
        for kind, items in by_modality.items()
    }


def _needs_pixels(mm_data: Mapping[str, Any], options: Mapping[str, Any]) -> str | None:
    """Returns why this request's files cannot stay files, or None if they can."""
    if options.get("skip_mm_cache"):  # as for /render and /tokenize
        return "no worker will see the request"
    if any(type(items) is not list or any(isinstance(i, torch.Tensor) for i in items) for items in mm_data.values()):
        return "the request also has embeddings"  # vLLM then uses no cache
    return None


def _differs_by_video(options: Mapping[str, Any]) -> bool:
    """Whether the options have a value for each video, name its place among others, or join it with its audio."""
    has_lists = any(isinstance(options.get(key), list) for key in ("fps", "num_frames"))
    return has_lists or bool(options.get("use_audio_in_video")) or any(key.startswith("_") for key in options)


def _blank(file: MediaFile) -> Any:
    if file.sampled is None:
        return torch.empty(3, file.height, file.width, dtype=torch.uint8, device="meta")
    frames = torch.empty(file.sampled.frames, file.height, file.width, 3, dtype=torch.uint8, device="meta")
    return frames, dict(file.sampled.metadata)


def _is_left_to_worker(data: Any) -> bool:
    """Raises ValueError for a field with several blank tensors."""
    if isinstance(data, torch.Tensor):
        return data.is_meta or data.nbytes > _SMALL_FIELD_BYTES
    if any(getattr(leaf, "is_meta", False) for leaf in json_iter_leaves(data)):
        raise ValueError("its pixels are in several pieces")
    return False


def _tokens(known: tuple[Processed, m.FileWork]) -> int:
    return 1000 + sum(len(update.content.full) for update in known[0].updates)  # an entry takes room by itself too
