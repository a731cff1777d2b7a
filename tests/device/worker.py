"""A worker's real Jobs on a loop of their own, for ranks that the test's thread drives."""

import asyncio
import threading
from contextlib import asynccontextmanager

from ray_epd.actors.worker.jobs import Jobs
from ray_epd.connectors.rpc.wire import Inbox, Peers, listen

HOST = "127.0.0.1"
LOOP = asyncio.new_event_loop()  # never stopped, since a rank ends its process when its worker goes
threading.Thread(target=LOOP.run_forever, daemon=True).start()


def run(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, LOOP).result(60)


def until(condition):
    async def poll():
        while not (result := condition()):
            await asyncio.sleep(0.002)
        return result

    return run(poll())


class Worker:
    """It is its own engine, whose outputs the test gives."""

    cache_used = float

    def __init__(self):
        self.jobs, self.steps, self.peers = Jobs(), {}, Peers()
        self.jobs.engine, self.address = self, run(listen(HOST, self.jobs.handle))

    @asynccontextmanager
    async def run(self, job, *_):
        self.steps[job.id] = Inbox()
        yield self.steps[job.id]

    def start(self, job):
        call = run(self.peers.open(self.address, job))
        until(lambda: job.id in self.steps)
        return call

    def output(self, job, message):
        LOOP.call_soon_threadsafe(self.steps[job].put, message)
