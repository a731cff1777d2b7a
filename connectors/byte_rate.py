"""Estimates how long a link, a copy or a disk takes for a byte."""

_DECAY = 0.9  # the weight that earlier measurements keep at each new one
_FEW_BYTES = 1 << 20  # a smaller copy is mostly overhead, and is not measured
_SHORTEST_S = 1e-6  # keeps every rate above zero
# A copy counts as at most this many times slower than the estimate, since a first one also connects or maps memory.
_OUTLIER = 4.0
_RECOVERY = 0.95


class ByteRate:
    """Seconds per byte, as recent seconds over recent bytes, so that large copies count most."""

    def __init__(self, assumed: float) -> None:
        self.value, self.amount, self.best = assumed, 0.0, assumed

    def add(self, seconds: float, nbytes: int) -> None:
        if nbytes < _FEW_BYTES:
            return
        rate = min(max(seconds, _SHORTEST_S) / nbytes, _OUTLIER * self.value)
        self.amount = self.amount * _DECAY + nbytes
        self.value += (rate - self.value) * nbytes / self.amount
        self.best = min(self.best, self.value)

    def recover(self) -> None:
        """Moves the estimate a little towards its best value so far, which may be the assumed one.

        Routing avoids a link, a pool or a disk that seems slow, which would otherwise never be measured again.
        """
        self.value = max(self.best, self.value * _RECOVERY)
