"""vLLM's processor reaches its cache only in the ways that we confine to a namespace, and so does its downloader."""

import asyncio
import pickle
from unittest.mock import MagicMock

import pytest
from PIL import Image
from vllm.multimodal.media import ImageMediaIO, MediaConnector
from vllm.renderers import renderer_from_config

from ray_epd.app.admission.request_budget import Capacity, Exchange
from ray_epd.app.media import processing
from ray_epd.app.media.cache import MediaCache
from ray_epd.app.routing.membership import Membership
from ray_epd.configs.schema import LimitsConfig


def test_process_multimodal_gives_apply_the_cache_and_the_uuids_that_it_uses(built):
    """We run `_process_multimodal` on `_mm_executor`, as `_process_multimodal_async` does."""
    renderer = renderer_from_config(pickle.loads(built.pickled())[1])
    prompt = renderer.tokenizer.encode("<|vision_start|><|image_pad|><|vision_end|>")
    red, blue = (Image.new("RGB", (64, 64), colour) for colour in ("red", "blue"))

    async def item(tenant, image):
        media = {"multi_modal_data": {"image": [image]}, "multi_modal_uuids": {"image": ["a"]}}
        with Exchange(Capacity(LimitsConfig(), tenants=2), tenant=tenant):
            processed = await renderer.process_for_engine_async({"prompt_token_ids": prompt} | media, 0.0)
        return processed["mm_kwargs"]["image"][0]

    async def check():
        await (cache := MediaCache(Membership(), "127.0.0.1")).attach(renderer)
        processing.install(renderer, cache)
        first = await item("one", red)
        assert await item("one", None) is first
        with pytest.raises(ValueError, match="Cache miss"):
            await item("two", None)
        assert await item("two", red) is not first
        assert await item("one", blue) is not first
        assert await item("one", red) is first

    asyncio.run(check())


def test_a_download_is_looked_up_at_media_cache_path(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_MEDIA_CACHE", str(tmp_path))
    Image.new("RGB", (3, 5)).save(kept := tmp_path / "kept.png")
    connector = MediaConnector(connection=MagicMock())  # it can download nothing
    assert connector._media_cache_path("http://127.0.0.1/a.png").parent == tmp_path
    connector._media_cache_path = lambda _: kept
    assert asyncio.run(connector.load_from_url_async("http://127.0.0.1/a.png", ImageMediaIO())).size == (3, 5)
