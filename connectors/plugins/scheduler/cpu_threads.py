"""On a CPU, gives an engine the spare cores while no neighbour has work, and takes them back when one has."""

import torch

from ray_epd.connectors.device.neighbours import Neighbours, SpareCores

_PAUSE_S = 0.1  # after this long between two steps, the engine counts as having been idle
_WORTH_THREADS_S = 0.01  # a quicker step gains nothing from more threads


class CpuThreads:
    def __init__(self, neighbours: Neighbours, most_threads: int) -> None:
        self._neighbours, self._most_threads = neighbours, most_threads
        self._threads = self._fair_threads = torch.get_num_threads()
        self._spare_cores = SpareCores()
        self._kinds_run: set[bool] = set()  # the kinds of step that have run: True for that with a single token

    def adjust(self, tokens: int, has_prompts: bool, step_s: float, idle_s: float) -> None:
        """Sets torch's threads for a step of so many `tokens`.

        `step_s` is the fixed cost of a step, and `idle_s` the time since the last one ended. A neighbour's streams
        count only against a decode step, since they give way to a prompt.
        """
        if idle_s > _PAUSE_S:
            self._spare_cores.restart()
        if not tokens:
            return
        threads, gains, neighbours = self._fair_threads, step_s >= _WORTH_THREADS_S, self._neighbours
        if (tokens == 1) not in self._kinds_run:
            # oneDNN never gives a size of batch more threads than it had the first time, and a lone stream's is 1.
            self._kinds_run.add(tokens == 1)
            threads = max(threads, self._most_threads)
        elif gains and not (neighbours.have("prompts") or (not has_prompts and neighbours.have("streams"))):
            threads = max(threads, min(self._most_threads, self._spare_cores.count()))
        if threads != self._threads:
            self._threads = threads
            torch._C.set_num_threads(threads)  # vLLM disables the public one for the sake of bound threads
