"""The clients of a simulated application, and the checks of what they get."""

import asyncio

from ray_epd.app.proxy.observe.trace import Trace
from ray_epd.app.proxy.pipeline.errors import UnservableError
from ray_epd.app.proxy.pipeline.failures import MAX_STRIKES
from tests.simulation import model


class Clients:
    """Their prompts begin with some part of one of two documents, so that they share prefixes and media."""

    def __init__(self, cluster):
        self.cluster, self.rng, self.sent = cluster, cluster.rng, []
        self.documents = [(list(self.rng.randbytes(12)), self._media()) for _ in range(2)]

    def send(self, proxy, within=1.5, poison=False):
        """Starts a client that sends one request in the next `within` seconds. Some leave before it is answered."""
        rng = self.rng
        text, media = rng.choice(self.documents)
        prompt = text[: rng.choice([0, 5, 8, 12, 12])] + list(rng.randbytes(rng.randint(2, 5)))
        request = model.Request(prompt, media if rng.random() < 0.8 else self._media(), rng.randint(1, 6), poison)
        self.sent.append((proxy.process, request, proxy.process.start(self._client(proxy.pipeline, request, within))))

    async def check(self, faults, within=200):
        """Waits for all that were sent. Each token must be right for the weights of the worker that gave it.

        Only a poisoned request may be given up, unless there were enough `faults` to use up all of its attempts.
        """
        world = self.cluster.world
        deadline = world.now + within
        while not all(task.done() or process.dead for process, _, task in self.sent):
            assert world.now < deadline, "a request hangs"
            await asyncio.sleep(0.5)
        for process, request, task in self.sent:
            weights = [self.cluster.weights[worker] for worker in request.workers]
            assert request.tokens == model.answer(request.prompt, request.media, weights), "a wrong token"
            if not process.dead and task.result() == "answered":
                assert request.sent == request.length
            elif not process.dead and task.result() == "given up":
                assert request.poison or faults >= MAX_STRIKES, "a request was lost"
        assert self.cluster.poisoned <= MAX_STRIKES * 2  # its two items may go to two encoders at once

    def _media(self):
        return tuple(self.rng.sample("wxyz", self.rng.randrange(3)))

    async def _client(self, pipeline, request, within):
        await asyncio.sleep(self.rng.random() * within)
        trace = Trace()
        try:
            async with asyncio.timeout(self.rng.random() if self.rng.random() < 0.2 else None):
                await pipeline.run(request, trace)
        except TimeoutError:
            outcome = "cancelled"
        except UnservableError:
            outcome = "given up"
        else:
            outcome = "answered"
        seen = self.cluster.seen
        seen.update({outcome: 1, "transferred": trace.kv_bytes > 0, "recomputed": trace.recomputes > 0})
        seen.update({"retried": trace.attempts > 1, "reused": trace.media_reused > 0})
        seen.update({"loaded a prefix": trace.pool_tokens > 0, trace.reason: outcome == "answered"})
        seen.update({"read from disk": any(stage.name == "read" for stage in trace.stages)})
        seen.update({"media from disk": trace.media_from_disk > 0, "lost on disk": "disk" in (trace.last_loss or "")})
        return outcome
