"""A worker's preprocessors: starts them as the load grows, gives each one item at a time, and replaces the dead."""

import asyncio
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from cachetools import TTLCache
from vllm.multimodal.video import VIDEO_LOADER_REGISTRY
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.serial_utils import MsgpackDecoder

from ray_epd.actors.engine.client import encode_request
from ray_epd.actors.engine.config import EngineConfig
from ray_epd.actors.forks import forked_server
from ray_epd.actors.forks.forked_server import ForkedServer, ServerDiedError
from ray_epd.actors.media.buffers import Field, PixelBuffers
from ray_epd.actors.media.preprocessing import Cause, MemoryFile, Preprocessed
from ray_epd.actors.media.preprocessor import Preprocessor
from ray_epd.configs.errors import DeploymentError
from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.media import Recipe
from ray_epd.connectors.rpc.background import Background
from ray_epd.connectors.rpc.wire import CallError
from ray_epd.connectors.step_time import preprocessors_for

logger = logging.getLogger(__name__)

_CLASS = f"{Preprocessor.__module__}:{Preprocessor.__name__}"
_START_TIMEOUT_S, _PING_TIMEOUT_S = 300.0, 30.0
_ITEM_TIMEOUT_S, _PAGE_TIMEOUT_S = 600.0, 60.0
_UNWANTED_S = 3.0  # how long a preprocessor may go on with an item that nobody waits for, before it is killed
_GROW_AFTER_S = 0.02  # an item that has waited this long has another preprocessor started
_TRIES = 2  # a preprocessor may have been killed from outside, so only a second death counts
_CRASHERS_KEPT, _CRASHERS_KEPT_S = 1024, 60  # so that a client's retries do not kill one preprocessor after another

_Answer = dict[str, Field] | Literal["unreadable", "differs", "died", "hung", "was dead"]


class Processes:
    """Implements `Preprocessors`."""

    def __init__(self, config: EngineConfig, worker: str, most_bytes: int) -> None:
        """`most_bytes` is the most memory that one item may take."""
        uses_device = _uses_device(config.vllm.model_config.multimodal_config)
        # Each one that uses the device would take some of its memory, for a context of its own.
        self.count = 1 if uses_device else preprocessors_for(len(os.sched_getaffinity(0)))
        self._arguments = config.pickled(), None if uses_device else most_bytes
        self._title = f"ray-epd::{worker}-preprocessor"
        self._idle: asyncio.LifoQueue[ForkedServer] = asyncio.LifoQueue()  # the last one used has the warmest memory
        self._alive = 0
        self._buffers = PixelBuffers(2 * self.count + 1)  # as many as there are places
        self._crashers: TTLCache[Recipe, None] = TTLCache(_CRASHERS_KEPT, _CRASHERS_KEPT_S)
        self._starting: asyncio.Task[str | None] | None = None
        self._background = Background()
        self._decoder = MsgpackDecoder(EngineCoreRequest)

    async def start(self) -> None:
        """Starts the first preprocessor now, and not for the first item. Raises DeploymentError if that fails."""
        if problem := await self._start_one():
            raise DeploymentError(problem)

    async def preprocess(self, work: m.FileWork, file: MemoryFile) -> Preprocessed | Cause:
        loop, deaths = asyncio.get_running_loop(), 0
        while work.recipe not in self._crashers:
            server, began = await self._take(), loop.time()
            target = self._buffers.take()
            call = self._background.start(self._call(server, work, file, target.file))
            try:
                answer: _Answer = await asyncio.shield(call)
            except asyncio.CancelledError:
                loop.call_later(_UNWANTED_S, call.cancel)
                raise
            if isinstance(answer, dict):
                return Preprocessed(self._buffers.tensors(target, answer), loop.time() - began)
            if answer == "unreadable" or answer == "differs":
                return answer
            if answer == "hung" or (deaths := deaths + (answer == "died")) == _TRIES:
                self._crashers[work.recipe] = None
        return "crashed"

    def fill(self, request: m.Frames, results: Mapping[str, tuple[m.FileWork, Preprocessed]]) -> m.Frames:
        decoded = self._decoder.decode(request)
        for feature in decoded.mm_features:
            if feature.identifier in results:
                work, result = results[feature.identifier]
                for name, (start, stop) in work.rows.items():
                    feature.data[name] = replace(feature.data[name], data=result.pixels[name][start:stop])
        return encode_request(decoded)

    async def _call(self, server: ForkedServer, work: m.FileWork, file: MemoryFile, target: MemoryFile) -> _Answer:
        """Afterwards the preprocessor is idle again, or killed."""
        has_begun = is_usable = False
        try:
            async with asyncio.timeout(_PING_TIMEOUT_S):
                await server.ping()
            has_begun = True
            async with asyncio.timeout(_ITEM_TIMEOUT_S if work.recipe.page is None else _PAGE_TIMEOUT_S):
                answer: _Answer = await server.preprocess(work, file.path, target.path)
            is_usable = True
            return answer
        except (ServerDiedError, TimeoutError) as error:
            outcome: _Answer = "hung" if isinstance(error, TimeoutError) else "died"
            logger.warning("A preprocessor %s %s", outcome, "on an item" if has_begun else "while it was idle")
            return outcome if has_begun else "was dead"
        except DeploymentError as error:
            logger.warning("A preprocessor has failed: %s", error)
            return "unreadable"
        finally:
            if is_usable:
                self._idle.put_nowait(server)
            else:
                server.kill()
                self._alive -= 1

    async def _take(self) -> ForkedServer:
        """Waits for an idle preprocessor. Raises CallError if there is none and none can be started."""
        failed_starts = 0
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_GROW_AFTER_S):
                    return await self._idle.get()
            if not self._alive:
                problem = await asyncio.shield(self._start_one())
                if (failed_starts := failed_starts + bool(problem)) == _TRIES:
                    raise CallError(problem)
            elif self._alive < self.count:
                self._start_one()

    def _start_one(self) -> asyncio.Task[str | None]:
        """Starts a preprocessor, unless one is starting. The task's result says what went wrong, if anything."""
        if self._starting is None or self._starting.done():
            self._starting = asyncio.create_task(self._launch())
        return self._starting

    async def _launch(self) -> str | None:
        try:
            async with asyncio.timeout(_START_TIMEOUT_S):
                server = await asyncio.to_thread(forked_server.start, _CLASS, (), self._title, ())
                await server.load(*self._arguments)
        except (DeploymentError, OSError) as error:
            logger.error("A preprocessor cannot start: %r", error)
            await asyncio.sleep(1)  # or waiting items would try again at once
            return f"a preprocessor of media cannot start: {error}"
        self._alive += 1
        self._idle.put_nowait(server)
        return None


def _uses_device(media: Any) -> bool:
    """Whether vLLM's MultiModalConfig has a GPU or NPU decode or process media."""
    videos = media.media_io_kwargs.get("video", {})
    decodes = any(VIDEO_LOADER_REGISTRY.backend_requires_gpu(videos.get(key)) for key in ("video_backend", "backend"))
    devices = videos.get("device"), (media.mm_processor_kwargs or {}).get("device")
    return decodes or any(device not in (None, "cpu") for device in devices)
