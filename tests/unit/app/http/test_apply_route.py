"""Who may apply a config. A refused request must not reach the fleet."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from starlette.routing import Router
from starlette.testclient import TestClient

from ray_epd.app.http import apply_route, local_proof
from ray_epd.connectors import messages as m


def post(**request):
    told = []

    async def tell_fleet(message):
        told.append(message)
        return m.Applied(differences=[], costs=[], update=None, last_event=0)

    router = Router([apply_route.route(SimpleNamespace(tell_fleet=tell_fleet))])
    status = TestClient(router, "http://127.0.0.1").post("/epd/apply", **request).status_code
    assert bool(told) == (status == 200)
    return status


@pytest.fixture
def proof():
    with local_proof.offered() as proof:
        yield proof


def ask(key="", proof=""):
    return post(json={"application": {}}, headers={"X-Admin-Key": key, "X-Local-Proof": proof})


def test_with_an_admin_key_nothing_else_will_do(monkeypatch, proof):
    monkeypatch.setenv("EPD_ADMIN_KEY", "admin")
    assert [ask("admin"), ask("wrong"), ask(), ask(proof=proof)] == [200, 403, 403, 403]


def test_without_one_only_a_living_proof_will_do():
    with local_proof.offered() as proof:
        name, _, secret = proof.partition(":")
        wrong = ["", name, f"{name}:{'0' * 32}", f"../tmp/{proof}", f"epd-apply-none:{secret}"]
        assert ask(proof=proof) == 200 and {ask(proof=given) for given in wrong} == {403}
    assert ask(proof=proof) == 403


def test_a_file_that_others_can_read_or_have_written_proves_nothing(proof):
    path = Path("/tmp", proof.partition(":")[0])
    path.chmod(0o644)
    assert ask(proof=proof) == 403
    if os.geteuid() == 0:  # only root can give a file away
        path.chmod(0o600)
        os.chown(path, 12345, -1)
        assert ask(proof=proof) == 403


@pytest.mark.parametrize(
    ("body", "expected"),
    [(b"", 400), (b"\xff", 400), (b'{"application": {}, "dryrun": true}', 400), (b" " * (2 << 20), 413)],
    ids=["empty", "not text", "misspelt", "too large"],
)
def test_a_bad_body_changes_nothing(body, expected, proof):
    assert post(content=body, headers={"X-Local-Proof": proof}) == expected
