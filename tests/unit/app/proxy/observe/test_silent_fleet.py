import asyncio

from ray_epd.app.proxy.observe.metrics import Observer
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.connectors import messages as m


def test_the_metrics_do_not_repeat_the_last_state_of_a_control_plane_that_is_gone():
    async def states():
        membership = Membership()
        membership.members = m.Members(started=True, state="ready")
        text = (await Observer(membership, "proxy", application="vlm").exposition()).decode()
        return [line for line in text.splitlines() if line.startswith("epd:state")]

    assert asyncio.run(states()) == ['epd:state{application="vlm",state="failed"} 1.0']
