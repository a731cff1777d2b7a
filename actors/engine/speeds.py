"""Measures a worker's speeds, by which proxies route, from the work that it does anyway."""

from ray_epd.connectors.messages import Copied, Speeds

_DECAY = 0.9  # the weight that earlier measurements keep at each new one
_FEW_BYTES = 1 << 20  # a smaller copy is mostly overhead, and is not measured
_FEW_TOKENS = 32  # likewise for a prompt
_SHORTEST_S = 1e-6  # keeps every rate above zero
# A copy counts as at most this many times slower than the estimate, since the first from a peer also has to connect.
_OUTLIER = 4.0
# Routing avoids a link that seems slow, which would then never be measured again. So each computed prompt shrinks a
# slow link's estimate by this factor, until it is back at the default.
_SLOW_LINK_DECAY = 0.95


class _Rate:
    """Seconds per unit of work: recent seconds over recent amounts, so that large pieces of work count most."""

    def __init__(self, assumed: float) -> None:
        self.value, self.amount = assumed, 0.0

    def add(self, seconds: float, amount: float) -> None:
        self.amount = self.amount * _DECAY + amount
        self.value += (max(seconds, _SHORTEST_S) / amount - self.value) * amount / self.amount


class Meter:
    """Is told of each piece of work as it ends, and keeps `speeds` current."""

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
        """Adopts prefill's seconds per token until this worker has computed a prompt, which decode may never do."""
        if not self._token.amount:
            self._token.value = token_seconds

    def computed(self, seconds: float, tokens: int) -> None:
        """Records the time that the engine took for so many tokens of a prompt."""
        if tokens > _FEW_TOKENS:
            self._token.add(seconds, tokens)
            if self._link.value > Speeds().link:
                self._link.value *= _SLOW_LINK_DECAY

    def encoded(self, began: float, ended: float, tokens: int) -> None:
        """Records an encoder's whole job, without the time that it waited for the job before.

        The engine's own timing would not do, since an encoder's step returns before its device is done.
        """
        self.computed(ended - max(began, self._encoded_at), tokens)
        self._encoded_at = ended

    def stepped(self, seconds: float) -> None:
        """Records the time between two outputs of a stream."""
        self._step.add(seconds, 1)

    def copied(self, copy: Copied) -> None:
        """Records a copy between the engine's cache and its node's pool."""
        if copy.nbytes >= _FEW_BYTES:
            self._copy.add(copy.seconds, copy.nbytes)

    def crossed(self, seconds: float, nbytes: int) -> None:
        """Records a copy from another worker or node."""
        if nbytes >= _FEW_BYTES:
            self._link.add(min(seconds, _OUTLIER * self._link.value * nbytes), nbytes)
