"""No entry of a folder ends the job, or holds it up."""

import errno
import os

import pytest

from tests.unit.app.client.batch.desk import image


@pytest.mark.timeout(30)
def test_a_link_that_leads_to_no_file_fails_alone_or_is_named(desk, capsys):
    desk.fill_folder({"good.png": image(1), "sub/good.png": image(2)})
    os.mkfifo(desk.input / "pipe")
    links = {"self.png": "self.png", "x.png": "y.png", "y.png": "x.png", "gone.png": "nowhere", "piped.png": "pipe"}
    links |= {"below.png": "good.png/a", "long.png": "a" * 300}
    for name, target in (links | {"self": "self", "sub/up": "..", "linked.png": "good.png"}).items():
        (desk.input / name).symlink_to(target)
    assert desk.run("What?") == 3 and desk.errors().keys() == links.keys()
    assert all("cannot be read" in message for message in desk.errors().values())
    assert "the unreadable 'self'" in capsys.readouterr().err
    assert desk.run("What?") == 0
    (desk.input / "nowhere").write_bytes(image(3))
    assert desk.run("What?") == 1 and "gone.png" not in desk.errors()


def test_a_folder_that_cannot_be_listed_is_named(desk, monkeypatch, capsys):
    def scandir(path, real=os.scandir):
        if str(path).endswith("bad"):
            raise OSError(errno.EIO, "Input/output error", path)
        return real(path)

    desk.fill_folder({"good.png": image(1), "sub/bad/a.png": image(2), "notes.\x1b[2j": b""})
    monkeypatch.setattr(os, "scandir", scandir)
    assert desk.run("What?") == 1
    said = capsys.readouterr().err
    assert "the unreadable 'sub/bad' (Input/output error)" in said and "\x1b[2j" not in said


def test_an_image_that_becomes_unreadable_during_the_job_fails_alone(desk, monkeypatch):
    def spoil(*_):
        (desk.input / "a.png").unlink()
        (desk.input / "a.png").symlink_to("a.png")

    desk.fill_folder({"a.png": image(1), "b.png": image(2)})
    monkeypatch.setattr("fcntl.flock", spoil)  # OUTPUT is locked between the two readings of INPUT
    assert desk.run("What?") == 1 and list(desk.errors()) == ["a.png"]
