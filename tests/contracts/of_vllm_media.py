"""vLLM downloads, decodes and processes media in the ways that `app/proxy/media/` expects."""

import asyncio
import io
import threading
import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock, patch

import pytest
import torch
from aiohttp import web
from PIL import Image
from vllm.entrypoints.scale_out.token_in_token_out.mm_serde import decode_mm_kwargs_item, encode_mm_kwargs_item
from vllm.entrypoints.scale_out.token_in_token_out.protocol import MultiModalFeatures, PlaceholderRangeInfo
from vllm.exceptions import GracefulHTTPError, VLLMValidationError
from vllm.multimodal.media import AudioMediaIO, ImageMediaIO, VideoMediaIO

from ray_epd.app.proxy.admission.request_budget import Capacity, Exchange, current_exchange
from ray_epd.app.proxy.media import download, fetch, processing
from ray_epd.app.proxy.media.addresses import LOOPBACK, guarded_session
from ray_epd.app.proxy.media.cache import MediaCache
from ray_epd.app.proxy.media.checks import MediaChecks
from ray_epd.app.proxy.media.rendered import RenderedMedia
from ray_epd.configs.schema import LimitsConfig
from ray_epd.connectors.upstream import vllm_version
from tests.contracts.releases import FROM_0_36
from tests.support.media import ask, data_url, image, recording, wav

CHAT, GENERATE = "/v1/chat/completions", "/inference/v1/generate"
SIGNATURE = "signature-that-no-message-may-hold"


def spy(owner, name):
    """Fails if there is no such attribute."""
    return patch.object(owner, name, MagicMock(wraps=getattr(owner, name)))


def picture(file_format="PNG"):
    Image.new("RGB", (64, 48)).save(file := io.BytesIO(), file_format)
    return file.getvalue()


@asynccontextmanager
async def connector(limits=None, **options):
    """Our connector, within a request that has these limits."""
    with ThreadPoolExecutor(1) as thread:
        images = fetch.ImageCosts(SimpleNamespace(_mm_executor=thread, mm_processor=None))
    async with guarded_session(LOOPBACK) as session:
        with Exchange(Capacity(LimitsConfig(**limits or {}))):
            yield fetch._LimitedMediaConnector(session, images, **options)


@asynccontextmanager
async def site(*answers):
    """Yields the URL of an image on loopback, and the requests for it.

    Each request gets the next status in `answers`, and the last one repeats. None is no answer at all.
    """
    requests, closing = [], asyncio.Event()

    async def answer(request):
        requests.append(request)
        if (status := answers[: len(requests)][-1]) is None:
            await closing.wait()
        return web.Response(status=status or 200, body=picture())

    runner = web.ServerRunner(web.Server(answer, access_log=None))
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/a.png?{SIGNATURE}", requests
    finally:
        closing.set()
        await runner.cleanup()


def downloaded(*answers, timeout=60):
    """The image's size or the refusal's message, and the requests that it took."""

    async def main():
        async with site(*answers) as (url, requests), connector() as ours:
            try:
                return (await ours.load_from_url_async(url, ImageMediaIO(), fetch_timeout=timeout)).size, requests
            except GracefulHTTPError as error:
                assert error.http_status == 422 and SIGNATURE not in error.message
                return error.message, requests

    return asyncio.run(main())


@pytest.fixture
def two_tries(monkeypatch):
    monkeypatch.setenv("VLLM_MEDIA_FETCH_MAX_RETRIES", "2")


def test_a_download_is_tried_again_only_after_a_transient_error(two_tries):
    size, (_, second) = downloaded(503, 200)
    assert size == (64, 48) and second.headers["User-Agent"].startswith("vLLM/")
    message, requests = downloaded(404, 200)
    assert "its URL answers with HTTP 404" in message and len(requests) == 1


def test_a_download_whose_tries_are_used_up_is_refused_without_its_url(two_tries):
    message, requests = downloaded(503)
    assert "its URL answers with HTTP 503" in message and len(requests) == 2


def test_a_download_ends_at_its_deadline(two_tries):
    """The deadline is twice the timeout, so it passes during the pause of a second before the next try."""
    message, _ = downloaded(None, timeout=0.2)
    assert message.endswith("cannot be fetched in time" if FROM_0_36 else "cannot be fetched (TimeoutError)")


def test_waiting_for_a_slot_does_not_count_against_a_downloads_deadline():
    clock = SimpleNamespace(now=time.monotonic() - 100)

    async def main():
        async with site(200) as (url, _), connector() as ours:
            ours.connection._slots = slots = asyncio.Semaphore(0)
            options = {"timeout": 30, "allow_redirects": False, "max_bytes": None, "deadline": clock.now + 60}
            waiting = asyncio.create_task(ours.connection.async_get_bytes(url, **options))
            await asyncio.sleep(0)
            clock.now += 100
            slots.release()
            return await waiting

    with patch.object(download, "time", SimpleNamespace(monotonic=lambda: clock.now)):
        assert asyncio.run(main()) == picture()


@pytest.mark.parametrize("source", ["data", "file"])
@pytest.mark.parametrize(
    ("kind", "make"),
    [("image", picture), ("video", lambda: recording("webm", "libvpx", frames=8)), ("audio", lambda: wav([1] * 999))],
)
def test_each_decoder_decodes_through_its_own_load_bytes(kind, make, source, tmp_path):
    (path := tmp_path / "item").write_bytes(make())
    url = path.as_uri() if source == "file" else data_url(f"{kind}/any", path.read_bytes())

    async def load(**limits):
        async with connector(limits, allowed_local_media_path=str(tmp_path)) as ours:
            return await getattr(ours, f"fetch_{kind}_async")(url)

    assert asyncio.run(load()) is not None
    with pytest.raises(GracefulHTTPError, match=r"limits\.memory"):
        asyncio.run(load(memory="1MiB"))


