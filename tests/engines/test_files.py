"""Files, segments and documents on real engines: a tiny Qwen3-VL on two encoders, against plain vLLM."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from signal import SIGKILL

import pytest

from tests.support import crashing_decoder
from tests.support.checkpoints import checkpoint
from tests.support.media import (
    as_image,
    as_video,
    ask,
    data_url,
    document,
    encoded_image,
    film,
    image,
    pages_of,
    with_late_orientation,
)
from tests.support.parity import Pair, assert_same
from tests.support.servers import CPU_FLAGS, eventually, plain

pytestmark = pytest.mark.ci

CHAT = "/v1/chat/completions"
PAGES = (128, 96), (96, 192), (64, 64)
ENGINE = CPU_FLAGS | {
    "max_model_len": 4096,
    "mm_processor_kwargs": {"size": {"shortest_edge": 4096, "longest_edge": 1 << 21}},
}
API = {"trust_request_mm_kwargs": True, "enable_scale_out": True}


@pytest.fixture(scope="module")
def servers(cluster, tmp_path_factory):
    args = {"encoder": {"replicas": 2}, "routing": {"split": "auto"}, "proxy": {"replicas": 2}}
    args |= {"targets": {"first_token": 600, "token_gap": 5}}
    args["environment"] = crashing_decoder.environment(tmp_path_factory.mktemp("plugin"))
    with (
        plain(checkpoint("qwen_vl"), ENGINE | API) as reference,
        cluster.split(reference.model, engine=ENGINE, api=API, **args) as split,
    ):
        yield Pair(split, reference.wait())


@pytest.fixture(autouse=True)
def nothing_stays_held(servers, cluster):
    yield
    servers.split.wait_until_idle()
    eventually(lambda: not held_files(cluster), timeout=5)


def held_files(cluster):
    """The files that workers have open."""
    found = []
    for process in cluster.processes():
        with suppress(OSError):
            found += [fd for fd in Path(f"/proc/{process.pid}/fd").iterdir() if "ray-epd-media" in str(fd.readlink())]
    return found


def encoders(servers):
    return sorted(worker["id"] for worker in servers.split.workers("encoder"))


def encodes(trace):
    return [stage for stage in trace["stages"] if stage["name"] == "encode"]


def assert_by_files(trace, files, encoded):
    assert (trace["media_files"], trace["decoded_in_proxy"]) == (files, None), trace
    assert (trace["media_encoded"], trace["media_reused"]) == (encoded, files - encoded), trace
    assert (trace["recomputes"], trace["attempts"]) == (0, 1), trace


def post(server, *parts, **options):
    body = {"messages": ask(*parts, "Well?"), "max_tokens": 6, "temperature": 0, "logprobs": True} | options
    return server.http.post(CHAT, json=body)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"])
def test_each_kind_of_image_travels_as_a_file_and_a_repeat_is_reused_on_any_proxy(servers, file_format):
    part = as_image(encoded_image(list(file_format.encode()), (320, 200), file_format))
    assert_by_files(servers.chat(ask(part, "What is it?"))[1], files=1, encoded=1)
    for question in ("And now?", "Now?"):
        _, trace = servers.chat(ask(question, part))
        assert_by_files(trace, files=1, encoded=0)
        assert encodes(trace) == []


@pytest.mark.parametrize(
    ("frames", "options"),
    [(100, {}), (32, {}), (32, {"size": {"shortest_edge": 4096, "longest_edge": 1 << 20}, "resample": 2})],
    ids=["long", "clip", "own options"],
)
def test_a_video_is_spread_over_every_encoder(servers, frames, options):
    body = {"media_io_kwargs": {"video": {"video_backend": "opencv", "num_frames": frames}}}
    body |= {"mm_processor_kwargs": options}
    _, trace = servers.chat(ask(as_video(film(250, (256, 192), seed=frames)), "What happens?"), extra_body=body)
    assert_by_files(trace, files=1, encoded=1)
    assert sorted(trace["route"]["encode"]) == encoders(servers) and len(encodes(trace)) > 1


def test_prefill_starts_on_a_videos_first_segments(servers):
    """A head is sent only if the measured speeds say that it is worth two steps, and a busy machine distorts those."""
    body = {"media_io_kwargs": {"video": {"video_backend": "opencv", "num_frames": 200}}}
    body["mm_processor_kwargs"] = {"size": {"shortest_edge": 4096, "longest_edge": 4 << 20}}

    def overlaps(seed):
        _, trace = servers.chat(ask(as_video(film(600, (320, 256), seed=seed)), "What happens?"), extra_body=body)
        encoded_ms = max(stage["end_ms"] for stage in encodes(trace))
        return any(stage["name"] == "prefill" and stage["start_ms"] < encoded_ms for stage in trace["stages"])

    assert any(map(overlaps, range(1, 6)))


@pytest.mark.parametrize(("file_format", "as_file"), [("PDF", False), ("PDF", True), ("TIFF", False)])
def test_a_documents_answer_is_that_of_its_pages(servers, file_format, as_file):
    data = document(file_format, *PAGES, seed=len(file_format) + 10 * as_file)
    part = {"type": "file", "file": {"file_data": data_url("application/pdf", data)}} if as_file else as_image(data)
    ours = post(servers.split, part).raise_for_status().json()
    assert_same(ours, post(servers.reference, *pages_of(data)).json())
    assert_by_files(trace := servers.split.trace(ours["id"]), files=3, encoded=3)
    assert sorted(trace["route"]["encode"]) == encoders(servers)
    assert_by_files(servers.split.trace(post(servers.split, "Again:", part).json()["id"]), files=3, encoded=0)


def test_the_responses_api_takes_a_pdf_and_tokenize_counts_its_pages(servers):
    data = document("PDF", *PAGES, seed=20)
    content = [{"type": "input_file", "filename": "a.pdf", "file_data": data_url("application/pdf", data)}]
    body = {"input": [{"role": "user", "content": content}], "max_output_tokens": 4}
    used = servers.split.http.post("/v1/responses", json=body).raise_for_status().json()["usage"]["input_tokens"]
    ours = servers.split.http.post("/tokenize", json={"messages": ask(as_image(data))}).json()
    assert ours == servers.reference.http.post("/tokenize", json={"messages": ask(*pages_of(data))}).json()
    assert used == ours["count"]


def test_a_uuid_names_a_document_on_every_proxy(servers):
    data = document("PDF", *PAGES, seed=21)
    first = post(servers.split, as_image(data, uuid="paper")).json()
    with ThreadPoolExecutor(4) as threads:
        bare = [{"type": "image_url", "image_url": None, "uuid": "paper"}] * 8
        for again in threads.map(lambda part: post(servers.split, part).json(), bare):
            assert_same(again["choices"], first["choices"])


@pytest.mark.parametrize("options", [{}, {"stream": True}, {"n": 2, "temperature": 1, "seed": 1}], ids=str)
def test_an_image_that_differs_from_its_header_is_decoded_in_the_proxy(servers, options):
    """Its tokens are as many either way, but their positions differ."""
    part = as_image(with_late_orientation(encoded_image(len(str(options)), (256, 64))))

    def send(server):
        chat = {"model": server.model, "messages": ask(image(1), part), "max_tokens": 6, "temperature": 0} | options
        answer = server.openai.chat.completions.create(**chat, logprobs=True)
        if not options.get("stream"):
            return answer.to_dict()
        chunks = list(answer)
        entries = [
            entry for chunk in chunks if chunk.choices[0].logprobs for entry in chunk.choices[0].logprobs.content
        ]
        return {"id": chunks[0].id, "logprobs": [entry.logprob for entry in entries]}

    answer, trace = servers.same(send)
    assert "image 2" in trace["decoded_in_proxy"] and "differ" in trace["decoded_in_proxy"], answer
    assert (trace["media_files"], trace["recomputes"], trace["outcome"]) == (0, 1, "answered")
    assert trace["sequences"] == options.get("n", 1)


@pytest.mark.parametrize("stream", [False, True])
def test_a_cut_image_gets_the_status_and_the_cause_that_decoding_gives(servers, stream):
    reply = post(servers.split, image(2), as_image(encoded_image(1, (640, 480), "JPEG")[:2000]), stream=stream)
    assert reply.status_code == 400 and "image 2" in reply.text and "truncated" in reply.text


def preprocessors(cluster):
    return [process for process, title in cluster.titles().items() if "-preprocessor" in title]


@pytest.mark.parametrize("stream", [False, True])
def test_a_decoders_crash_costs_one_request(servers, stream):
    before = {worker["id"] for worker in servers.split.status()["workers"]}
    with ThreadPoolExecutor(4) as threads:
        others = [threads.submit(servers.chat, ask(image([30, stream, n]), "Fine?")) for n in range(3)]
        reply = post(servers.split, as_image(crashing_decoder.IMAGE), stream=stream)
    assert reply.status_code == 400 and "image 1 of the request: its decoder crashed" in reply.text
    for other in others:
        assert_by_files(other.result()[1], files=1, encoded=1)
    assert {worker["id"] for worker in servers.split.status()["workers"]} == before


def test_killed_preprocessors_cost_no_request(servers, cluster):
    doomed = preprocessors(cluster)
    assert doomed
    for process in doomed:
        os.kill(process.pid, SIGKILL)
    assert_by_files(servers.chat(ask(image(31), image(32), "Still there?"))[1], files=2, encoded=2)
