import asyncio
import base64
import resource
import signal
import subprocess

import pytest

from ray_epd.app.client.batch import inputs, output
from ray_epd.app.client.batch.checklist import Checklist
from ray_epd.app.client.batch.inputs import BatchError
from tests.support.servers import eventually
from tests.support.stand_in_server import answer_to, error, stand_in
from tests.unit.app.client.batch.desk import Desk, image, line


def test_results_are_openai_s_and_a_second_run_sends_only_what_is_new(desk, capsys):
    desk.write(line("a"), line("b", body={"messages": [], "stream": True, "priority": 0}))
    assert desk.run() == 2 and desk.is_whole
    assert {"messages": [], "priority": 0} in desk.server.bodies and {
        body["priority"] for body in desk.server.bodies
    } == {0, 10}
    result = desk.results()["b"]
    assert (result["error"], result["response"]["status_code"]) == (None, 200)
    assert result["response"]["body"]["choices"][0]["message"]["content"] == answer_to([])
    desk.write(line("c"), line("a"), line("b", body={"priority": 0, "messages": []}))
    assert (desk.run(), desk.run(), len(desk.results())) == (1, 0, 3)
    assert "3 of 3 answered and 0 failed" in capsys.readouterr().err


def test_an_output_of_the_first_format_is_resumed(desk):
    desk.write(line("a"))
    desk.output.write_text(
        '{"id": "batch_req_v1_00a369b8aa1b5c1d", "custom_id": "a", "response": {"status_code": 200}, "error": null}'
    )
    assert desk.run() == 0


@pytest.mark.parametrize(("start", "end"), [("\ufeff", "\r\n"), ("\n \n", "\n\n"), ("", "\r"), ("\ufeff", "\n\ufeff")])
def test_a_file_as_people_save_it_gives_the_same_results(desk, start, end):
    lines = line("a"), line("é").replace("\\u00e9", "é\u2028")
    desk.write(*lines)
    desk.run()
    clean = desk.results()
    desk.input.write_bytes((start + end.join(lines)).encode())
    assert desk.run() == 0
    desk.output.unlink()
    assert desk.run() == 2 and desk.results() == clean


