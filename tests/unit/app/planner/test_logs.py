import gzip
import json
from pathlib import Path

import pytest

from ray_epd.app.planner import inputs
from ray_epd.app.planner.load import OfferedLoad
from ray_epd.app.planner.logs import reader
from ray_epd.app.planner.simulator.workload import Arrival
from ray_epd.app.proxy.observe import profile
from ray_epd.configs.errors import DeploymentError
from ray_epd.connectors import messages as m


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def line(timestamp, input_length, output_length, **more):
    return {"timestamp": timestamp, "input_length": input_length, "output_length": output_length} | more


def result(seconds, error=None, phase="profiling", **metrics):
    metadata = {"request_start_ns": 1_759_813_207_000_000_000 + int(seconds * 1e9), "benchmark_phase": phase}
    return {"metadata": metadata, "metrics": {name: {"value": n} for name, n in metrics.items()}, "error": error}


CLEAN = lines(line(0, 374, 44), line(1500, 1396, 109))
IMAGES = lines(line(0, 374, 44), line(1500, 196, 109, images=[600, 600]))
SHARED = lines(line(0, 1030, 5, hash_ids=[1, 2]), line(1500, 1100, 7, hash_ids=[1, 3, 4]))
FIRST, SECOND = ({"input_sequence_length": n, "output_sequence_length": k} for n, k in ((374, 44), (1396, 109)))
LOGS = {
    "ours": (CLEAN, CLEAN),
    "Azure": (
        "TIMESTAMP,ContextTokens,GeneratedTokens\n"
        "2023-11-16 18:15:59.6805900,374,44\n2023-11-16 18:16:01.1805900,1396,109\n",
        CLEAN,
    ),
    "Azure with images": (
        "TIMESTAMP,NumImages,ContextTokens,GeneratedTokens\n"
        "2024-10-15T12:00:00.269Z,0,374,44\n2024-10-15T12:00:01.769Z,2,1396,109\n",
        IMAGES,
    ),
    "BurstGPT": (
        "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
        "5,a,374,44,418,API log\n6,a,99,0,99,API log\n6.5,a,1396,109,1505,Conversation log\n",
        CLEAN,
    ),
    "Bailian": (  # a block's number stands for its own 16 tokens, wherever they are
        lines(
            line(61.0, 1030, 5, chat_id=1, parent_chat_id=-1, hash_ids=[*range(65)]),
            line(62.5, 1100, 7, chat_id=2, parent_chat_id=1, hash_ids=[*range(40), 99, *range(41, 69)]),
        ),
        SHARED,
    ),
    "aiperf's results": (
        lines(result(-9, phase="warmup", **FIRST), result(1.5, **SECOND), result(1, {"code": 499}), result(0, **FIRST)),
        CLEAN,
    ),
    "aiperf's results with images": (
        lines(
            result(0, **FIRST),
            result(1.5, **SECOND | {"input_sequence_length": 196}, num_images=2, usage_prompt_tokens=1396),
        ),
        IMAGES,
    ),
    "aiperf's results by the server's count": (
        lines(result(0, **FIRST), result(1.5, **SECOND, num_images=2, usage_prompt_tokens=1396)),
        IMAGES,
    ),
    "aiperf's single turns": (
        lines(*({"session_id": "a", "timestamp": t, "text": "a" * 9, "output_length": 2} for t in (0, 5))),
        lines(line(0, 9, 2), line(5, 9, 2, chat_id=1)),
    ),
    "aiperf's sessions": (
        lines(line(0, 600, 44, session_id="a"), line(None, 400, 9, session_id="a", delay=1500)),
        lines(
            line(0, 600, 44, hash_ids=[1], session_id=7), line(1500, 1044, 9, hash_ids=[1, 2], session_id=7, delay=1500)
        ),
    ),
    "aiperf's texts": (
        lines(
            {"timestamp": 0, "text_input": "a" * 1030, "output_length": 5},
            {"timestamp": 1500, "messages": [{"role": "user", "content": "a" * 600 + "b" * 500}], "max_tokens": 7},
        ),
        SHARED,
    ),
}
SAVED_AS = {
    "it is": lambda text: text.encode(),
    "gzipped": lambda text: gzip.compress(text.encode()),
    "on Windows": lambda text: (text.replace("\n", "\r\n") + "\r\n").encode("utf-8-sig"),
    "by a spreadsheet": lambda text: (
        text
        if text[0] == "{"
        else f"My traffic; timestamp in UTC;\n{text.replace(',', ';').lower().replace('z;', 'Z;')};;;\n"
    ).encode(),
    "as one document": lambda text: (
        json.dumps(list(map(json.loads, text.splitlines())), indent=2) if text[0] == "{" else text
    ).encode(),
}


@pytest.fixture
def read(tmp_path):
    def log(content, **options):
        Path(path := tmp_path / "log").write_bytes(content if isinstance(content, bytes) else content.encode())
        return reader.read(path, image_tokens=600, tokenize=lambda text: list(text.encode()), **options)

    return log


@pytest.mark.parametrize("saved", SAVED_AS)
@pytest.mark.parametrize("name", LOGS)
def test_each_format_reads_as_its_clean_equivalent(read, name, saved):
    log, clean = LOGS[name]
    assert read(SAVED_AS[saved](log)).arrivals == read(clean).arrivals


def test_a_trace_has_its_sizes_times_and_prefixes(read):
    assert read(IMAGES).arrivals == [Arrival(0, 374, 44), Arrival(1.5, 196, 109, (600, 600))]
    first, second = (arrival.hashes for arrival in read(SHARED).arrivals)
    assert (len(first), len(second), first[0] == second[0], first[1] == second[1]) == (2, 2, True, False)


