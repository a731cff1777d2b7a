"""No API key or `cache_salt` reaches what another has left in a cache, and no `uuid` stands for the wrong data."""

import io
import json
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from unittest.mock import patch

import pytest
from PIL import ExifTags, Image

from ray_epd.app.client.local_cluster import HOST
from ray_epd.connectors.layout.prefix_keys import Hashing
from tests.support.checkpoints import checkpoint
from tests.support.lone_proxy import StandIn, lone_proxy
from tests.support.media import ask, data_url, image, item, tokens, video
from tests.support.servers import eventually

pytestmark = pytest.mark.ci
CHAT, TEXT, GENERATE = "/v1/chat/completions", "/v1/completions", "/inference/v1/generate"
ONE, TWO = "sk-one", "sk-two"
TENANTS = {"a": {"keys": ["sk-a", "sk-a2"]}, "b": {"keys": ["sk-b"]}, "c": {"keys": ["sk-c"], "tokens_per_minute": 60}}
LONG = "Say it again. " * 20


class Recording(StandIn):
    """Writes down the names under which the fleet would cache each request, and charge it with a crash."""

    async def run(self, request, trace, content, *_):
        names = {"blocks": request.hashes(Hashing(16, "sha256")), "media": list(request.media)}
        with Path(os.environ["RECORD"]).open("a") as record:
            print(json.dumps(names | {"crashes": content.fingerprints}), file=record)
        await super().run(request, trace)


class Proxy:
    def __init__(self, server, record):
        self.server, self.model, self._record = server, server.model, record

    def post(self, key, path, body):
        return self.server.http.post(path, json=body, headers={"Authorization": f"Bearer {key}"})

    def names(self, key, path, body):
        """What `Recording` saw of the request's first sequence."""
        self._record.write_text("")
        reply = self.post(key, path, body)
        assert reply.status_code == 200, reply.text
        return json.loads(self._record.read_text().splitlines()[0])

    def media(self, key, *parts, **options):
        return self.names(key, CHAT, {"messages": ask(*parts)} | options)["media"]

    def misses(self, key, *parts, path=CHAT, **options):
        reply = self.post(key, path, {"messages": ask(*parts)} | options)
        return reply.status_code == 400 and "Cache miss" in reply.text


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tenants")
    environment = {"RECORD": str(folder / "record"), "VLLM_MEDIA_CACHE": str(folder / "downloads")}
    api = {"api_key": [ONE, TWO], "enable_scale_out": True, "lora_modules": [f"tuned={checkpoint('qwen_vl_lora')}"]}
    api["trust_request_mm_kwargs"], engine = True, {"enable_lora": True}
    with lone_proxy(
        checkpoint("qwen_vl"), engine, environment, f"{__name__}:Recording", api=api, tenants=TENANTS
    ) as server:
        yield Proxy(server, folder / "record")


def bare(uuid, kind="image"):
    return {"type": f"{kind}_url", f"{kind}_url": None, "uuid": uuid}


def named(seed, uuid):
    return image(seed) | {"uuid": uuid}


def every(names):
    return {name for kind in names.values() for name in kind}


URL = image(1)["image_url"]["url"]
ANTHROPIC = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": URL.partition(",")[2]}}
RESPONSES = [{"type": "input_image", "image_url": URL, "detail": "auto"}, {"type": "input_text", "text": LONG}]
USAGE_NAMES = ("prompt_tokens", "input_tokens"), ("completion_tokens", "output_tokens")
REQUESTS = {
    "chat": (CHAT, {"messages": ask(image(1), LONG)}),
    "video": (CHAT, {"messages": ask(video(1), LONG)}),
    "stream of several": (CHAT, {"messages": ask(image(1), LONG), "n": 2, "stream": True}),
    "batch": (f"{CHAT}/batch", {"messages": [ask(image(1), LONG)]}),
    "beams": (CHAT, {"messages": ask(image(1), LONG), "use_beam_search": True, "n": 2, "max_tokens": 2}),
    "completion": (TEXT, {"prompt": LONG}),
    "LoRA": (TEXT, {"prompt": LONG, "model": "tuned"}),
    "invocation": ("/invocations", {"prompt": LONG}),
    "response": ("/v1/responses", {"input": [{"role": "user", "content": RESPONSES}]}),
    "message": ("/v1/messages", {"messages": ask(ANTHROPIC, LONG), "max_tokens": 2}),
    "tokens": (GENERATE, {"token_ids": tokens(1, 64), "sampling_params": {"max_tokens": 2}}),
    "scores": ("/generative_scoring", {"query": LONG, "items": ["a"], "label_token_ids": [1000]}),
}


@pytest.mark.parametrize(("path", "body"), REQUESTS.values(), ids=REQUESTS)
def test_two_keys_share_no_block_no_media_key_and_no_record_of_a_crash(proxy, path, body):
    body = {"model": proxy.model} | body
    first, other, again = (proxy.names(key, path, body) for key in (ONE, TWO, ONE))
    assert first["blocks"] or path == "/generative_scoring"
    assert first == again and not every(first) & every(other)


