"""How `epd verify` deals with noise, silence and workers that are not ready. A script stands in for the fleet."""

import asyncio
from itertools import chain, repeat

import pytest

from ray_epd.app.proxy.observe.trace import RouteTaken, Trace
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.app.proxy.routing.policy import PINNED, Pin
from ray_epd.app.proxy.verify import run
from ray_epd.app.proxy.verify.logprobs import Generated
from ray_epd.app.proxy.verify.plan import Check, FleetFacts, Skip
from ray_epd.app.proxy.verify.sender import CheckAnswer, SilenceError
from ray_epd.configs.schema import Config
from ray_epd.connectors.messages import Member

TOLERANCE = 0.1


class Scripted:
    """Split requests are off by the next of `errors`, are preempted, or get no answer."""

    def __init__(self, errors):
        self._errors = chain(errors, repeat(0))

    async def text(self, tokens):
        return [1] * tokens

    async def send(self, prompt, pin, salt):
        error = next(self._errors) if pin.prefill else 0
        if error == "silent":
            raise SilenceError((pin.prefill,))
        route, preempted = RouteTaken([], pin.prefill, pin.decode), error == "preempted"
        trace = Trace("", route, PINNED, kv_tokens_transferred=len(prompt) - 1, preemptions=int(preempted))
        return CheckAnswer([Generated(7, {7: -1 if preempted else -1 - error})], trace)


def outcomes(errors, *pairs):
    checks = [Check("hand-off", "short prompt", Pin(decode, prefill), decode, 9) for prefill, decode in pairs]
    found = asyncio.run(run._Runner(Scripted(errors), Membership(), Config(model="m"), TOLERANCE).run(checks))
    return ["skipped" if isinstance(outcome, Skip) else outcome.ok for outcome in found]


@pytest.mark.parametrize(
    ("errors", "outcome"),
    [
        ([0.09, 5], True),
        ([0.2], True),
        ([0.2, 0, 0.2], False),
        ([0.5], False),
        (["preempted", 0.5], False),
        (["preempted"] * 3, "skipped"),
    ],
)
def test_only_a_single_near_miss_is_forgiven_and_a_preempted_request_proves_nothing(errors, outcome):
    assert outcomes(errors, ("p", "d")) == [outcome]


def test_a_worker_whose_checks_were_all_skipped_fails():
    fleet = FleetFacts([Member(id=name, role="decode", state="ready") for name in "de"], {})
    found = [run.Result("whole", "whole request", True, ("d",)), Skip("image", "it does not fit", ("e", "d"))]
    (failed,) = run._unproven(found, fleet)
    assert (failed.ok, failed.workers, failed.problem) == (False, ("e",), "it does not fit")


def test_a_silent_worker_is_waited_for_once():
    assert outcomes(["silent"], ("p0", "d0"), ("p0", "d1"), ("p1", "d0")) == [False, "skipped", True]


@pytest.mark.parametrize(
    ("role", "state", "skipped"),
    [
        ("decode", "loading", True),
        ("encoder", "draining", True),
        ("encoder", "loading", False),
        ("decode", "failed", False),
        ("decode", "ready", False),
    ],
)
def test_a_worker_that_cannot_be_checked_fails_unless_it_only_comes_or_goes(role, state, skipped):
    outcome = run._readiness(
        Member(id="w", role=role, state=state),
        FleetFacts([Member(id="d", role="decode", state="ready")], {}),
    )
    assert outcome.workers == ("w",)
    assert isinstance(outcome, Skip) if skipped else not outcome.ok
