"""Kills and freezes each kind of process, with requests at every stage. With `-s`, prints the times to recover."""

from signal import SIGKILL, SIGSTOP

import openai
import pytest

from tests.support import faults
from tests.support.media import ask, picture, tokens
from tests.support.parity import assert_split
from tests.support.sabotage import POISON
from tests.support.servers import eventually

KINDS = ("encoder", "prefill", "decode", "connector", "fleet", "proxy")
FROZEN = (*KINDS, "engine", "actor")  # the last two are single processes of a decode worker


@pytest.fixture(scope="module", params=["mooncake", pytest.param("p2p", marks=pytest.mark.full)])
def servers(cluster, request):
    with faults.fleet(cluster, request.param) as servers:
        servers.backend = request.param
        yield servers


CASES = [
    *(pytest.param(kind, SIGKILL, marks=pytest.mark.ci, id=f"kill-{kind}") for kind in KINDS),
    *(pytest.param(kind, SIGSTOP, marks=pytest.mark.full, id=f"freeze-{kind}") for kind in FROZEN),
]


@pytest.mark.parametrize(("kind", "signal"), CASES)
def test_every_answer_survives(cluster, servers, kind, signal):
    traces, pause, healed = faults.hit(cluster, servers, kind, signal)
    print(f"\n{servers.backend} {signal.name} {kind}: stream paused {pause:.1f} s, whole again after {healed:.0f} s")
    disturbed = {"encoder": ["encode"], "prefill": ["prefill", "transfer"], "decode": ["plain"], "engine": ["plain"]}
    for name in disturbed.get(kind, ()):
        assert traces[name]["recomputes"] > 0, traces[name]
    _, trace = servers.chat(ask(picture([FROZEN.index(kind), signal, 7]), "Still split?"))
    assert_split(trace, encoded=1, transport=servers.backend)


@pytest.mark.full
def test_a_request_that_kills_engines_is_given_up_and_others_are_not(servers):
    with pytest.raises(openai.APIStatusError, match="given up") as refusal:
        servers.split.openai.completions.create(model=servers.split.model, prompt=[POISON, 1, 2])
    assert refusal.value.status_code == 503
    servers.complete(tokens(1, 50))  # no language model is left, so it waits for the first replacement
    eventually(lambda: [worker["state"] for worker in servers.split.status()["workers"]] == ["ready"] * 4, 300, 1)
