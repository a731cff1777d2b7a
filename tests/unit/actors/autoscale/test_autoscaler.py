import asyncio

import pytest

from ray_epd.actors.autoscale.autoscaler import Autoscaler
from ray_epd.actors.control.events import Ticked
from ray_epd.actors.control.supervisor.writer import Writer
from ray_epd.app.planner.simulator.clock import VirtualLoop
from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.traffic import Traffic
from tests.unit.actors.control import states
from tests.unit.actors.control.states import version, worker

BUSY = Traffic(requests=3, first_token=30, tokens=3500, ended=3, judged=3)


def watched(seconds, traffic=BUSY, decode=1, paused=0, **args):
    """`traffic` is that of each second, or None if no proxy answers."""
    wanted, loop = version(decode=decode, **args), VirtualLoop()
    state = states.fleet(wanted, *(worker(f"decode-{n}", wanted) for n in range(decode)), now=0.0)
    writer = Writer(state.with_spec(autoscale_resumes=paused))

    async def ask_proxies(_):
        writer.send(Ticked(elapsed := loop.now - writer.state.now))
        sample = traffic and m.TrafficSample(Traffic(*(n * elapsed for n in traffic)), {"decode": m.Speeds()}, 1.0)
        return [sample]

    async def run():
        watching = asyncio.create_task(Autoscaler(writer, ask_proxies).run())
        await asyncio.sleep(seconds)
        assert not watching.done()

    loop.run_until_complete(run())
    loop.finish()
    return writer.state


@pytest.mark.parametrize(("advise_only", "decodes", "verb"), [(False, 4, "wants"), (True, 1, "advises")])
def test_a_decision_is_one_event_with_its_reason(advise_only, decodes, verb):
    fleet = watched(200, autoscale={"max_devices": 8, "advise_only": advise_only})
    (event,) = fleet.log.events
    assert event.kind == "autoscale" and f"{verb} 0 encoder, 0 prefill, 4 decode: streams fill 3.50" in event.message
    assert fleet.current.replicas["decode"] == decodes


def test_nothing_is_decided_during_a_pause_or_while_the_proxies_are_silent():
    assert not watched(200, paused=600, autoscale={"max_devices": 8}).log.events
    assert not watched(200, None, decode=3, autoscale={"max_devices": 8}).log.events


def test_the_last_hour_is_kept_also_without_autoscale():
    fleet = watched(4000)
    assert len(fleet.log.history) == 120 and not fleet.log.events
    assert (fleet.log.history[-1].workers["decode"], fleet.log.history[-1].within) == (1, 90)
