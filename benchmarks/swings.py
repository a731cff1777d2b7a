"""A seeded family of cases for the autoscaler: the model, its device, the requests, and how their rate swings."""

import math
import random
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, count, takewhile

from ray_epd.app.planner.load import OfferedLoad
from ray_epd.app.planner.simulator import loading
from ray_epd.app.planner.simulator.workload import Arrival
from ray_epd.app.planner.sources import Estimate
from ray_epd.configs.schema import parse
from tests.support.model_shapes import SHAPES, folder_of, replicas

SECONDS = 7200  # requests are large, so that so long a load has few enough to be simulated often
WORKERS = (  # a model, its device, the tensor parallel size, and the target for ITL
    ("Qwen2.5-VL-32B", "A100", 2, 0.1),
    ("Qwen2.5-VL-32B", "L40S", 4, 0.15),
    ("Qwen2.5-VL-7B", "L4", 1, 0.2),
    ("Qwen2.5-VL-32B", "H20", 1, 0.15),
    ("Llama-3.1-70B", "A100", 4, 0.1),
    ("Llama-3.1-8B", "L4", 1, 0.2),
    ("Qwen2.5-VL-32B", "Ascend910B", 2, 0.15),
)
CURVES = {  # from the share of the time that has passed, to the rate between its lowest, 0, and its highest, 1
    "a day": lambda x: math.sin(math.pi * x) ** 2,
    "two days": lambda x: math.sin(2 * math.pi * x) ** 2,
    "a rise": lambda x: x,
    "a night": lambda x: math.cos(math.pi * x) ** 2,
    "office hours": lambda x: max(0.0, min(1.0, 12 * (x - 0.3), 12 * (0.8 - x))),
}


@dataclass(frozen=True)
class Case:
    seed: int
    folder: str  # for the model's config.json

    @cached_property
    def choices(self):
        chance = random.Random(self.seed)
        model, device, tensor, itl = chance.choice(WORKERS)
        return {
            "model": model,
            "device": device,
            "tensor": tensor,
            "itl": itl,
            "patience": chance.choice((6, 10, 20)),  # the target for TTFT, in the times that one request fills a worker
            "text": chance.choice((3000, 4000, 6000)),
            "answer": chance.choice((150, 300, 500)),
            "images": chance.choice((0, 1, 3)) if "vision_config" in SHAPES[model] else 0,
            "curve": chance.choice(list(CURVES)),
            "swing": chance.choice((1, 2, 3, 3, 4)),
            "filled": chance.uniform(2.5, 6.5),  # workers, at the peak
            "evenness": chance.choice((1.0, 0.5)),  # the shape of the gamma distribution of the times between requests
            "bursts": chance.choice((0, 0, 0.15)),  # the standard deviation of the rate around its curve, as a share
        }

    def rate(self, at):
        low = 1 / self.choices["swing"]
        share = low + (1 - low) * CURVES[self.choices["curve"]](at / SECONDS)
        return self.choices["filled"] * self.capacity * share * self._bursts[int(at / 60)]

    @cached_property
    def _bursts(self):
        """A factor for each minute. Like those of a real service, each is near to the one before."""
        chance, spread = random.Random(f"{self.seed} bursts"), self.choices["bursts"]
        news = (chance.gauss(0, 0.6 * spread) for _ in range(2 * SECONDS // 60))
        return [math.exp(level) for level in accumulate(news, lambda level, new: 0.8 * level + new)]

    def arrivals(self, rate=None, seconds=SECONDS):
        """At one rate, or by default along the curve."""
        chance, at, shape = random.Random(f"{self.seed} {rate}"), 0.0, self.choices["evenness"]
        times = (at := at + chance.gammavariate(shape, 1 / shape / (rate or self.rate(at))) for _ in count())
        return [self._request(chance)._replace(at=time) for time in takewhile(lambda time: time < seconds, times)]

    def fleet(self, prefill, decode, **args):
        """Its proxy has cores to spare."""
        return self._fleet(prefill, decode, self.choices["patience"] / self.capacity, args)

    def _fleet(self, prefill, decode, ttft, args):
        choices = self.choices
        args["targets"] = {"first_token": ttft, "token_gap": choices["itl"]}
        engine = {"tensor_parallel_size": choices["tensor"], "max_model_len": 20_000}
        args |= {"model": folder_of(choices["model"], self.folder), "engine": engine}
        config = parse(args | replicas(0, prefill, decode))
        found = Estimate(choices["device"], config).simulation_config(config, self._sample)
        return replace(found, proxies=replace(found.proxies, cores=8))

    def allocations(self, workers):
        """The numbers of prefill and decode workers: with none for prefill, and divided as the work is."""
        traffic = loading.traffic_of(self._sample.arrivals)
        filled = loading.by_role(self.fleet(1, 1), {"prefill": 1, "decode": 1}, traffic, 1)
        prefill = max(1, min(workers - 1, round(workers * filled["prefill"] / sum(filled.values()))))
        return [(0, workers), (prefill, workers - prefill)][:workers]

    @cached_property
    def capacity(self):
        """The rate that fills one worker, by arithmetic."""
        traffic = loading.traffic_of(self._sample.arrivals)
        return 1 / loading.by_role(self._fleet(0, 1, 1, {}), {"decode": 1}, traffic, traffic.requests)["decode"]

    @cached_property
    def _sample(self):
        return OfferedLoad(self.arrivals(rate=1, seconds=1000))

    def _request(self, chance):
        def around(mean, most):
            return max(1, min(most, round(mean * chance.lognormvariate(-0.18, 0.6))))

        images = tuple(around(400, 800) for _ in range(chance.randint(0, 2 * self.choices["images"])))
        return Arrival(0, around(self.choices["text"], 12_000), around(self.choices["answer"], 2000), images)
