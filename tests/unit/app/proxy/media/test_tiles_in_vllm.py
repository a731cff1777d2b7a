"""Tiles against vLLM's own processors, vision towers and block hashes, with random weights and no engine."""

import asyncio
import os
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from tests.support.servers import SMOLVLM

pytestmark = pytest.mark.ci  # vLLM is slow to import

TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(scope="module", autouse=True)
def environment():
    """vLLM sets variables as it builds a config, and the servers of later tests must not inherit them."""
    with patch.dict(os.environ):
        yield


def smolvlm(folder):
    import transformers as tf

    config = tf.AutoConfig.from_pretrained(SMOLVLM)
    config.vision_config.update(TINY)
    config.text_config.update(TINY | {"num_key_value_heads": 2, "head_dim": 32})
    config.save_pretrained(folder)
    tf.AutoProcessor.from_pretrained(SMOLVLM).save_pretrained(folder)
    return {"mm_processor_kwargs": {"size": {"longest_edge": 1024}}}


def internvl(folder):
    """Its config class comes with its checkpoints, so here is one with the same fields."""
    import transformers as tf

    class InternVLChatConfig(tf.PreTrainedConfig):
        model_type = "internvl_chat"

        def __init__(self, vision_config=None, text_config=None, **fields):
            self.vision_config = tf.PreTrainedConfig(**vision_config or {})
            self.text_config = tf.LlamaConfig(**text_config or {})
            super().__init__(**fields)

    tf.AutoConfig.register("internvl_chat", InternVLChatConfig, exist_ok=True)
    vision = TINY | {"image_size": 56, "patch_size": 14, "hidden_act": "gelu", "layer_norm_eps": 1e-6}
    vision |= {"initializer_factor": 1.0, "norm_type": "layer_norm", "qk_normalization": False, "qkv_bias": True}
    text = TINY | {"vocab_size": 49_216, "architectures": ["LlamaForCausalLM"]}
    fields = {"downsample_ratio": 0.5, "force_image_size": 56, "ps_version": "v2", "select_layer": -1}
    fields |= {"min_dynamic_patch": 4, "max_dynamic_patch": 4, "dynamic_image_size": True, "use_thumbnail": True}
    InternVLChatConfig(vision, text, architectures=["InternVLChatModel"], **fields).save_pretrained(folder)
    tokenizer = tf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.add_tokens(["<image>", "<img>", "</img>", "<IMG_CONTEXT>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return {}


@pytest.fixture(scope="module", params=[smolvlm, internvl])
def served(request, tmp_path_factory):
    """A config, vLLM's request with one image of five tiles, and a function that makes ours from it."""
    import numpy as np
    from PIL import Image
    from vllm import SamplingParams
    from vllm.engine.arg_utils import EngineArgs
    from vllm.renderers import renderer_from_config
    from vllm.v1.engine.input_processor import InputProcessor

    from ray_epd.app.proxy.observe.trace import Trace
    from ray_epd.app.proxy.vllm_api.request import Model, VllmRequest

    options = request.param(folder := tmp_path_factory.mktemp("model"))
    config = EngineArgs(str(folder), dtype="float32", max_model_len=1024, enforce_eager=True, **options)
    config, noise = config.create_engine_config(), np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8)
    renderer, model = renderer_from_config(config), Model(config, engine_cuts_last_token=False)
    prompt = {"prompt": "Look: <image> What is it?", "multi_modal_data": {"image": Image.fromarray(noise)}}
    (rendered,) = renderer.render_cmpl([prompt])
    theirs = InputProcessor(config, renderer).process_inputs("id", rendered, SamplingParams(), ("generate",))

    async def ours():
        return VllmRequest(theirs, await model.media_keys.keyed(theirs), model, Trace(), lambda *_: None, 0)

    yield SimpleNamespace(config=config, theirs=theirs, ours=lambda: asyncio.run(ours()))
    renderer.shutdown()


@pytest.fixture
def embed(served, tmp_path):
    """Runs the model's vision tower on some features in one batch, as an engine does."""
    import torch
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
    from vllm.multimodal.utils import group_and_batch_mm_items

    def embed(features):
        ((_, batch),) = group_and_batch_mm_items([feature.data for feature in features])
        return torch.cat([*model.embed_multimodal(**batch)])

    with set_current_vllm_config(served.config), torch.no_grad():
        distributed.init_distributed_environment(1, 0, f"file://{tmp_path}/group", 0, "gloo")
        distributed.ensure_model_parallel_initialized(1, 1)
        model = initialize_model(served.config)
        for weight in model.parameters():
            weight.normal_(std=0.2)
        process_weights_after_loading(model, served.config.model_config, torch.device("cpu"))
        yield embed
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


def received(frames):
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.serial_utils import MsgpackDecoder

    return MsgpackDecoder(EngineCoreRequest).decode(frames)


def places(features):
    return [f.mm_position.offset + at for f in features for at in f.mm_position.is_embed.nonzero().flatten().tolist()]


def test_tiles_give_the_images_embeddings_at_the_same_places_whether_apart_or_together(served, embed):
    import torch

    ours, whole = served.ours(), embed(served.theirs.mm_features)
    apart = [embed(received(ours.for_encoder(key, key)).mm_features) for key in ours.media]
    together = received(ours.for_decode(ours.media)).mm_features
    assert len(apart) == 5 and not torch.allclose(apart[0], apart[1], atol=1e-2)
    torch.testing.assert_close(torch.cat(apart), whole, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(embed(together), whole, atol=1e-3, rtol=1e-3)
    assert places(together) == places(served.theirs.mm_features)
    assert len({item.whole for item in ours.media.values()}) == 1


def test_a_head_has_the_first_block_hashes_of_the_prompt(served):
    from vllm.v1.request import Request

    from ray_epd.app.proxy.vllm_api.request import _hasher
    from ray_epd.connectors.layout.prefix_keys import Hashing

    ours, hashing = served.ours(), Hashing(4, "sha256")
    for item in ours.demand.items:
        head = Request.from_engine_core_request(received(ours.for_head(item.stop, ())), _hasher(hashing))
        assert [digest.hex() for digest in head.block_hashes] == ours.hashes(hashing)[: item.stop // 4]
        assert head.mm_features[-1].identifier == item.key


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize(("found", "reused"), [(0, 0), (16, 16), (64, 32), (96, 32), (128, 64)])
def test_what_a_requests_own_heads_have_computed_is_no_cache_hit(split, found, reused):
    from vllm.v1.metrics.stats import PrefillStats

    from ray_epd.app.proxy.vllm_api.request import _count_true_reuse
    from ray_epd.connectors import messages as m

    stats = PrefillStats()
    stats.set(170, *((0, 169) if split else (found, 0)))
    stats.finalize(160)
    _count_true_reuse(stats, m.Prefilled(cached_tokens=found, cacheable_tokens=160) if split else None, range(32, 96))
    assert (stats.num_cached_tokens, stats.num_cache_creation_tokens) == (reused, 160 - reused)
