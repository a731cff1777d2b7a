"""A proxy's media code and a preprocessor in one process, beside a renderer of plain vLLM. No engine runs."""

import asyncio
import os
import pickle
from contextlib import contextmanager
from copy import deepcopy
from types import SimpleNamespace
from unittest.mock import patch

import torch
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY
from vllm.renderers import ChatParams, renderer_from_config

from ray_epd.actors.media.buffers import PixelBuffers
from ray_epd.actors.media.preprocessing import MemoryFile
from ray_epd.actors.media.preprocessor import Preprocessor
from ray_epd.actors.media.processor import ItemProcessor
from ray_epd.app.proxy.admission.request_budget import Capacity, Exchange
from ray_epd.app.proxy.media import fetch, setup
from ray_epd.app.proxy.media.cache import MediaCache
from ray_epd.app.proxy.media.file_item import source_of
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.app.proxy.vllm_api.request import Model
from ray_epd.configs.schema import LimitsConfig, parse
from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.plugin_params import Settings
from tests.support.media import ask
from tests.support.servers import CPU_FLAGS


def engine_config(model, **engine):
    from ray_epd.actors.engine import config, handoff

    settings = Settings(m.Address("127.0.0.1", 1, ""), "p2p", "tcp", "get", 1 << 20)
    ours = parse({"model": str(model), "engine": CPU_FLAGS | {"max_model_len": 4096} | engine})
    return config.build(ours, "decode", "cpu", settings, handoff.OwnHandoff(settings), 0)


@contextmanager
def file_path(built):
    with asyncio.Runner() as runner, patch.dict(os.environ, VLLM_MEDIA_CONNECTOR="http"):
        session = None

        def guarded_session(networks, make=fetch.guarded_session):
            nonlocal session
            return (session := make(networks))

        with patch.object(fetch, "guarded_session", guarded_session):
            path = runner.run(FilePath().start(built, runner))
        os.environ["VLLM_MEDIA_CONNECTOR"] = "http"
        yield path
        runner.run(session.close())


class FilePath:
    async def start(self, built, runner):
        config = pickle.loads(built.pickled())[1]
        self._runner, self.model = runner, Model(config, False)
        self._plain, self._ours = renderer_from_config(config), renderer_from_config(config)
        cache = MediaCache(Membership(), "127.0.0.1")
        await cache.attach(self._ours, "api")
        setup.install(self._ours, cache, ())
        self._connector = MEDIA_CONNECTOR_REGISTRY.name2class["ray-epd"]
        self._preprocessor, self._buffers = Preprocessor(), PixelBuffers(2)
        self._preprocessor._processor = ItemProcessor(config.model_config)
        return self

    def plain(self, *parts, **options):
        return self._runner.run(_render(self._plain, parts, **options))

    def ours(self, *parts, limits=None, decodes_here=False, **options):
        """The prompt's `tokens`, its `features` and the request's `trace`."""

        async def render():
            with Exchange(Capacity(LimitsConfig(**limits or {}))) as exchange:
                exchange.decodes_here = decodes_here
                rendered = await _render(self._ours, parts, **options)
                rendered.trace = exchange.trace
                return rendered

        MEDIA_CONNECTOR_REGISTRY.register("ray-epd")(self._connector)
        with patch.dict(os.environ, VLLM_MEDIA_CONNECTOR="ray-epd"):
            return self._runner.run(render())

    def pixels(self, feature):
        """What a worker makes of the item: its fields, or the cause of its failure."""
        if (source := source_of(feature.data)) is None:
            return feature.data.get_data()
        file, target = MemoryFile(), self._buffers.take()
        os.write(file.fd, source.file.data)
        answer = self._runner.run(self._preprocessor.preprocess(source.work, file.path, target.file.path))
        if isinstance(answer, str):
            return answer
        tensors = self._buffers.tensors(target, answer)
        return feature.data.get_data() | {name: tensors[name][slice(*rows)] for name, rows in source.work.rows.items()}

    def same(self, *parts, reference=None, **options):
        """Asserts that workers would get plain vLLM's tokens and pixels, bit for bit.

        Returns our prompt, with the items that it is cut into as `cut`.
        """
        ours, theirs = self.ours(*parts, **options), self.plain(*reference or parts, **options)
        assert ours.tokens == theirs.tokens
        ours.cut = []
        for our, their in zip(ours.features, theirs.features, strict=True):
            assert (our.mm_position.offset, our.mm_position.length) == (
                their.mm_position.offset,
                their.mm_position.length,
            )
            ours.cut += (pieces := self.model.cut(our))
            made = [self.pixels(piece) for piece in pieces]
            assert not [cause for cause in made if isinstance(cause, str)]
            for name, field in their.data.items():
                if len(pieces) == 1:
                    assert torch.equal(torch.as_tensor(made[0][name]), torch.as_tensor(field.data)), name
                elif name.startswith("pixel"):
                    assert torch.equal(torch.cat([piece[name] for piece in made]), field.data), name
        return ours


async def _render(renderer, parts, media_io_kwargs=None, mm_processor_kwargs=None, skip_mm_cache=False):
    params = ChatParams(media_io_kwargs=media_io_kwargs, mm_processor_kwargs=mm_processor_kwargs)
    extras = {"mm_processor_kwargs": mm_processor_kwargs} if mm_processor_kwargs else None
    chat = ask(*deepcopy(parts), "Well?")
    _, (prompt,) = await renderer.render_chat_async([chat], params, prompt_extras=extras, skip_mm_cache=skip_mm_cache)
    features = [
        MultiModalFeatureSpec(
            data=item, modality=modality, identifier=f"{modality}{index}".ljust(40), mm_position=place
        )
        for modality, items in prompt["mm_kwargs"].items()
        for index, (item, place) in enumerate(zip(items, prompt["mm_placeholders"][modality], strict=True))
    ]
    features.sort(key=lambda feature: feature.mm_position.offset)
    return SimpleNamespace(tokens=prompt["prompt_token_ids"], features=features)
