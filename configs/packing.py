"""Pure functions that count the devices that workers occupy, when several workers may share a device."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

Worker = TypeVar("Worker")


def whole_devices(sizes: Iterable[float]) -> int:
    """Returns how many devices the workers occupy. `sizes` has the number or fraction that each worker asks for.

    A fraction cannot span devices: five workers of 0.8 need five devices, which leaves room for five workers of 0.2.
    """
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
    """Returns the waiting workers that may start without exceeding `max_devices`, which is None for no limit.

    `waiting` maps each worker to the number of devices that it asks for. `taken` has that number for every worker that
    is starting, serving or draining. Workers are admitted in order, but one that does not fit does not block a smaller
    one after it.
    """
    sizes, admitted = list(taken), list[Worker]()
    for worker, size in waiting.items():
        if max_devices is None or whole_devices([*sizes, size]) <= max_devices:
            sizes.append(size)
            admitted.append(worker)
    return admitted
