import asyncio
import gc
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.ci  # vLLM is slow to import


@pytest.fixture
def key():
    import torch
    from vllm.multimodal import inputs

    from ray_epd.app.proxy.media.keys import MediaKeys

    media = SimpleNamespace(mm_hasher_algorithm="blake3")
    model = SimpleNamespace(get_multimodal_config=lambda: media)
    keys = MediaKeys(SimpleNamespace(model_config=model, lora_config=SimpleNamespace(enable_tower_connector_lora=True)))

    def key(
        name="renderer0-mm-1-image-0", pixel=0.0, grid=(1, 2, 4), dtype=torch.bfloat16, salt=None, lora=None, order=list
    ):
        tensors = {"pixel_values": torch.full((8, 3), pixel, dtype=dtype), "image_grid_thw": torch.tensor(grid)}
        fields = {k: inputs.MultiModalFieldElem(v, inputs.MultiModalBatchedField()) for k, v in order(tensors.items())}
        item, place = inputs.MultiModalKwargsItem(fields), inputs.PlaceholderRange(0, 2)
        features = [inputs.MultiModalFeatureSpec(data=item, modality="image", identifier=name, mm_position=place)]
        tuned = lora and SimpleNamespace(lora_int_id=ord(lora))
        (keyed,) = asyncio.run(keys.keyed(SimpleNamespace(mm_features=features, lora_request=tuned, cache_salt=salt)))
        return keyed.identifier

    yield key
    gc.collect()
    assert len(keys._digests) <= 1  # its thread may still hold the last item


def test_the_order_of_an_items_fields_does_not_change_its_key(key):
    """vLLM takes that order from a set, so each proxy has its own."""
    assert key(order=reversed) == key()


def test_an_item_is_known_by_its_content_whatever_vllm_or_the_client_calls_it(key):
    assert key(name="a uuid") == key()
    others = [key(pixel=1.0), key(grid=(1, 4, 2)), key(salt="a"), key(salt="\ud800"), key(lora="a"), key(lora="b")]
    assert len({key(), *others}) == 1 + len(others)
