"""How sessions are recognised, where their turns go, and what routing makes of a disk."""

from dataclasses import replace

import pytest

from ray_epd.app.proxy.routing.policy import choose
from ray_epd.app.proxy.routing.route import SessionTurn, Targets
from ray_epd.app.proxy.routing.sessions import Sessions
from ray_epd.app.proxy.routing.tiers import TierCounter
from ray_epd.connectors import messages as m
from tests.unit.app.proxy.routing.test_routing import BUSY, DENSE, LONG, address, fleet, workers


def turn(sessions, text, name="", now=0.0):
    """Each letter is a block of 16 tokens."""
    session = sessions.begin_turn(16 * len(text), [text[: n + 1] for n in range(len(text))], 16, name, now)
    sessions.place(session, "worker")
    sessions.end_turn(session, now)
    return session


@pytest.mark.parametrize(
    ("prompts", "turns"),
    [
        (["abcd", "abcdef", "abcdefgh"], [1, 2, 3]),
        (["abcT", "abcdeT", "abcdefgT"], [1, 2, 3]),  # the template's end differs
        (["abcd", "abcd", "abcd"], [1, 1, 1]),
        (["ssssab", "sssscde", "ssssfghi"], [1, 1, 1]),
        (["ssssa", "ssssbc", "ssssd", "ssssef", "ssssghi"], [1, 2, 1, 1, 1]),  # mistaken only once
    ],
)
def test_a_prompt_that_extends_the_last_one_is_a_later_turn(prompts, turns):
    sessions = Sessions()
    assert [turn(sessions, prompt).turns for prompt in prompts] == turns


def test_turns_that_add_no_whole_block_stay_one_session():
    sessions = Sessions()
    found = {sessions.begin_turn(n, [*map(str, range(n // 528))], 528, "", 0) for n in range(2000, 5000, 200)}
    assert len(found) == 1


def test_a_name_joins_prompts_that_share_nothing_but_yields_to_a_prefix():
    sessions = Sessions()
    first, other = turn(sessions, "abcd", "ours"), turn(sessions, "wxyz", "theirs")
    assert turn(sessions, "summary", "ours") is first and turn(sessions, "wxyz12", "ours") is other


def test_sessions_dominate_only_if_their_histories_are_most_of_the_tokens():
    agents, shared_prompt = Sessions(), Sessions()
    for length in range(20, 30):
        turn(agents, "a" * length), turn(shared_prompt, "s" * 20 + chr(length) * length)
    assert agents.dominate and not shared_prompt.dominate


def test_a_session_is_active_for_as_long_as_most_pause():
    sessions = Sessions()
    for number in range(33):
        turn(sessions, "a" * (number + 3), now=30.0 * number)
    sessions.expire(960 + 29)
    assert sessions.active_tokens == {"worker": 16 * 35}
    sessions.expire(960 + 31)
    assert not sessions.active_tokens


def later(home, *, dominate=False, **active):
    return replace(LONG, turn=SessionTurn(home, dominate, active), targets=Targets(2.0))


@pytest.mark.parametrize(
    ("demand", "view", "expected"),
    [
        (LONG, fleet("p0 d0", holds={"d0": [6]}, d0=BUSY), ("p0", "d0")),
        (later("d0"), fleet("p0 d0", holds={"d0": [6]}, d0=BUSY), (None, "d0")),
        (later("p0"), fleet("p0 d0", holds={"p0": [6]}, p0=BUSY), (None, "p0")),
        (later("d1"), fleet("p0 d0 d1", holds={"d1": [6]}, d1={"recent": 100.0, "jobs": 1}), (None, "d1")),
        (later("d0"), fleet("p0 d0", holds={"d0": [6]}, d0={"jobs": 1, "tokens": 5000}), ("p0", "d0")),
        (later("d0"), fleet("p0 d0", holds={"d0": [6]}, d0={"tokens": 5000, "late_ms": 5000}), (None, "d0")),
        (later("d1"), fleet("p0 d0 d1", spec=None, d0=BUSY, d1=BUSY), (None, "d1")),
        (later(None, dominate=True, d0=5000), fleet("p0 d0", p0=BUSY), (None, "p0")),
        (later(None, dominate=True, p0=5000), fleet("p0 d0", d0=BUSY), (None, "d0")),
    ],
    ids=[
        "no session",
        "history on decode",
        "history on prefill",
        "though that worker has had more work",
        "unless it would be late there",
        "a late prompt there is overtaken",
        "known by name alone",
        "a first turn goes to the emptier memory",
        "of either role",
    ],
)
def test_where_a_turn_runs(demand, view, expected):
    assert workers(demand, "auto", view) == expected


@pytest.mark.parametrize(
    ("node", "speed", "expected"),
    [
        ("0", m.DiskSpeed(1e-9), (800, True)),
        ("1", m.DiskSpeed(1e-9), (800, True)),
        ("0", m.DiskSpeed(1e-5), (200, False)),
        ("0", m.DiskSpeed(1e-9, backlog_s=5), (200, False)),
    ],
    ids=["own disk", "another node's", "too slow", "too busy"],
)
def test_a_disk_is_read_if_that_is_quicker_than_computing(node, speed, expected):
    view = fleet("d0")
    pools = tuple(m.ConnectorInfo(n, n, 0, address(n + "d"), disk_bytes=1) for n in "01")
    view.update(m.Members(workers=(view.workers["d0"].member,), connectors=pools))
    pool = view.snapshot().pools[node]
    pool.disk.speed = speed
    view.index.update(pool.holder, ["n/0/1", "n/0/2"], ())
    view.index.update(pool.disk.holder, [f"n/0/{n}" for n in range(1, 9)], ())
    plan = choose(LONG, "auto", view.snapshot()).prompt
    assert (plan.cached, plan.on_disk) == expected and plan.pool == pool.address
    assert view.pools_with("n/0/8") == [pool.address]


def test_a_prompt_is_divided_among_the_tiers_that_had_it():
    counter, worker = TierCounter(), m.Member(id="d", role="decode", state="ready", cache=DENSE)
    counter.add_load(worker, m.PrefixLoaded(job="", tokens=600, fetched=m.Gathered(300_000, 100_000)))
    tiers = counter.split(worker, 1010, 700)
    assert [supplied.tokens for supplied in tiers.values()] == [100, 300, 200, 100, 310]
    assert tiers["remote"].bytes == 200_000
