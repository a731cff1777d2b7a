"""Finds the empty steps whose output need not be sent to the worker.

While it waits for a KV copy, vLLM takes an empty step every millisecond, and each would wake the worker.
"""

from dataclasses import fields, is_dataclass
from typing import Any

from ray_epd.connectors.upstream.contracts.scheduler import GAUGES
from ray_epd.connectors.upstream.entries import names

_GAUGES = frozenset(names(GAUGES))


class EmptySteps:
    def __init__(self) -> None:
        self.last_stats: Any = None  # the last step's statistics, if it was empty; set it to None after any other step

    def repeats_the_last(self, outputs: dict[int, Any]) -> bool:
        """Whether an empty step has nothing for the worker but the same gauges as the one before it.

        `outputs` has an EngineCoreOutputs for each client. A step with anything in a field that we do not know is sent.
        """
        if len(outputs) != 1:
            self.last_stats = None
            return False
        (step,) = outputs.values()
        before, stats = self.last_stats, step.scheduler_stats
        self.last_stats = stats
        if stats is None or stats != before or step != type(step)(scheduler_stats=stats, timestamp=step.timestamp):
            return False
        # The other statistics are counts since the last step, so they must be sent even if they equal the last ones.
        return all(_is_zero(getattr(stats, field.name)) for field in fields(stats) if field.name not in _GAUGES)


def _is_zero(count: Any) -> bool:
    if is_dataclass(count):
        return all(_is_zero(getattr(count, field.name)) for field in fields(count))
    return not count