def counted(proxy, tenant):
    text = proxy.server.http.get("/metrics").text
    found = re.findall(rf'epd:tenant_tokens_total{{.*kind="(prompt|output)".*tenant="{tenant}"}} (.*)', text)
    return [float(dict(found)[kind]) for kind in ("prompt", "output")]


@pytest.mark.parametrize(("path", "body"), REQUESTS.values(), ids=REQUESTS)
def test_a_tenants_keys_share_its_caches_with_nobody_else_and_its_tokens_are_those_of_usage(proxy, path, body):
    body = {"model": proxy.model} | body
    first, again, *others = (proxy.names(key, path, body) for key in ("sk-a", "sk-a2", "sk-b", ONE))
    assert first == again and not any(every(first) & every(other) for other in others)
    before = counted(proxy, "a")
    reply = proxy.post("sk-a", path, body | ({"stream_options": {"include_usage": True}} if "stream" in body else {}))
    usage = json.loads(reply.text.split("data: ")[-2] if "stream" in body else reply.text)["usage"]
    told = [usage.get(ours) or usage[theirs] for ours, theirs in USAGE_NAMES]
    eventually(lambda: counted(proxy, "a") != before)
    assert [now - then for now, then in zip(counted(proxy, "a"), before, strict=True)] == told


@pytest.mark.parametrize("beams", [False, True])
def test_every_prompt_of_a_request_counts_whatever_its_id(proxy, beams):
    body = {"prompt": [tokens(1, 30), tokens(2, 20)], "n": 2, "max_tokens": 3, "logprobs": 0, "use_beam_search": beams}
    before = counted(proxy, "b")
    usage = proxy.post("sk-b", TEXT, body | {"request_id": "x-0123456789abcdef-beam"}).json()["usage"]
    eventually(lambda: counted(proxy, "b") != before)
    assert counted(proxy, "b") == [before[0] + 50, before[1] + usage["completion_tokens"]]


def test_of_many_streams_at_once_those_past_the_quota_get_a_429_and_cost_nothing(proxy):
    body = {"prompt": tokens(1, 200), "max_tokens": 2, "stream": True}
    with ThreadPoolExecutor(8) as threads:
        replies = sorted(threads.map(lambda _: proxy.post("sk-c", TEXT, body), range(8)), key=lambda r: r.status_code)
    assert [reply.status_code for reply in replies] == [200] + [429] * 7
    assert all(100 < int(reply.headers["retry-after"]) <= 143 for reply in replies[1:])
    assert counted(proxy, "c") == [200, 2]


def test_no_salt_leads_to_the_blocks_of_another_key_salt_or_lora(proxy):
    from ray_epd.configs.digests import digest

    salts = [None, "1", "a", "1a", "None", ONE, digest(ONE), f"{digest(ONE)}a", digest(TWO)]
    bodies = [{"prompt": LONG, "cache_salt": salt, "model": model} for salt in salts for model in (None, "tuned")]
    firsts = [proxy.names(key, TEXT, body)["blocks"][0] for key in (ONE, TWO) for body in bodies]
    assert len(set(firsts)) == len(firsts)


def test_a_new_salt_does_not_free_a_prompt_that_has_crashed_engines(proxy):
    plain, salted = (proxy.names(ONE, TEXT, {"prompt": LONG, "cache_salt": salt}) for salt in (None, "new"))
    assert plain["crashes"] == salted["crashes"]


@pytest.mark.parametrize("path", [CHAT, f"{CHAT}/render", "/tokenize"])
@pytest.mark.parametrize(("key", "salt"), [(TWO, None), (TWO, "s"), (ONE, None), (ONE, "other")])
def test_a_uuid_belongs_to_its_key_and_salt(proxy, path, key, salt):
    uuid = f"{path} {key} {salt}"
    sent = {"model": proxy.model, "messages": ask(named(2, uuid)), "cache_salt": "s"}
    assert proxy.post(ONE, path, sent).status_code == 200
    assert proxy.misses(key, bare(uuid), path=path, model=proxy.model, cache_salt=salt)

    theirs = proxy.media(key, named(3, uuid), cache_salt=salt)
    assert theirs == proxy.media(key, bare(uuid), cache_salt=salt) == proxy.media(key, image(3), cache_salt=salt)
    assert proxy.media(ONE, bare(uuid), cache_salt="s") == proxy.media(ONE, image(2), cache_salt="s")


def test_a_salt_separates_uuids_without_any_key(lone):
    def status(part, salt):
        return lone.http.post(CHAT, json={"messages": ask(part), "cache_salt": salt}).status_code

    assert status(named(4, "salted"), "a") == status(bare("salted"), "a") == 200
    assert status(bare("salted"), "b") == status(bare("salted"), None) == 400


@pytest.mark.parametrize("options", [{}, {"mm_processor_kwargs": {"max_pixels": 4096}}], ids=["plain", "options"])
def test_data_decides_and_a_uuid_stands_for_the_data_that_it_last_came_with(proxy, options):
    (five,), (six,) = (proxy.media(ONE, image(seed), **options) for seed in (5, 6))
    for seed, key in ((5, five), (6, six), (5, five)):
        assert proxy.media(ONE, named(seed, "camera"), **options) == [key]
        assert proxy.media(ONE, bare("camera"), **options) == [key]
    assert proxy.media(ONE, named(5, "twice"), named(6, "twice"), **options) == [five, six]
    assert proxy.media(ONE, bare("twice"), named(5, "twice"), **options) == [six, five]


