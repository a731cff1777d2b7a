"""The Python driver, and the examples of the docs."""

import asyncio
import io
import re
import subprocess
import sys

import pytest
from PIL import Image

from ray_epd.app import RequestError, connect
from tests.driving.conftest import KEY
from tests.support.media import ask, data_url
from tests.support.parity import assert_split
from tests.support.sabotage import sabotage
from tests.support.servers import ROOT

pytestmark = pytest.mark.ci
GREEDY = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}


def run(cluster, *command):
    environment = cluster.environment | {"VLLM_API_KEY": KEY, "RAY_ADDRESS": cluster.address}
    return subprocess.check_output([sys.executable, *command], env=environment, text=True, timeout=300)


def test_every_form_of_an_image_gives_the_answer_of_the_plain_route(epd, split, tmp_path):
    image, png = Image.effect_mandelbrot((128, 96), (-2, -1, 1, 1), 30).convert("RGB"), io.BytesIO()
    image.save(png, "PNG")
    image.save(path := tmp_path / "an image.png")
    url = data_url("image/png", png.getvalue())
    body = {"messages": ask({"type": "image_url", "image_url": {"url": url}}, "What?")} | GREEDY
    expected = split.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]
    for form in (image, [path], str(path), url, png.getvalue()):
        answer = epd.chat("What?", form, **GREEDY)
        assert (answer.text, answer.finish_reason) == (expected, "length")
        trace = epd.trace(answer)
        assert trace["media_encoded"] + trace["media_reused"] == 1 and trace["route"]["prefill"]


def test_sync_async_and_streamed_answers_agree_even_inside_an_event_loop(epd):
    async def main():
        pieces = [piece async for piece in epd.astream("Tell.", **GREEDY)]
        assert len({piece.id for piece in pieces}) == 1 < len(pieces)
        streamed = ("".join(piece.text for piece in stream) for stream in (pieces, epd.stream("Tell.", **GREEDY)))
        return {epd.chat("Tell.", **GREEDY).text, (await epd.achat(ask("Tell."), **GREEDY)).text, *streamed}

    (text,) = asyncio.run(main())
    assert text


def test_leaving_a_stream_stops_it_and_every_proxy_knows_a_running_request(epd, split, cluster):
    with sabotage(cluster, "slow"):
        for piece in epd.stream("Go on.", max_tokens=900, ignore_eos=True):
            assert [epd.trace(piece)["end_ms"] for _ in range(8)] == [None] * 8
            break
        split.wait_until_idle(timeout=10)
    assert epd.trace(piece)["output_tokens"] < 900


def test_map_keeps_order_and_its_bound_and_survives_failures(epd, tmp_path):
    requests = [{"prompt": f"Number {n}.", "max_tokens": 30 - 2 * n} for n in range(12)]
    requests[3:3] = [{"prompt": "a", "images": tmp_path / "missing.png"}, {"prompt": "a", "temperature": -1}]
    results = epd.map(iter(requests), concurrency=3, progress=False, ignore_eos=True)
    missing, refused = results.pop(3), results.pop(3)
    assert isinstance(missing, FileNotFoundError) and refused.status == 400 and "temperature" in str(refused)
    assert [answer.response["usage"]["completion_tokens"] for answer in results] == list(range(30, 6, -2))
    spans = [(t["arrived_at"], t["arrived_at"] + t["end_ms"] / 1000) for t in map(epd.trace, results)]
    assert 1 < max(sum(start <= moment < end for start, end in spans) for moment, _ in spans) <= 3


def test_a_wrong_key_and_an_unknown_id_are_named(epd):
    with pytest.raises(RequestError, match="key is missing or wrong"):
        connect(epd.url, api_key="other").status()
    with pytest.raises(RequestError, match="No recent request") as error:
        epd.trace("a/b?c")
    assert error.value.status == 404


def test_the_example_that_captions_a_folder(split, cluster, tmp_path):
    Image.new("RGB", (64, 64), "red").save(tmp_path / "a.jpg")
    (tmp_path / "b.txt").write_text("no image")
    output = run(cluster, ROOT / "docs/examples/caption.py", tmp_path, split.url)
    assert re.fullmatch(r"a\.jpg: ['\"].+\nb\.txt: failed: .*image 1.*\n", output)


def test_the_doctor_measures_a_config_against_the_running_cluster(split, cluster):
    doctor = "from ray_epd.app.cli import main; main()"
    output = run(cluster, "-c", doctor, "doctor", ROOT / "serve_config.yaml")
    assert f"Ray can place 3 workers on the cluster at {cluster.address}" in output


def test_the_example_that_calls_from_another_application(epd, cluster):
    answer_id = re.search(r"^chatcmpl-\S+", run(cluster, ROOT / "docs/examples/compose.py"), re.M)[0]
    assert_split(epd.trace(answer_id))
