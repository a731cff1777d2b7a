"""Finds the empty steps whose output need not be sent to the worker.

While it waits for a KV copy, vLLM takes an empty step every millisecond, and each would wake the worker.
"""

from typing import Any


class EmptySteps:
    def __init__(self) -> None:
        self.last_stats: Any = None  # the last step's statistics, if it was empty; set it to None after any other step

    def repeats_the_last(self, outputs: dict[int, Any]) -> bool:
        """Whether an empty step has nothing for the worker but the same statistics as the one before it."""
        if len(outputs) != 1:
            return False
        (step,) = outputs.values()
        before, stats = self.last_stats, step.scheduler_stats
        self.last_stats = stats
        if step.outputs or step.finished_requests or stats is None:
            return False
        lookups = any(of and of.requests for of in (stats.prefix_cache_stats, stats.connector_prefix_cache_stats))
        # These are counts since the last step, so they must be sent even if they equal the last ones.
        if lookups or stats.kv_connector_stats or stats.ec_connector_stats:
            return False
        return bool(stats == before)
