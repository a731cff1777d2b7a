import asyncio
from contextlib import ExitStack

from ray_epd.app.pipeline.dispatch import Dispatcher
from ray_epd.app.routing.membership import Membership
from ray_epd.connectors.messages import Member, Members


def test_a_full_decode_worker_holds_only_its_share_of_the_prefill_cache():
    prefill = Member(id="p", role="prefill", state="ready", actor="", kv_tokens=400)
    full, free = (Member(id=name, role="decode", state="ready", actor="") for name in ("full", "free"))

    async def main():
        membership = Membership()
        membership.update(Members(workers=(prefill, full, free)))
        dispatcher, held = Dispatcher(membership, proxies=1), [ExitStack() for _ in range(4)]
        wants = [(full, 60), (full, 60), (full, 10), (free, 500)]
        tasks = [asyncio.create_task(dispatcher.pace(h, prefill, *want)) for h, want in zip(held, wants, strict=True)]
        await asyncio.sleep(0.01)
        assert [task.done() for task in tasks] == [True, False, False, True]
        held[0].close()
        await asyncio.wait_for(asyncio.gather(*tasks), 5)

    asyncio.run(main())
