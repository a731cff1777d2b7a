"""A simulated request, as the pipeline sees it, and the CPU time that it costs a proxy."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from typing import Any

from ray_epd.app.planner.simulator.simulation_config import Proxies
from ray_epd.app.planner.simulator.timed.cores import SharedCores, spend
from ray_epd.app.planner.simulator.workload import Arrival
from ray_epd.app.proxy.observe.trace import Stage, Trace
from ray_epd.app.proxy.routing.route import Demand
from ray_epd.connectors import messages as m
from ray_epd.connectors.layout.prefix_keys import Hashing
from ray_epd.connectors.messages.engine_limits import Item
from ray_epd.connectors.messages.media import Recipe

SEEN_ONCE = "once/"  # the key prefix of an image that no other request has


class UnreadTrace(Trace):
    """A trace that records no stages, since nothing in a simulation reads them."""

    def stage(self, name: str, worker: str) -> Any:
        return nullcontext(Stage(name, worker, 0.0))

    def add_stage(self, stage: Stage) -> None:
        pass

    def queued(self, stage: Stage) -> None:
        pass

    def waited(self, stage: Stage, seconds: float) -> None:
        pass


class Chat:
    """A simulated `Request` (`app/proxy/pipeline/request.py`). It gets two outputs: the first token and the last."""

    preamble = replayed = 0

    def __init__(self, serial: int, arrival: Arrival, embedding_bytes: int, *, sends_files: bool = False) -> None:
        self._sends_files = sends_files
        self.serial, self.arrival = serial, arrival
        self.tokens_left: Callable[[], int] = lambda: 0  # output tokens still to generate; the decode worker sets this
        items = [
            Item(f"{SEEN_ONCE}{serial:012x}{n:04x}" if image is None else f"{image:024x}", start, start + size, size)
            for n, (start, size, image) in enumerate(arrival.placed_images())
        ]
        self.media: dict[str, Item] = {}
        for item in items:
            self.media.setdefault(item.key, item)
        sizes = {key: item.embeddings * embedding_bytes for key, item in self.media.items()}
        prompt = arrival.prompt
        self.demand = Demand(prompt, sizes, hashes=self.hashes, items=items, sequence=prompt + arrival.answer)
        self._loop = asyncio.get_running_loop()
        self._sent_at = self._loop.time()
        self.first_token: float | None = None  # its TTFT, in seconds
        self.longest_gap = 0.0
        self.prefilled: asyncio.Future[int] = self._loop.create_future()  # gives the tokens of prefill's last chunk

    @property
    def age(self) -> float:
        return self._loop.time() - self._sent_at

    @property
    def sent(self) -> int:
        return 0 if self.first_token is None else max(1, self.arrival.answer - self.tokens_left())

    def hashes(self, hashing: Hashing) -> Sequence[str]:
        return self.arrival.hashes

    def for_encoder(self, key: str, name: str) -> m.Frames:
        return ChatReference(self)

    def files(self, pixels: Collection[str]) -> tuple[m.FileWork, ...]:
        items = [self.media[key] for key in pixels] if self._sends_files else []
        return tuple(m.FileWork(i.key, "", Recipe("image", i.key, ""), "", {}, i.embeddings) for i in items)

    def file(self, name: str) -> bytes:
        return b""

    def for_prefill(self, pixels: Collection[str]) -> m.Frames:
        return ChatReference(self)

    for_decode = for_prefill

    def for_head(self, length: int, pixels: Collection[str]) -> m.Frames:
        return ChatReference(self)

    def computed_early(self, tokens: range) -> None:
        """Does nothing: a simulated answer has no `usage`."""

    def deliver(self, output: m.Output, kv: m.Prefilled | None, worker: m.Member) -> None:
        self.answer_begins()

    def answer_begins(self) -> None:
        if self.first_token is None:
            self.first_token = self.age


class ChatReference(list[bytearray]):
    """Takes the place of a serialised vLLM request in a job. It only points to the `Chat`, which the worker reads."""

    def __init__(self, chat: Chat) -> None:
        self.chat = chat


class ProxyCores:
    """The cores of one proxy replica. Work waits for one of them in the order of its arrival."""

    def __init__(self, costs: Proxies, shared: SharedCores | None) -> None:
        self._costs, self._shared = costs, shared
        self._free = asyncio.Semaphore(costs.cores)
        self.busy_seconds = 0.0

    async def prepare(self, arrival: Arrival) -> None:
        await self._spend(self._costs.preparing(arrival))

    async def send(self, arrival: Arrival) -> None:
        """Spends the CPU time for streaming a whole answer.

        Call it after the last token. The time is spent all at once, so it delays only other requests.
        """
        await self._spend(self._costs.token * arrival.answer)

    async def _spend(self, seconds: float) -> None:
        if not seconds:
            return
        async with self._free:
            self.busy_seconds += seconds
            await spend(seconds, self._shared)
