import asyncio
import random
import socket
import subprocess
import sys
import threading
from itertools import count, islice
from pathlib import Path
from unittest.mock import Mock

import pytest
from aiohttp import web

from ray_epd.app import Answer, RequestError, connect
from ray_epd.app.client import flow
from ray_epd.app.proxy.pipeline import failures
from tests.support.servers import eventually
from tests.support.stand_in_server import HOST, answer_to, error, stand_in


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(flow, "_FIRST_PAUSE_S", 0.005)
    monkeypatch.setattr(flow, "_LONGEST_PAUSE_S", 0.01)


@pytest.fixture
def server():
    with stand_in() as server:
        yield server


def question(body):
    return body["messages"][0]["content"]


def expected(text):
    return answer_to([{"role": "user", "content": text}])


def test_results_come_as_they_finish_and_errors_alone(server):
    async def react(body):
        await asyncio.sleep(0.2 * (question(body) == "slow"))
        return error(400, "bad") if question(body) == "bad" else None

    server.react = react
    results = dict(connect(server.url).as_completed(["slow", "bad", {"prompt": "quick", "priority": 0}, {"typo": 1}]))
    assert list(results)[-1] == 0 and [results[n].text for n in (0, 2)] == [expected("slow"), expected("quick")]
    assert results[1].status == 400 and isinstance(results[3], TypeError)
    assert {question(body): body["priority"] for body in server.bodies} == {"slow": 10, "bad": 10, "quick": 0}


def test_an_endless_iterable_is_read_in_the_callers_thread_and_only_as_there_is_room(server):
    threads = []
    questions = (str(threads.append(threading.current_thread())) for _ in count())
    assert len(list(islice(connect(server.url).as_completed(questions, concurrency=4), 10))) == 10
    assert len(threads) <= 14 and set(threads) == {threading.current_thread()}


def test_leaving_the_loop_cancels_the_open_requests(server):
    server.react = lambda body: asyncio.sleep(0.05 if question(body) == "0" else 60)
    for _ in connect(server.url).as_completed(map(str, range(9))):
        assert server.open == 8
        break
    eventually(lambda: server.open == 0, timeout=5, period=0.01)


def test_answers_under_way_are_given_before_the_iterable_s_error(server):
    def questions():
        yield from "ab"
        raise OSError("unreadable")

    indices = []
    with pytest.raises(OSError, match="unreadable"):
        indices.extend(index for index, _ in connect(server.url).as_completed(questions()))
    assert sorted(indices) == [0, 1]


def test_async_for_takes_both_kinds_of_iterable(server):
    async def questions():
        for text in "abc":
            yield text

    async def ask(requests):
        return {index: answer.text async for index, answer in connect(server.url).as_completed(requests)}

    assert asyncio.run(ask(questions())) == asyncio.run(ask(list("abc"))) == dict(enumerate(map(expected, "abc")))


def test_map_sends_nothing_twice_and_no_priority(server):
    async def react(body):
        return error(429) if question(body) == "b" else None

    server.react = react
    a, b = connect(server.url).map(list("ab"), progress=False)
    assert (a.text, b.status, len(server.bodies)) == (expected("a"), 429, 2) and "priority" not in server.bodies[0]


def test_a_busy_or_restarting_server_is_waited_out(server):
    refusals = [error(429), error(503), web.Response(status=404, text="Path not found"), web.Response(status=500)]

    async def react(_):
        return refusals.pop() if refusals else None

    server.react = react
    assert [answer.text for _, answer in connect(server.url).as_completed(["a"])] == [expected("a")]


def test_a_request_that_always_breaks_fails_while_the_others_go_on(server):
    async def react(body):
        return error(503) if question(body) == "0" else await asyncio.sleep(0.002)

    server.react = react
    results = connect(server.url).as_completed(map(str, count()), concurrency=2)
    assert next((index, result.status) for index, result in results if not isinstance(result, Answer)) == (0, 503)


def test_a_request_that_the_proxy_has_given_up_is_not_sent_again(server):
    said = "The request was given up, because"
    assert said in Path(failures.__file__).read_text()

    async def react(_):
        return error(503, said)

    server.react = react
    assert [result.status for _, result in connect(server.url).as_completed(["a"])] == [503] and len(server.bodies) == 1


def test_a_generator_may_use_one_dictionary_for_all_requests(server):
    request = {}
    answers = connect(server.url).map((request.update(prompt=text) or request for text in "abcdef"), progress=False)
    assert [answer.text for answer in answers] == list(map(expected, "abcdef"))


def test_results_come_while_an_asynchronous_source_waits_for_them(server):
    async def converse():
        answered = asyncio.Semaphore(0)

        async def questions():
            for text in "abc":
                yield text
                await answered.acquire()

        return [answered.release() or index async for index, _ in connect(server.url).as_completed(questions())]

    assert asyncio.run(asyncio.wait_for(converse(), 10)) == [0, 1, 2]


@pytest.mark.ci
def test_a_script_ends_though_its_iterator_is_open(server):
    script = f"from ray_epd.app import connect; kept = connect('{server.url}').as_completed(['a'] * 99); next(kept)"
    assert subprocess.call([sys.executable, "-c", script], timeout=30) == 0


@pytest.mark.ci
def test_an_application_that_is_gone_from_behind_a_handle_is_no_request_s_fault():
    from ray.serve.exceptions import DeploymentUnavailableError

    handle = Mock(**{"options.return_value.exchange.remote.side_effect": DeploymentUnavailableError("epd")})
    ((_, result),) = connect(handle).as_completed(["a"], patience=0.02)
    assert isinstance(result, flow.ServerAwayError)


def test_answers_of_mixed_and_growing_lengths_do_not_shrink_the_limit():
    pace, chance, now = flow.Flow(), random.Random(0), 1
    for number in range(3000):
        seconds = 0.1 if number < 200 else chance.choice((0.2, 10))
        pace._answered(seconds, now := now + seconds / pace.limit)
    assert pace.limit >= 256


def test_patience_ends():
    with socket.socket() as closed:
        closed.bind((HOST, 0))
        ((_, result),) = connect(f"{HOST}:{closed.getsockname()[1]}").as_completed(["a"], patience=0.05)
    assert isinstance(result, RequestError) and "for 0.05 s" in str(result)


@pytest.mark.parametrize(("places", "least", "most"), [(4, 100, 200), (100, 400, 800)])
def test_the_limit_grows_until_answers_only_get_slower(places, least, most):
    pace, now = flow.Flow(), 1
    for _ in range(30_000):
        seconds = max(1, pace.limit / places)
        pace._answered(seconds, now := now + seconds / pace.limit)
    assert least <= pace.limit <= most


def test_429s_lower_the_limit(server):
    async def react(_):
        return error(429) if server.open > 6 else await asyncio.sleep(0.005)

    server.react = react
    assert all(isinstance(answer, Answer) for _, answer in connect(server.url).as_completed(map(str, range(200))))
    assert len(server.bodies) < 400
