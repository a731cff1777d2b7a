"""A request that ends badly is freed at once. The garbage collector comes to old objects only when memory has grown."""

import gc
import json
from http import HTTPStatus
from pathlib import Path

import pytest

from ray_epd.app.proxy.admission.request_budget import RefusedError
from tests.support.checkpoints import checkpoint
from tests.support.lone_proxy import StandIn, lone_proxy

pytestmark = pytest.mark.ci
MARK, CHAT = "a text that only this request has", "/v1/chat/completions"


class Searching(StandIn):
    """Keeps all garbage. Each request notes in the file `found` how often the new garbage has the mark."""

    def __init__(self, *_):
        gc.set_debug(gc.DEBUG_SAVEALL)

    async def run(self, request, trace, content, origin):
        if origin.priority:
            raise RefusedError(HTTPStatus.BAD_REQUEST, "refused in the pipeline")
        gc.collect()
        texts = [held for held in gc.get_referents(*gc.garbage) if isinstance(held, str | bytes)]
        (Path.home() / "found").write_text(json.dumps(sum(MARK in str(text) for text in texts)))
        self.earlier = [*getattr(self, "earlier", ()), *gc.garbage]
        gc.garbage.clear()
        await super().run(request, trace)


@pytest.fixture(scope="module")
def proxy():
    with lone_proxy(checkpoint("qwen_vl"), pipeline=f"{__name__}:Searching") as server:
        yield server


def chat(content, **options):
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 2} | options


def marks_in_garbage(proxy):
    assert proxy.http.post(CHAT, json=chat("hello")).status_code == 200
    return json.loads(proxy.log.with_name("found").read_text())


BROKEN_IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
CASES = {
    "answered": chat(MARK),
    "too long": chat(MARK * 2000),
    "malformed": chat(MARK, temperature="hot"),
    "refused by vLLM": chat(MARK, logit_bias={"999999999": 1}),
    "refused by us": chat(MARK, stop=[MARK], priority=1),
    "broken image": chat([{"type": "text", "text": MARK}, BROKEN_IMAGE]),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_nothing_of_a_request_is_left_to_the_garbage_collector(proxy, case, stream):
    response = proxy.http.post(CHAT, json=CASES[case] | {"stream": stream})
    assert ('"error"' in response.text) == (case != "answered")
    assert marks_in_garbage(proxy) == 0
