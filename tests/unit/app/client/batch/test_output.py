"""Which files `epd batch` takes for its own OUTPUT, and which results in them it keeps."""

import json
import shutil
from pathlib import Path

import pytest

from ray_epd.app.client.batch.inputs import BatchError
from tests.support.stand_in_server import error
from tests.unit.app.client.batch.desk import large_image, line

FORMAT_1 = Path(__file__).with_name("format_1")  # written by the release whose ids begin with `batch_req_v1_`
FORMAT_1_IMAGES = {
    "a.ppm": large_image(),
    "sub/b.ppm": large_image(1),
    "small.ppm": b"P6 1 1 255\nabc",
    "paper.pdf": b"%PDF-1.4",
}


async def refuse(_):
    return error(400)


def assert_refused(desk, reason="", **arguments):
    def files():
        return {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in desk.output.parent.iterdir() if p.is_file()}

    before, sent = files(), len(desk.server.bodies)
    for retry_failed in (False, True):
        with pytest.raises(BatchError, match=f"left as it is.*{reason}"):
            desk.run(retry_failed=retry_failed, **arguments)
    assert files() == before and len(desk.server.bodies) == sent


@pytest.mark.parametrize(
    "content",
    [
        b'{"a":1}{"b":2}',
        b'{"settings": [1, 2',
        b'{"id": 7, "name": ',
        b"\0\0\0\x18ftypmp42\0\0\0\0isom",
        bytes(512),
        "{}".encode("utf-16-be"),
        pytest.param(b'{"a":' * 100_000, id="deep"),
        b'{"id": "batch_req_v2_0123456789abcdef", "custom_id": "a", "respon',
        b'{"id": "batch_req_v3_0123456789abcdef", "custom_id": "a", "response": null, "error": {"code": "x"}}\n',
        b'{"id": "vllm-1", "custom_id": "a", "response": {"status_code": 200}, "error": null}\n',
        b'{"id": "batch_req_1", "custom_id": "a", "response": null, "error": {"code": "batch_expired"}}\n',
    ],
)
def test_a_file_with_no_line_of_this_input_is_not_touched(desk, content):
    desk.write(line("a"))
    desk.output.write_bytes(content)
    assert_refused(desk)


@pytest.mark.parametrize("tail", [b'{"a":1}{"b":2}', b"\0\0\0\x18ftypmp42", b"my notes"])
def test_what_was_added_to_an_output_is_not_taken_for_a_cut_line(desk, tail):
    desk.write(line("a"))
    desk.run()
    desk.output.write_bytes(desk.output.read_bytes() + tail)
    assert_refused(desk, "line 2")


def test_the_zeros_that_a_power_cut_leaves_at_the_end_are_removed(desk):
    desk.write(line("a"), line("b"))
    desk.run()
    whole, clean = desk.output.read_bytes(), desk.results()
    for length in (50, whole.index(b"\n") + 1, len(whole) - 20):
        desk.output.write_bytes(whole[:length] + bytes(100))
        desk.run()
        assert desk.results() == clean


def test_a_bad_line_that_two_inputs_share_does_not_make_an_output_this_one_s(desk):
    desk.server.react = refuse
    desk.write("id,question", line("a"))
    desk.run()
    desk.input = desk.input.with_name("other.jsonl")
    desk.write("id,question", line("b"))
    assert_refused(desk)


@pytest.mark.parametrize(("name", "request_"), [("in.jsonl", line("b")), ("other.jsonl", line("a", "another"))])
def test_another_job_s_failures_are_not_touched(desk, name, request_):
    desk.server.react = refuse
    desk.write(line("a"))
    desk.run()
    desk.input = desk.input.with_name(name)
    desk.write(request_)
    assert_refused(desk, "no line")


def test_a_job_whose_requests_all_failed_can_be_mended(desk):
    desk.server.react = refuse
    desk.write(line("a"), line("b"))
    desk.run(model="misspelt")
    desk.server.react = None
    assert desk.run(model="right") == 2 and desk.is_whole and len(desk.results()) == 2


def test_an_answer_is_kept_and_not_an_earlier_failure_of_its_request(desk):
    desk.server.react = refuse
    desk.write(line("a"))
    desk.run()
    failure, desk.server.react = desk.output.read_bytes(), None
    desk.run(retry_failed=True)
    desk.output.write_bytes(failure + (answer := desk.output.read_bytes()))
    assert desk.run() == 0 and desk.output.read_bytes() == answer


def test_an_answer_is_not_kept_for_an_image_whose_middle_has_changed(desk):
    desk.fill_folder({"a.ppm": large_image(1)})
    desk.run("What?")
    desk.fill_folder({"a.ppm": large_image(2)})
    assert_refused(desk, r"image for 'a\.ppm'", prompt="What?")


def test_a_file_s_output_in_format_1_is_resumed(desk):
    desk.write(*(FORMAT_1 / "requests.jsonl").read_text().splitlines(), line("new"))
    shutil.copy(FORMAT_1 / "results.jsonl", desk.output)
    assert (desk.run(max_tokens=8), desk.run(max_tokens=8)) == (1, 0)
    *old, new = desk.output.read_bytes().splitlines()
    assert old == (FORMAT_1 / "results.jsonl").read_bytes().splitlines()
    assert json.loads(new)["id"].startswith("batch_req_v2_")
    assert_refused(desk, "another request", max_tokens=9)
    assert desk.run(retry_failed=True, max_tokens=8) == 1 and list(desk.errors()) == ["(line 5)"]


def test_a_folder_s_output_in_format_1_is_resumed_and_from_then_on_covers_whole_images(desk):
    arguments = {"prompt": "What?", "max_tokens": 8}
    shutil.copy(FORMAT_1 / "captions.jsonl", desk.output)
    desk.fill_folder(FORMAT_1_IMAGES | {"a.ppm": large_image()[:-1] + b"x"})
    assert_refused(desk, r"image for 'a\.ppm'", **arguments)
    desk.fill_folder(FORMAT_1_IMAGES | {"new.ppm": large_image()})
    assert (desk.run(**arguments), desk.run(**arguments), len(desk.results())) == (1, 0, 5)
    assert desk.output.read_bytes().startswith((FORMAT_1 / "captions.jsonl").read_bytes())
    desk.fill_folder({"a.ppm": large_image(2)})
    assert_refused(desk, r"image for 'a\.ppm'", **arguments)
    desk.output.write_text("".join(text for text in desk.output.read_text().splitlines(True) if "a.ppm" not in text))
    assert desk.run(**arguments) == 1
