"""Our connector around vLLM's own decoders."""

import asyncio
import gc
import io
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from PIL import Image

from ray_epd.app.proxy.admission.request_budget import Capacity, Exchange
from ray_epd.app.proxy.media.addresses import LOOPBACK, guarded_session
from ray_epd.configs.schema import LimitsConfig
from tests.support.checkpoints import checkpoint
from tests.support.lone_proxy import lone_proxy
from tests.support.media import ask, data_url, item, recording, wav

pytestmark = pytest.mark.ci

CHAT = "/v1/chat/completions"


def connector(session=None, **options):
    from ray_epd.app.proxy.media import fetch as media_fetch

    with ThreadPoolExecutor(1) as thread:
        images = media_fetch.ImageCosts(SimpleNamespace(_mm_executor=thread, mm_processor=None))
    return media_fetch._LimitedMediaConnector(session, images, media_io_kwargs=options)


def load(kind, data, options=None, **limits):
    """The decoded item, or the status and message of its refusal."""
    from vllm.exceptions import GracefulHTTPError

    async def main():
        with Exchange(capacity):
            fetch = getattr(connector(**{kind: options or {}}), f"fetch_{kind}_async")
            return await fetch(data_url(f"{kind}/any", data))

    capacity = Capacity(LimitsConfig(**limits))
    try:
        return asyncio.run(main())
    except GracefulHTTPError as error:
        return error.http_status, error.message
    finally:
        assert (capacity.memory, capacity.processing) == (0, {})


def encoded(mode, size, file_format="PNG", **options):
    Image.new(mode, size).save(file := io.BytesIO(), file_format, **options)
    return file.getvalue()


def audio_file(samples, rate=16_000, **options):
    soundfile.write(file := io.BytesIO(), samples, rate, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("webm", "libvpx", {}),
        ("webm", "libvpx-vp9", {"uneven": True}),
        ("h264", "libx264", {}),
        ("avi", "mpeg4", {}),
        ("mpegts", "libx264", {}),
        ("mp4", "libx264", {"movflags": "frag_keyframe", "frag_duration": "200000"}),
    ],
)
def test_a_recorded_stream_is_sampled_from_start_to_end(container, codec, options):
    data = recording(container, codec, **options)
    frames, metadata = load("video", data, {"num_frames": 4}).media
    assert metadata["frames_indices"] == [0, 19, 39, 59] and 1.9 < metadata["duration"] < 2.5
    assert frames.mean(axis=(1, 2, 3)) == pytest.approx([0, 76, 156, 236], abs=3)
    assert load("video", data, {"video_backend": "qwen3_vl"}).media[1]["frames_indices"][-1] == 59
    for limit in ({"frames": 31}, {"pixels": 31 * 128 * 96}, {"memory": "100MiB"}):
        status, message = load("video", data, **limit)
        assert status == 413 and f"limits.{next(iter(limit))}" in message


