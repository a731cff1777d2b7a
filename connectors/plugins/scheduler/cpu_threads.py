"""On a CPU, gives an engine the spare cores while no neighbour has work, and takes them back when a neighbour has."""

# A rank later replaces `torch.set_num_threads` by a function that does nothing, even if its threads are not bound.
# This module is imported before that, with the engine's config, and so keeps the real one.
from torch import get_num_threads, set_num_threads

from ray_epd.connectors.device.neighbours import Neighbours, SpareCores

_PAUSE_S = 0.1  # after this long between two steps, the engine counts as having been idle
_SHORTEST_THREADED_STEP_S = 0.01  # a shorter step gains nothing from more threads


class CpuThreads:
    def __init__(self, neighbours: Neighbours, most_threads: int) -> None:
        self._neighbours, self._most_threads = neighbours, most_threads
        self._threads = self._fair_threads = get_num_threads()
        self._spare_cores = SpareCores()
        self._kinds_run: set[bool] = set()  # holds True once a one-token step has run, and False once a larger one has

    def adjust(self, tokens: int, has_prompts: bool, step_s: float, idle_s: float) -> None:
        """Sets torch's thread count for a step with this many `tokens`.

        `step_s` is the fixed cost of a step, and `idle_s` the time since the last one ended. If the neighbours are
        only decoding, a prefill step may take the spare cores, since prefill has priority. A decode step may not.
        """
        if idle_s > _PAUSE_S:
            self._spare_cores.restart()
        if not tokens:
            return
        threads, gains, neighbours = self._fair_threads, step_s >= _SHORTEST_THREADED_STEP_S, self._neighbours
        if (tokens == 1) not in self._kinds_run:
            # oneDNN never uses more threads for a batch size than it had the first time that it saw that size, and a
            # single stream's batch size is 1. So the first step of each kind runs with the most threads.
            self._kinds_run.add(tokens == 1)
            threads = max(threads, self._most_threads)
        elif gains and not (neighbours.have("prompts") or (not has_prompts and neighbours.have("streams"))):
            threads = max(threads, min(self._most_threads, self._spare_cores.count()))
        if threads != self._threads:
            self._threads = threads
            set_num_threads(threads)
