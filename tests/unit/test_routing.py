import pytest

from ray_epd.app.routing import Demand, Snapshot, choose
from ray_epd.connectors.messages import Member

LONG = Demand(tokens=500, media=1)


def fleet(*ids, **load):
    roles = {"p": "prefill", "d": "decode", "e": "encoder"}
    return Snapshot([Member(name, roles[name[0]], "ready", name) for name in ids], load)


@pytest.mark.parametrize(
    ("demand", "split", "snapshot", "expected"),
    [
        (LONG, "auto", fleet("p0", "d0"), (True, "p0", "d0")),
        (LONG, "auto", fleet("p0", "p1", "d0", "d1", p0=2, p1=1, d1=1), (True, "p1", "d0")),
        (Demand(8, 0), "auto", fleet("p0", "d0"), (True, None, "d0")),
        (Demand(8, 0), "always", fleet("p0", "d0"), (True, "p0", "d0")),
        (LONG, "never", fleet("e0", "p0", "d0"), (False, None, "d0")),
        (Demand(500, 0, "prompt logprobs"), "always", fleet("p0", "d0"), (True, None, "d0")),
        (LONG, "always", fleet("d0"), (True, None, "d0")),
        (LONG, "always", fleet("p0"), (True, None, "p0")),
    ],
)
def test_routes(demand, split, snapshot, expected):
    route = choose(demand, split, snapshot)
    assert (route.use_encoders, route.prefill and route.prefill.id, route.decode.id) == expected


def test_there_is_no_route_without_a_language_model():
    assert choose(LONG, "auto", fleet("e0")) is None