def test_a_bad_line_fails_alone_with_its_number_and_can_be_mended(desk):
    async def react(body):
        return error(400, "too long") if "long" in str(body) else None

    desk.server.react = react
    desk.write("{oops", line("a"), "[]", line("b", url="/epd/scale"), line("c", "long"), line("d", body=None))
    desk.input.write_bytes(desk.input.read_bytes() + b'{"custom_id": "caf\xe9"}')
    assert desk.run() == 2 and not desk.is_whole
    errors = desk.errors()
    assert sorted(message.partition(":")[0] for message in errors.values()) == [f"line {n}" for n in (1, 3, 4, 5, 6, 7)]
    assert errors["c"] == "line 5: too long" and "UTF-8" in errors["(line 7)"]
    assert desk.run() == 0 and desk.errors() == errors
    desk.write(line("z"), line("a"), line("b"), line("c", "long"))
    assert desk.run() == 2 and list(desk.errors()) == ["c"]
    desk.server.react = None
    failed = desk.output.read_text()
    desk.write(line("z"), line("a"), line("b"))
    assert desk.run() == 0 and desk.is_whole
    desk.write(line("z"), line("a"), line("b"), line("c", "long"))
    desk.output.write_text(failed)
    assert desk.run(retry_failed=True) == 1 and desk.is_whole and len(desk.results()) == 4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{line('a')}\n{line('b')}\n{line('a', 'other')}".encode(), "line 1 and line 3 have the custom_id 'a'"),
        (b"\n", "has no requests"),
        (b"id,prompt\n1,hello", "line 1: it is not JSON"),
        (line("a").encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_input_is_refused_before_any_work(desk, content, message):
    desk.input.write_bytes(content)
    with pytest.raises(BatchError, match=message):
        desk.run()
    assert not desk.server.bodies and not desk.output.exists()


@pytest.mark.parametrize("other", [line("b"), line("a", "another question")])
def test_another_input_s_output_is_refused_and_left_as_it_is(desk, other):
    desk.write(line("a"))
    desk.run()
    desk.output.write_bytes(before := desk.output.read_bytes() + b'{"id": "cut')
    desk.write(other)
    with pytest.raises(BatchError, match="is not this input's output"):
        desk.run(retry_failed=True)
    assert desk.output.read_bytes() == before and len(desk.server.bodies) == 1


@pytest.mark.parametrize("content", ["my notes", "{my notes}", "{\n}", line("a")])
def test_a_file_that_is_no_output_is_left_as_it_is(desk, content):
    desk.write(line("a"))
    desk.output.write_text(content)
    with pytest.raises(BatchError, match="left as it is"):
        desk.run()
    assert desk.output.read_text() == content


def test_an_output_cut_anywhere_is_completed(desk):
    desk.write(line("a"), line("é"))
    desk.run()
    whole, clean = desk.output.read_bytes(), desk.results()
    for length in (*range(0, len(whole), 61), whole.index(b"\n"), whole.index("é".encode()) + 1):
        desk.output.write_bytes(whole[:length])
        desk.run()
        assert desk.results() == clean


def test_two_jobs_cannot_share_an_output(desk):
    desk.write(line("a"))
    first = output.ResultFile(desk.output).opened(Checklist(inputs.of(desk.input, None, {})), retry_failed=False)
    with first, pytest.raises(BatchError, match="another job is writing"):
        desk.run()


def test_a_wrong_key_stops_the_job_and_fails_no_request(desk):
    async def react(_):
        return error(401)

    desk.server.react = react
    desk.write(line("a"))
    with pytest.raises(BatchError, match="VLLM_API_KEY"):
        desk.run()
    assert desk.results() == {}


def test_a_folder_sends_each_image_and_document_whole_and_counts_the_other_files(desk, tmp_path, capsys):
    desk.input = tmp_path / "images"
    (desk.input / "sub").mkdir(parents=True)
    (desk.input / "sub/loop").symlink_to(desk.input)
    files = {"A.JPG": image(1, "JPEG"), "sub/b.png": image(2), "phone.jpg": image(3, "MPO", 2)}
    files |= {"scan.tiff": image(4, "TIFF", 3), "moving.gif": image(5, "GIF", 2), "paper.pdf": b"%PDF-1.4"}
    for name, data in (files | {"notes.txt": b"", "._A.JPG": b""}).items():
        (desk.input / name).write_bytes(data)
    assert desk.run("What?") == len(files) and desk.results().keys() == files.keys() and not desk.errors()
    assert all(base64.b64encode(data).decode() in str(desk.server.bodies) for data in files.values())
    assert "Passing over 1 files that are no images: .txt" in capsys.readouterr().err
    assert desk.run("What?") == 0
    with pytest.raises(BatchError, match="another request, prompt or image"):
        desk.run("Why?")
    (desk.input / "sub/b.png").write_bytes(image(9))
    with pytest.raises(BatchError, match=r"image for 'sub/b\.png'"):
        desk.run("What?")


@pytest.mark.ci
def test_a_job_that_is_killed_interrupted_and_out_of_disk_ends_as_an_unbroken_one(desk):
    desk.write(*(line(str(n)) for n in range(600)))
    desk.run()
    unbroken, size = desk.results(), desk.output.stat().st_size
    desk.output.write_bytes(b"")
    slots = asyncio.Semaphore(2)

    async def slowly(_):
        async with slots:
            await asyncio.sleep(0.01)

    desk.server.react = slowly
    for part, stop in enumerate([signal.SIGKILL] * 3 + [signal.SIGINT], 1):
        with desk.command() as process:
            eventually(lambda part=part: desk.output.stat().st_size > part * size / 7, period=0.005)
            process.send_signal(stop)
        assert process.returncode == (-9 if stop == signal.SIGKILL else 130)
        if part == 2:
            desk.output.write_bytes(desk.output.read_bytes()[:-100])
    room = desk.output.stat().st_size + 1001
    full = desk.command(
        stderr=subprocess.PIPE, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    )
    assert b"cannot write" in full.communicate()[1] and desk.output.stat().st_size == room
    assert desk.command().wait() == 0 and desk.results() == unbroken


@pytest.mark.ci
def test_a_job_outlives_a_restart_of_its_server(tmp_path):
    with stand_in() as server:
        server.react = lambda body: asyncio.sleep(60 * ("late" in str(body)))
        (desk := Desk(tmp_path, server)).write(line("a"), line("late"))
        process = desk.command()
        eventually(lambda: desk.output.exists() and desk.output.read_text())
    with stand_in(int(server.url.rpartition(":")[2])) as again:
        assert process.wait(30) == 0 and len(again.bodies) == 1 and len(desk.results()) == 2
