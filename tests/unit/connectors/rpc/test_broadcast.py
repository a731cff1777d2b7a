import asyncio

from ray_epd.connectors.rpc.broadcast import Broadcast


def test_a_notification_wakes_all_who_wait_and_nobody_who_comes_later():
    async def main():
        changed = Broadcast()
        early = [asyncio.create_task(changed.wait()) for _ in range(2)]
        await asyncio.sleep(0)
        changed.notify()
        late = asyncio.create_task(changed.wait())
        await asyncio.wait_for(asyncio.gather(*early), 5)
        assert not late.done()
        changed.notify()
        await asyncio.wait_for(late, 5)

    asyncio.run(main())
