"""How many devices some workers occupy, when several may share one. Pure."""

from collections.abc import Iterable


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
