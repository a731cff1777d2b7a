"""vLLM's processor reaches its cache only in the ways that we confine to a namespace, and so does its downloader."""

import asyncio
import pickle
from unittest.mock import MagicMock

import pytest
from PIL import Image
from vllm.multimodal.media import ImageMediaIO, MediaConnector
from vllm.renderers import renderer_from_config

from ray_epd.app.proxy.admission.request_budget import Capacity, Exchange
from ray_epd.app.proxy.media import processing
from ray_epd.app.proxy.media.cache import MediaCache
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.configs.schema import LimitsConfig


class Replica:
    """A proxy's renderer and media cache. It asks the `others` where a real one would ask the fleet."""

    def __init__(self, built, others=()):
        self.renderer, self._others = renderer_from_config(pickle.loads(built.pickled())[1]), others
        membership = Membership()
        membership.ask_fleet = self._find
        self.cache = MediaCache(membership, "127.0.0.1")

    async def _find(self, message):
        return next(filter(None, (other.cache.whereabouts(message.name) for other in self._others)), None)

    async def start(self, api="api"):
        await self.cache.attach(self.renderer, api)
        processing.install(self.renderer, self.cache)
        return self

    async def item(self, tenant, colour, **options):
        """The processed image that a request with the `uuid` "a" gets. With no colour, it sends no data."""
        prompt = {
            "prompt_token_ids": self.renderer.tokenizer.encode("<|vision_start|><|image_pad|><|vision_end|>"),
            "multi_modal_data": {"image": [colour and Image.new("RGB", (64, 64), colour)]},
            "multi_modal_uuids": {"image": ["a"]},
        }
        with Exchange(Capacity(LimitsConfig(), api_keys=2), tenant=tenant):
            return (await self.renderer.process_for_engine_async(prompt, 0.0, **options))["mm_kwargs"]["image"][0]


def test_process_multimodal_gives_apply_the_cache_and_the_uuids_that_it_uses(built):
    """We run `_process_multimodal` on `_mm_executor`, as `_process_multimodal_async` does."""

    async def check():
        item = (await Replica(built).start()).item
        first = await item("one", "red")
        assert await item("one", None) is first
        with pytest.raises(ValueError, match="Cache miss"):
            await item("two", None)
        assert await item("two", "red") is not first
        assert await item("one", "blue") is not first
        assert await item("one", "red") is first

    asyncio.run(check())


def test_a_route_that_skips_the_main_cache_fills_it_all_the_same(built):
    """`/render` and `/tokenize` skip it. `_api_process_count` has chosen a cache that keeps the data."""

    async def check():
        item = (await Replica(built).start()).item
        rendered = await item("one", "red", skip_mm_cache=True)
        assert rendered is not None and await item("one", None) is rendered

    asyncio.run(check())


def test_an_entry_is_lent_to_a_replica_of_the_same_config_for_the_same_key(built):
    async def check():
        lender = await Replica(built).start()
        alike, updated = [await Replica(built, [lender]).start(api) for api in ("api", "another")]
        sent = await lender.item("one", "red")
        assert (await alike.item("one", None))["pixel_values"].data.equal(sent["pixel_values"].data)
        for replica, tenant in ((alike, "two"), (updated, "one")):
            with pytest.raises(ValueError, match="Cache miss"):
                await replica.item(tenant, None)

    asyncio.run(check())


def test_a_download_is_looked_up_at_media_cache_path(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_MEDIA_CACHE", str(tmp_path))
    Image.new("RGB", (3, 5)).save(kept := tmp_path / "kept.png")
    connector = MediaConnector(connection=MagicMock())  # it can download nothing
    assert connector._media_cache_path("http://127.0.0.1/a.png").parent == tmp_path
    connector._media_cache_path = lambda _: kept
    assert asyncio.run(connector.load_from_url_async("http://127.0.0.1/a.png", ImageMediaIO())).size == (3, 5)