def test_a_list_of_frames_is_decoded_through_the_videos_image_io():
    url = "data:video/jpeg;base64," + ",".join([b64encode(picture("JPEG")).decode()] * 3)

    async def load(frames):
        async with connector({"frames": frames}) as ours:
            return (await ours.fetch_video_async(url)).media[0]

    assert len(asyncio.run(load(3))) == 3
    with pytest.raises(GracefulHTTPError, match=r"limits\.frames"):
        asyncio.run(load(2))


def test_a_video_loader_prepares_chooses_and_reads_through_its_class_methods():
    decoder = VideoMediaIO(ImageMediaIO(), num_frames=4)
    loader = type("Loader", (type(decoder.video_loader),), {})
    decoder.video_loader = loader()
    with (
        spy(loader, "_prepare_source") as prepared,
        spy(loader, "compute_frames_index_to_sample") as chosen,
        spy(loader, "read_frames") as read,
    ):
        decoder.load_bytes(recording("webm", "libvpx", frames=8))
    assert prepared.called and chosen.called and read.called


def test_one_decoder_may_serve_several_videos_at_once():
    """vLLM's routes for decisions use one for all videos. Only the chosen frames count against the limit."""
    shared = VideoMediaIO(ImageMediaIO(), num_frames=4)
    urls = [data_url("video/webm", recording("webm", "libvpx", frames=frames)) for frames in (10, 20)]

    async def load():
        async with connector({"frames": 4}) as ours:
            return await asyncio.gather(*(ours.load_from_url_async(url, shared) for url in urls))

    assert [video.media[1]["frames_indices"] for video in asyncio.run(load())] == [[0, 3, 6, 9], [0, 6, 12, 19]]


def test_a_plugins_decoder_keeps_its_own_methods():
    class Halving(AudioMediaIO):
        def load_bytes(self, data):
            samples, rate = super().load_bytes(data)
            return samples[::2], rate // 2

    async def load():
        async with connector() as ours:
            return await ours.load_from_url_async(data_url("audio/wav", wav([1] * 1000)), Halving())

    samples, rate = asyncio.run(load())
    assert (len(samples), rate) == (500, 8000)


def test_media_is_processed_on_one_thread_and_a_miss_is_a_value_error(api):
    processor, threads = api.renderer.mm_processor, []
    find_missing = processor._get_cache_missing_items

    def watched(cache, mm_data_items, mm_hashes):
        threads.append(threading.current_thread())
        with pytest.raises(ValueError) as miss:
            find_missing(cache=cache, mm_data_items=mm_data_items, mm_hashes=mm_hashes)
        raise miss.value

    with (
        patch.object(processor, "_get_cache_missing_items", watched),
        spy(api.renderer, "_process_multimodal_async") as processed,
    ):
        unsent = {"type": "image_url", "image_url": None, "uuid": "never sent"}
        assert api.post(CHAT, messages=ask(unsent)).status_code == 400
    assert "image" in processed.call_args.args[1]
    executor = api.renderer._mm_executor
    assert executor._max_workers == 1 and threads == [executor.submit(threading.current_thread).result()]


def test_an_error_that_vllm_would_answer_with_a_500_is_blamed_on_the_media():
    renderer = SimpleNamespace(_process_multimodal_async=AsyncMock(side_effect=IndexError(7)), mm_processor_cache=None)
    processing.install(renderer, None)
    with pytest.raises(VLLMValidationError, match=r"does not fit its prompt.*IndexError: 7"):
        asyncio.run(renderer._process_multimodal_async([], {}))


def test_a_rendered_request_has_the_fields_that_we_expect_of_this_version():
    assert ("kwargs_refs" in MultiModalFeatures.model_fields) == vllm_version.RENDERS_REFERENCES
    assert ("is_embed" in PlaceholderRangeInfo.model_fields) == vllm_version.RENDERS_EMBED_MASKS


@pytest.fixture
def generate(api):
    """Posts a rendered request with one image through our checks. Its arguments replace fields of `features`."""
    route = api.state.serving_tokens
    request = api.post(f"{CHAT}/render", messages=ask(image(1)), max_tokens=1).raise_for_status().json()

    def generate(**changes):
        return api.post(GENERATE, **request | {"features": request["features"] | changes})

    with patch.object(route, "serve_tokens", route.serve_tokens):
        RenderedMedia(MediaCache(None, "127.0.0.1"), MediaChecks(api.renderer.model_config)).attach(route)
        checked = route.serve_tokens

        async def within_exchange(*args):
            token = current_exchange.set(Exchange(Capacity(LimitsConfig())))
            try:
                return await checked(*args)
            finally:
                current_exchange.reset(token)

        route.serve_tokens, generate.features = within_exchange, request["features"]
        yield generate


def test_the_route_for_tokens_goes_through_serve_tokens(generate):
    assert generate().status_code == 200
    assert "cannot be decoded" in generate(kwargs_data={"image": ["AAAA"]}).text


def test_metadata_is_checked_too_since_it_overrides_an_items_fields(generate):
    metadata = decode_mm_kwargs_item(generate.features["mm_metadata"]["image"][0])
    metadata["image_grid_thw"].data = torch.tensor([1, 2, 2])
    for sent, words in ((encode_mm_kwargs_item(metadata), "does not match"), ("AAAA", "`mm_metadata` cannot be")):
        answer = generate(mm_metadata={"image": [sent]})
        assert answer.status_code == 400 and "Cannot use image 1" in answer.text and words in answer.text
