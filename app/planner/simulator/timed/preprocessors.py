"""A simulated worker's preprocessors, which take a file's time and make no pixels."""

from collections.abc import Mapping

from ray_epd.actors.media.preprocessing import MemoryFile, Preprocessed
from ray_epd.app.planner.simulator.timed.cores import SharedCores, spend
from ray_epd.connectors import messages as m


class TimedPreprocessors:
    """Implements `Preprocessors`. With `cores` they share those with the engines, and else each has its own."""

    def __init__(self, count: int, speeds: m.Speeds, cores: SharedCores | None) -> None:
        self.count, self._embedding_s, self._cores = count, count * speeds.preprocess, cores

    async def preprocess(self, work: m.FileWork, file: MemoryFile) -> Preprocessed:
        await spend(seconds := work.embeddings * self._embedding_s, self._cores)
        return Preprocessed({}, seconds)

    def fill(self, request: m.Frames, results: Mapping[str, tuple[m.FileWork, Preprocessed]]) -> m.Frames:
        return request
