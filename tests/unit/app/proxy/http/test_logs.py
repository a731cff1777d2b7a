"""Which log /epd/logs picks, and what it shows of it."""

import os

import pytest

from ray_epd.app.proxy.admission.request_budget import RefusedError
from ray_epd.app.proxy.http import logs
from ray_epd.connectors import messages as m


def workers(*ids):
    return tuple(m.Member(id=name, role="decode", state="ready") for name in ids)


MEMBERS = m.Members(
    workers=workers("decode-0-aaaa", "decode-1-bbbb", "decode-1-bbbb-r1", "decode-10-cccc"),
    departed=workers("decode-0-dddd", "decode-1-bbbb", "prefill-0-eeee"),
    connectors=(m.ConnectorInfo("connector-12ab-ffff", "node", 1, m.Address("127.0.0.1", 1, "")),),
)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("decode-0-dddd", "decode-0-dddd"),
        ("decode-0-a", "decode-0-aaaa"),
        ("decode-1", "decode-1-bbbb"),
        ("decode-1-bbbb", "decode-1-bbbb"),
        ("decode-1-bbbb-r1", "decode-1-bbbb-r1"),
        ("prefill", "prefill-0-eeee"),
        ("conn", "connector-12ab-ffff"),
    ],
)
def test_the_beginning_of_an_id_is_enough(given, meant):
    assert logs._find(MEMBERS, given).id == meant


@pytest.mark.parametrize(
    ("given", "status", "listed"),
    [("decode-0", 400, r": decode-0-aaaa, decode-0-dddd \(gone\)\.$"), ("encoder", 404, "aaaa.*ffff.*eeee")],
)
def test_an_unclear_name_is_answered_with_the_ids(given, status, listed):
    with pytest.raises(RefusedError, match=listed) as refusal:
        logs._find(MEMBERS, given)
    assert refusal.value.status == status


def test_a_log_is_the_bounded_end_of_the_latest_process_with_that_pid_without_codes_or_secrets(tmp_path):
    for name in ("worker-old-01-7.out", "worker-other-01-77.out"):
        (tmp_path / name).write_text("another process\n")
    os.utime(tmp_path / "worker-old-01-7.out", (0, 0))
    (tmp_path / "worker-a-01-7.out").write_bytes(b":actor_name:x\n\x1b[0;36m(Core)\x1b[0m hunter22 \xff\n1%\r2%\n")
    (tmp_path / "worker-a-01-7.err").write_text("a line of text\n" * 100_000 + "last words\n")
    tails = logs._tails(tmp_path, 7, ["hunter22"])
    assert tails["stdout"] == "(Core) <hidden> \ufffd\n1%\n2%\n"
    assert tails["stderr"].startswith("[earlier lines are left out]\na line of text\n")
    assert tails["stderr"].endswith("last words\n") and len(tails["stderr"]) < 140_000
    assert logs._tails(tmp_path, 8, []) == {}
