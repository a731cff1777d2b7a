"""Stands for a worker's server, with no engine, in the actor's process or in a fork."""

import asyncio
import os

from ray_epd.actors.worker.spec import Configured
from ray_epd.configs.errors import DeploymentError


class StubServer:
    def __init__(self, spec, actor_pid):
        self.calls = 0

    async def configure(self, choice, rendezvous):
        return Configured("float32", str(os.getpid()).encode())

    async def load(self, weights):
        os.write(2, b"MemoryError: last words\n")
        os._exit(1)

    async def probe(self, prefill, measuring_tokens):
        raise DeploymentError("the layouts differ")

    async def probe_media(self, sample):
        self.calls += 1
        await asyncio.sleep(0.01)
        assert self.calls == 1, "calls overlap"
        self.calls -= 1
        return sample

    async def add_lora(self, lora):
        raise KeyError("no such adapter")
