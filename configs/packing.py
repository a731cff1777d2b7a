"""How many devices some workers occupy, when several may share one. Pure."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

Worker = TypeVar("Worker")


def whole_devices(sizes: Iterable[float]) -> int:
    """`sizes` has the devices that each worker asks for. Five of 0.8 need five, with room for five of 0.2."""
    whole, free = 0, list[float]()
    for size in sorted(sizes, reverse=True):
        if size >= 1:
            whole += round(size)
        elif (roomy := next((n for n, left in enumerate(free) if left >= size - 1e-6), None)) is None:
            free.append(1 - size)
        else:
            free[roomy] -= size
    return whole + len(free)


def within_budget(waiting: Mapping[Worker, float], taken: Iterable[float], max_devices: float | None) -> list[Worker]:
    """The waiting workers that may start without exceeding `max_devices`. None means that there is no limit.

    `waiting` maps each worker to the devices that it asks for, and `taken` has those of every worker that is starting,
    serving or draining. Workers are admitted in order, but one that does not fit does not block a smaller one.
    """
    sizes, admitted = list(taken), list[Worker]()
    for worker, size in waiting.items():
        if max_devices is None or whole_devices([*sizes, size]) <= max_devices:
            sizes.append(size)
            admitted.append(worker)
    return admitted
