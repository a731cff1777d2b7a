"""How long an emulated device takes, in real seconds, so with the slowdown. The product never reads these."""

from functools import cache

from ray_epd.app.planner import accelerators, roofline
from ray_epd.app.planner.checkpoint import architecture, model_config, precision
from ray_epd.configs.schema import parse
from ray_epd.connectors.step_time import Work


class TrueTimes:
    def __init__(self, emulation, model, engine):
        """`engine` has vLLM's arguments. The times are those of one batch on its way through all pipeline stages."""
        self._slowdown, self.accelerator = emulation.slowdown, accelerators.named(emulation.accelerator)
        engine = engine | {"pipeline_parallel_size": 1}
        files = model_config.read(model, engine)
        self.model = architecture.read(files)
        self._bits = precision.of(self.model, files, engine)
        self._config = parse({"model": model, "engine": engine})
        self._workers = cache(self._estimate)

    def language(self, work):
        """The seconds of a step's streams and prompts."""
        streams = max(1, work.streams) if self.model.expert_share else 1  # more streams wake more experts
        return self._slowdown * self._speeds(streams, 1).seconds(work._replace(embeddings=0))

    def in_a_gang(self, works):
        """The seconds of a step in which the ranks have these amounts of work. An idle rank runs one dummy token."""
        kind = self._workers(max(1, sum(work.streams for work in works)), 1)
        own = (
            kind.speeds.seconds(work if any(work) else Work(streams=1)) - kind.shared_token * work.tokens
            for work in works
        )
        return self._slowdown * (max(own) + kind.shared_token * sum(work.tokens for work in works) / len(works))

    def tower(self, sizes):
        """The seconds to encode items with these numbers of embeddings, as one batch."""
        if not sizes:
            return 0.0
        shared = (len(sizes) - 1) * self.model.tower.layers * roofline.LAYER_S
        return self._slowdown * (sum(size * self._speeds(1, size).embedding for size in sizes) - shared)

    def language_launch(self, tokens):
        """The host's part. The device starts meanwhile, and cannot end before it."""
        return self._slowdown * self._workers(1, 1).launches.seconds(Work(tokens=tokens))

    def tower_launch(self):
        return self._slowdown * self._workers(1, 1).launches.tower

    def copy(self, nbytes):
        """Between one rank's device and host memory."""
        return self._slowdown * nbytes * self._speeds(1, 1).copy * self._config.engine_ranks("decode")

    def weight_bytes(self):
        """Of all ranks of one engine together."""
        nbytes = self._bits.weight_bytes
        return sum(nbytes.values()) - nbytes["experts"] * (1 - 1 / self._config.parallel_size("decode", "data"))

    def _speeds(self, streams, image):
        return self._workers(streams, image).speeds

    def _estimate(self, streams, image):
        usual = roofline.TypicalSizes(prompt=2048, sequence=2048, image=image, streams=streams)
        return roofline.Roofline(self.model, self._bits, self.accelerator, self._config, "decode", usual).workers()


def link(emulation, nbytes):
    """From another worker's rank, over RDMA."""
    return emulation.slowdown * nbytes / roofline.NETWORK_BYTES_PER_S