def test_the_report_says_what_was_read_and_what_was_not(read):
    found = inputs.load_figures(OfferedLoad.of_log(read(LOGS["Bailian"][0])))
    assert (found["requests"], found["seconds"], found["reused_prompt_share"]) == (2, 1.5, round(512 / 2130, 3))
    assert "blocks of 512 tokens" in read(LOGS["Bailian"][0]).notes[0]
    assert read(LOGS["BurstGPT"][0]).notes == ["1 that failed or only warmed up are left out."]
    assert "up to 600 tokens" in read(LOGS["Azure with images"][0]).notes[0]


def test_a_session_of_aiperfs_inputs_carries_its_history_and_needs_a_pace(read):
    image = {"type": "image_url", "image_url": {"url": "data:,1"}}
    system = {"role": "system", "content": "s" * 30}
    turns = [[{"type": "text", "text": "a" * 70}, image], "b" * 50]
    payloads = [{"messages": [system, {"role": "user", "content": content}]} for content in turns]
    log = read(json.dumps({"data": [{"session_id": "a", "payloads": payloads}]}, indent=2), answer=10)
    first, second = log.arrivals
    assert (first.text, second.text, second.images, second.image_offsets) == (100, 160, (600,), (100,))
    assert first.hashes == second.hashes and first.image_ids == second.image_ids == (0,)
    with pytest.raises(DeploymentError, match="--rate or a --concurrency"):
        OfferedLoad.of_log(log)
    assert OfferedLoad.of_log(log, rate=0.5).rate == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no requests"),
        (lines(line(1, -1, 1)), r"line 1 .*input_length"),
        ("{}".encode("utf-16"), "save the file as UTF-8"),
        (gzip.compress(CLEAN.encode())[:-9], "ended before"),
        (CLEAN + "{", "line 3 is not JSON"),
        ("a,b\n1,2\n", "neither JSON, nor CSV"),
        ("timestamp,tokens\n1,2\n", "none of `input_length`"),
        (lines(line(0, 1000, 1, hash_ids=[*range(63)])), "63 `hash_ids` for 1,000 tokens.*`block_size`"),
        (lines(line(0, 5000, 1, hash_ids=[1])), "1 `hash_ids` for 5,000 tokens"),
        (lines(line(0, 9, 1, images=[5, 5], image_offsets=[0, 4])), "overlap"),
        (lines(line(0, 9, 1, images=[5], image_ids=[1, 2])), "2 `image_ids` for 1 `images`"),
        (lines(line(0, 9, 1), line(None, 9, 1)), "line 2 .*only some"),
        (lines(line(0, 9, None)), "--output-length"),
        (lines(result(0, input_sequence_length=5)), "--output-length"),
        (lines({"text": "a", "output_length": -3}), "answer is -3"),
        (lines(result(0, phase="Profiling.", **FIRST)), "line 1 .*benchmark_phase"),
        (lines(line(0, 9, 1, format=3)), "newer ray-epd"),
        (lines({"text": "a", "audio": "a.wav", "output_length": 1}), "it has audio"),
        ("TIMESTAMP,ContextTokens,GeneratedTokens\n01/02/2024 18:15,3,4\n", "line 2 .*'01/02/2024 18:15'"),
        ("Timestamp;Request tokens;Response tokens\n5;1.000;4\n", "`request tokens` is '1.000'"),
    ],
)
def test_what_is_wrong_with_a_log_is_named(read, content, message):
    with pytest.raises(DeploymentError, match=message):
        read(content)


def test_a_trace_that_was_exported_in_format_1_still_reads(read):
    """The second request came from an engine with large blocks, and lacks its last hashes."""
    stored = """{"timestamp": 0, "input_length": 1100, "output_length": 5, "images": [], "hash_ids": [0, 1]}
{"timestamp": 1500, "input_length": 2000, "output_length": 7, "images": [], "hash_ids": [0]}
{"timestamp": 2000, "input_length": 900, "output_length": 3, "images": [64], "hash_ids": []}
"""
    first, second, third = read(stored).arrivals
    assert (first[:4], second[:4], third) == ((0, 1100, 5, ()), (1.5, 2000, 7, ()), Arrival(2, 900, 3, (64,)))
    assert len(first.hashes) == 2 and second.hashes == first.hashes[:1]


def test_hashes_of_the_text_alone_put_the_images_after_it(read):
    (arrival,) = read(lines(line(0, 1100, 5, images=[2000, 10], hash_ids=[7, 8, 9]))).arrivals
    assert (len(arrival.hashes), arrival.image_offsets) == (2, (1100, 3100))


def test_exported_traffic_has_its_prefixes_and_repeated_images_and_none_of_the_real_hashes(read):
    sent = [
        m.Sent(101.5, 600, 7, (500, 9), b"secret_1secret_3", (30, 1000), (b"secret_a", b"secret_b")),
        m.Sent(100, 1100, 5, (500,), b"secret_1secret_2", (30,), (b"secret_a",)),
        m.Sent(102, 9, 3, (), b""),
    ]
    exported = profile.as_trace(sent)
    assert [one["hash_ids"] for one in exported] == [[0, 1, 2], [0, 3], []] and "secret" not in lines(*exported)
    first, second, third = read(lines(*exported)).arrivals
    assert list(second.placed_images()) == [(30, 500, first.image_ids[0]), (1000, 9, None)]
    assert first.hashes[0] == second.hashes[0] and third == Arrival(2, 9, 3)
