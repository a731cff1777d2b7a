from concurrent.futures import Future

import pytest

from ray_epd.connectors.plugins.embedding_fetches import BUDGET_BYTES, Fetches
from ray_epd.connectors.rpc.wire import CallError


class Ranks(list):
    def __call__(self, order):
        self.append((order, Future()))
        return self[-1][1]

    def answer(self):
        for order, future in self:
            if not future.done():
                future.set_result(order)


@pytest.fixture
def ranks():
    return Ranks()


def test_a_request_whose_kv_arrives_fetches_nothing_until_it_must_compute(ranks):
    fetches = Fetches(ranks)
    assert fetches.ready("job", {}) and not ranks
    assert not fetches.ready("job", {"a": 1}) and not fetches.ready("job", {"a": 1})
    ranks.answer()
    assert fetches.ready("job", {"a": 1})
    ((order, _),) = ranks
    assert (order.names, fetches.holding("job", "a"), fetches.take_dropped()) == (("a",), order.id, [])
    assert fetches.ready("job", {}) and fetches.take_dropped() == [order.id]


def test_the_budget_stops_only_requests_that_hold_nothing(ranks):
    fetches = Fetches(ranks)
    fetches.ready("preempted", {})
    for job, needed in (("large", {"a": 2 * BUDGET_BYTES}), ("new", {"b": 1}), ("preempted", {"c": 1})):
        fetches.ready(job, needed)
    assert [order.job for order, _ in ranks] == ["large", "preempted"]
    fetches.end("large")
    fetches.ready("new", {"b": 1})
    assert ranks[-1][0].job == "new"


def test_a_request_fails_if_its_ranks_cannot_fetch(ranks):
    fetches = Fetches(ranks)
    fetches.ready("job", {"a": 1})
    ranks[0][1].set_exception(CallError("no memory"))
    assert not fetches.ready("job", {"a": 1}) and fetches.take_failed() == {"job"}
