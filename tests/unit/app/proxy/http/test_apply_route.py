"""Who may apply a config. A refused request must not reach the fleet."""

import asyncio
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from starlette.routing import Router
from starlette.testclient import TestClient

from ray_epd.app.proxy.http import apply_route, local_proof
from ray_epd.app.proxy.http.auth import KeyGuard
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import LinkError

HERE = ("127.0.0.1", 8000)


def post(admin_key=None, in_front=(), route="/epd/apply", **request):
    told = []

    async def tell_fleet(message):
        told.append(message)
        return m.Applied(differences=[], costs=[], update=None, last_event=0)

    router = Router(apply_route.routes(SimpleNamespace(tell_fleet=tell_fleet, members=m.Members(started=True))))
    guarded = KeyGuard(router, [], admin_key=admin_key, in_front=in_front)
    status = TestClient(guarded, "http://127.0.0.1:8000").post(route, **request).status_code
    assert bool(told) == (status == 200)
    return status


@pytest.fixture
def proof():
    with local_proof.offered(HERE) as proof:
        yield proof


def ask(key="", proof="", **server):
    return post(json={"application": {}}, headers={"X-Admin-Key": key, "X-Local-Proof": proof}, **server)


def test_with_an_admin_key_nothing_else_will_do(proof):
    given = [("admin", ""), ("wrong", ""), ("", ""), ("", proof)]
    assert [ask(*pair, admin_key="admin") for pair in given] == [200, 403, 403, 403]


def test_a_rollback_needs_the_same_rights():
    given = [{"X-Admin-Key": key} for key in ("admin", "wrong")]
    assert [post("admin", route="/epd/rollback", json={}, headers=headers) for headers in given] == [200, 403]


def test_a_fleet_that_dies_before_it_answers_is_asked_the_same_again(monkeypatch):
    told, answer = [], m.Applied(differences=[], costs=[], update=2, last_event=0)

    async def tell_fleet(message):
        told.append(message)
        if len(told) < 3:
            raise LinkError("it has died")
        return answer

    monkeypatch.setattr(apply_route, "_RETRY_S", 0)
    membership = SimpleNamespace(tell_fleet=tell_fleet, members=m.Members(started=True))
    assert asyncio.run(apply_route._ask(membership, sent := m.Rollback(False, "id"))) is answer and told == [sent] * 3


def test_without_one_only_a_living_proof_will_do():
    with local_proof.offered(HERE) as proof:
        name, _, secret = proof.partition(":")
        wrong = ["", name, f"{name}:{'0' * 32}", f"../tmp/{proof}", f"epd-proof-none:{secret}"]
        assert ask(proof=proof) == 200 and {ask(proof=given) for given in wrong} == {403}
    assert ask(proof=proof) == 403


@pytest.mark.parametrize(
    ("dialled", "haproxy", "expected"),
    [
        (("::ffff:127.0.0.1", 8000), None, 200),
        (("127.0.0.1", 8001), None, 403),
        (("127.0.0.2", 8000), None, 403),
        (("::1", 8000), None, 403),
        (("127.0.0.1", 80), ("127.0.0.1", 80), 200),
        (("127.0.0.2", 80), ("0.0.0.0", 80), 200),
        (("127.0.0.2", 80), ("127.0.0.1", 80), 403),
        (("::1", 80), ("0.0.0.0", 80), 403),
        (("127.0.0.1", 81), ("0.0.0.0", 80), 403),
    ],
)
def test_a_proof_holds_only_at_the_address_for_which_it_was_made(dialled, haproxy, expected):
    with local_proof.offered(dialled) as proof:
        assert ask(proof=proof, in_front=[haproxy] if haproxy else []) == expected


@pytest.mark.parametrize(
    ("own", "peer", "expected"),
    [("127.0.0.1", "127.0.0.2", True), ("192.0.2.1", "192.0.2.1", True), ("192.0.2.1", "192.0.2.2", False)],
)
def test_a_server_on_another_machine_is_offered_no_proof(own, peer, expected):
    assert local_proof.is_on_this_machine(own, peer) == expected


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
