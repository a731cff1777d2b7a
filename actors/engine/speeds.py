"""Measures a worker's speeds from the work that it does anyway."""

from ray_epd.connectors.messages import Copied, Speeds

_DECAY = 0.9
_FEW_BYTES = 1 << 20  # a smaller copy is mostly overhead
_FEW_TOKENS = 32
_OUTLIER = 4.0  # times the estimate; the first copy from a peer also sets up the connection
_DOUBT = 0.95  # a link that seems slow is not used, and would never be measured again


class _Rate:
    """Recent seconds over recent amounts, so that large pieces of work count most."""

    def __init__(self, assumed: float) -> None:
        self.value, self.amount = assumed, 0.0

    def add(self, seconds: float, amount: float) -> None:
        self.amount = self.amount * _DECAY + amount
        self.value += (max(seconds, 1e-6) / amount - self.value) * amount / self.amount


class Meter:
    def __init__(self) -> None:
        assumed = Speeds()
        self._token, self._step, self._copy, self._link = map(
            _Rate, (assumed.token, assumed.step, assumed.copy, assumed.link)
        )
        self._encoded_at = 0.0

    @property
    def speeds(self) -> Speeds:
        return Speeds(self._token.value, self._step.value, self._copy.value, self._link.value)

    def assume(self, token_seconds: float) -> None:
        """A decode worker may never compute a prompt, and then goes by what prefill has measured."""
        if not self._token.amount:
            self._token.value = token_seconds

    def computed(self, seconds: float, tokens: int) -> None:
        if tokens > _FEW_TOKENS:
            self._token.add(seconds, tokens)
            if self._link.value > Speeds().link:
                self._link.value *= _DOUBT

    def encoded(self, began: float, ended: float, tokens: int) -> None:
        """An encoder's step returns before its device is done. So it is timed from outside, less its time in line."""
        self.computed(ended - max(began, self._encoded_at), tokens)
        self._encoded_at = ended

    def stepped(self, seconds: float) -> None:
        self._step.add(seconds, 1)

    def copied(self, copy: Copied) -> None:
        if copy.nbytes >= _FEW_BYTES:
            self._copy.add(copy.seconds, copy.nbytes)

    def crossed(self, seconds: float, nbytes: int) -> None:
        if nbytes >= _FEW_BYTES:
            self._link.add(min(seconds, _OUTLIER * self._link.value * nbytes), nbytes)