def test_an_image_and_a_video_may_have_one_uuid(proxy):
    still, clip = proxy.media(ONE, image(7), video(7))
    assert proxy.media(ONE, named(7, "both"), video(7) | {"uuid": "both"}) == [still, clip]
    assert proxy.media(ONE, bare("both"), bare("both", "video")) == [still, clip]


def rendered(proxy, key, part):
    chat = {"model": proxy.model, "messages": ask(part, "What?"), "max_tokens": 2}
    return proxy.post(key, f"{CHAT}/render", chat).raise_for_status().json()


def with_features(request, **changes):
    return request | {"features": request["features"] | changes}


def test_a_uuid_that_spells_a_hash_neither_reads_nor_replaces_that_item(proxy):
    (hashed,) = rendered(proxy, ONE, image(8))["features"]["mm_hashes"]["image"]
    assert proxy.misses(ONE, bare(hashed)) and proxy.misses(TWO, bare(hashed))

    (unsent,) = rendered(proxy, TWO, image(9))["features"]["mm_hashes"]["image"]
    assert proxy.media(ONE, named(10, unsent)) != proxy.media(ONE, image(9))


@pytest.mark.parametrize("first", ["rendered", "rendered with a uuid", "sent"])
def test_a_rendered_item_belongs_to_its_key_and_salt(proxy, first):
    whole = rendered(proxy, ONE, named(list(first.encode()), "r" if "uuid" in first else None))
    if first == "sent":
        whole = with_features(whole, mm_hashes={"image": ["from elsewhere"]})
    own = proxy.names(ONE, GENERATE, whole) if first == "sent" else None
    by_hash = with_features(whole, kwargs_data=None, mm_metadata=None)
    for key, body in ((TWO, by_hash), (ONE, by_hash | {"cache_salt": "s"})):
        assert "send it with its data" in proxy.post(key, GENERATE, body).text

    others = with_features(rendered(proxy, TWO, image(11)), mm_hashes=whole["features"]["mm_hashes"])
    proxy.names(TWO, GENERATE, others)
    assert proxy.names(ONE, GENERATE, by_hash) == (own or proxy.names(ONE, GENERATE, whole))


def test_a_hash_stands_for_the_rendered_item_that_it_last_came_with(proxy):
    for seed in (12, 13):
        whole = with_features(rendered(proxy, ONE, image(seed)), mm_hashes={"image": ["reused"]})
        by_hash = with_features(whole, kwargs_data=None, mm_metadata=None)
        assert proxy.names(ONE, GENERATE, whole) == proxy.names(ONE, GENERATE, by_hash)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("image_id", ["12345678-1234-5678-1234-567812345678", b"sixteen bytes..."], ids=type)
def test_images_with_one_id_in_their_metadata_stay_apart(proxy, kind, image_id):
    def image(colour):
        exif = Image.Exif()
        exif[ExifTags.Base.ImageID] = image_id
        Image.new("RGB", (64, 64), colour).save(file := io.BytesIO(), kind, exif=exif)
        return item("image", data_url(f"image/{kind.lower()}", file.getvalue()))

    assert proxy.media(ONE, image("red")) != proxy.media(ONE, image("blue"))


def test_a_download_that_vllm_keeps_on_disk_belongs_to_its_key(proxy):
    class Once(BaseHTTPRequestHandler):
        """Like a signed URL that has expired after its first use."""

        statuses = iter([200])

        def do_GET(self):
            self.send_response(next(self.statuses, 403))
            self.end_headers()
            Image.new("RGB", (64, 64)).save(self.wfile, "PNG")

    with HTTPServer((HOST, 0), Once) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        chat = {"messages": ask(item("image", f"http://{HOST}:{server.server_port}/a.png"))}
        statuses = [proxy.post(key, CHAT, chat).status_code for key in (ONE, ONE, TWO)]
        server.shutdown()
    assert statuses == [200, 200, 422]


def test_each_key_renders_its_own_system_prompts():
    import asyncio

    from ray_epd.app.proxy.admission.request_budget import Capacity, Exchange
    from ray_epd.app.proxy.vllm_api.system_prompt import Preambles
    from ray_epd.configs.schema import LimitsConfig

    async def renderings(keys, tenants):
        preambles, capacity = Preambles(None), Capacity(LimitsConfig(), keys)
        with patch.object(preambles, "_tokenize", return_value=[1, 2, 3]) as tokenize:
            for tenant in tenants:
                with Exchange(capacity, tenant=tenant) as exchange:
                    exchange.body = b'{"system": "Be brief."}'
                    assert await preambles.end(exchange, [1, 2, 4]) == 2
        return tokenize.call_count

    assert asyncio.run(renderings(2, ["one", "two", "one"])) == 2
    assert asyncio.run(renderings(1, ["one", ""])) == 1  # `connect(handle)` carries no key