@pytest.mark.parametrize(
    ("kind", "data", "cause"),
    [
        *((kind, b"", "it is empty") for kind in ("image", "video", "audio")),
        ("audio", wav([]), "no samples"),
        ("audio", wav([], rate=44_100), "no samples"),
        ("audio", audio_file(np.zeros((0, 2)), format="OGG"), "no samples"),
        ("audio", audio_file(np.full(999, np.nan), format="WAV", subtype="FLOAT"), "not finite"),
        ("audio", recording("webm", "libvpx", frames=2), "No audio stream"),
        ("video", wav([1] * 999), "not a video with frames"),
        ("video", recording("webm", "libvpx")[:330], "not a video with frames"),
        ("image", wav([1] * 999), "not an image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_media_with_nothing_in_it_is_refused_by_cause(kind, data, cause):
    status, message = load(kind, data)
    assert status == 400 and f"{kind} 1 of the request" in message and cause in message


def test_what_the_processor_cannot_use_is_refused_by_cause(lone):
    for part, cause in [
        (item("image", data_url("image/png", encoded("RGB", (1, 5000)))), "aspect ratio"),
        (item("video", data_url("video/webm", recording("webm", "libvpx", frames=1))), "temporal_factor"),
    ]:
        reply = lone.http.post(CHAT, json={"messages": ask(part), "max_tokens": 1})
        assert reply.status_code == 400 and cause in reply.text


@pytest.mark.parametrize("audios", [np.zeros(0), (np.zeros(0), 16_000), [np.ones(9), (np.zeros(0), 8000)]])
def test_an_empty_upload_for_transcription_never_reaches_the_processor(audios):
    from ray_epd.app.proxy.media import processing  # vLLM is slow to import

    processing.install(renderer := SimpleNamespace(_process_multimodal_async=None, mm_processor_cache=None), None)
    with pytest.raises(ValueError, match="no samples"):
        asyncio.run(renderer._process_multimodal_async([], {"audio": audios}))


def test_a_download_ends_with_its_exchange_although_the_handler_lives_on():
    async def main():
        requested, closed = asyncio.Event(), asyncio.Event()

        async def stall(reader, writer):
            requested.set()
            await reader.read()
            writer.close()
            closed.set()

        async with await asyncio.start_server(stall, "127.0.0.1") as site, guarded_session(LOOPBACK) as session:
            with Exchange(Capacity(LimitsConfig())):
                url = f"http://127.0.0.1:{site.sockets[0].getsockname()[1]}"
                handler = asyncio.create_task(connector(session).fetch_video_async(url))
                await requested.wait()
            await closed.wait()
            await asyncio.wait([handler])
            assert handler.cancelled()

    asyncio.run(main())


@pytest.mark.parametrize(
    ("kind", "data", "limits"),
    [
        ("image", encoded("RGB", (99, 99)), {}),
        ("image", encoded("RGB", (99, 99)), {"pixels": 1}),
        ("audio", wav([1] * 999), {}),
        ("video", recording("webm", "libvpx"), {}),
        ("video", recording("webm", "libvpx"), {"frames": 1}),
    ],
    ids=["image", "refused image", "audio", "video", "refused video"],
)
def test_an_items_bytes_are_freed_without_the_garbage_collector(kind, data, limits):
    load(kind, data, **limits)  # for the imports
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        load(kind, data, **limits)
        gc.collect()
        assert not any(
            type(held) is bytes and held == data and held is not data for held in gc.get_referents(*gc.garbage)
        )
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def growth(pid, action):
    """What the action gives, and by how much resident memory rose at its peak."""

    def read(name):
        return int(re.search(rf"{name}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10

    Path(f"/proc/{pid}/clear_refs").write_text("5")
    before = read("VmRSS")
    return action(), read("VmHWM") - before


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("image", lambda: encoded("RGB", (3000, 3000))),
        ("image", lambda: encoded("P", (3000, 3000), transparency=0)),
        ("image", lambda: encoded("CMYK", (3000, 3000), "JPEG", progressive=True)),
        ("image", lambda: encoded("L", (1, 3_000_000))),
        ("audio", lambda: audio_file(np.zeros((4_000_000, 2), np.int16), 48_000, format="FLAC")),
    ],
    ids=["rgb", "palette", "cmyk", "one column", "silence"],
)
def test_a_small_file_is_refused_by_a_limit_below_what_decoding_it_takes(kind, make):
    data = make()
    load(kind, b"")  # for the imports
    decoded, peak = growth("self", lambda: load(kind, data))
    assert not isinstance(decoded, tuple) or isinstance(decoded[0], np.ndarray)
    assert load(kind, data, memory=max(peak, 1))[0] == 413


@pytest.mark.full
@pytest.mark.parametrize("model", ["qwen_vl", "HuggingFaceTB/SmolVLM-256M-Instruct"])
def test_images_keep_the_proxy_within_its_memory(model):
    def chat(*images):
        parts = (item("image", data_url("image/png", image)) for image in images)
        return proxy.http.post(CHAT, json={"messages": ask(*parts), "max_tokens": 1}).status_code

    tiles = "/" in model  # its processor cuts the smallest image into 17 tiles
    engine = {"max_model_len": 8192, "kv_cache_memory_bytes": 512 << 20} if tiles else {}
    with lone_proxy(model if tiles else checkpoint(model), engine, limits={"memory": "1GiB"}) as proxy:
        assert chat(encoded("RGB", (8, 8))) == 200
        assert chat(encoded("1", (10_000, 10_000))) == 413
        assert chat(*(encoded("RGB", (64, 64 + n)) for n in range(8))) == (413 if tiles else 200)
        side = 5000 if tiles else 6000  # so that one fits, and two do not
        images = [encoded("LA", (side, side + n)) for n in range(6)]
        with ThreadPoolExecutor(len(images)) as threads:
            statuses, peak = growth(proxy.process.pid, lambda: set(threads.map(chat, images)))
        assert 200 in statuses and statuses <= {200, 429} and peak < 1 << 30
