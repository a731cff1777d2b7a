"""Measures a worker's speeds from the work that it does anyway. Proxies route by these speeds."""

from collections.abc import Iterable

from msgspec.structs import replace

from ray_epd.actors.scheduling.step_fit import FEW_TOKENS, StepFit, has_waited
from ray_epd.connectors.byte_rate import ByteRate
from ray_epd.connectors.messages import Copied, Speeds
from ray_epd.connectors.step_time import Work

# An encoder job counts as part of the previous batch if its time per embedding is below this share of that batch's.
_SAME_BATCH = 0.25
_DECAY = 0.95  # the weight that earlier items keep at each one that is preprocessed


class Meter:
    """Records each piece of work as it ends, and keeps `speeds` current."""

    def __init__(self) -> None:
        self._assumed, self._fit = Speeds(), StepFit()
        self._gang_rank: int | None = None
        self._fitted: Speeds | None = None  # None when it must be fitted again
        self._copy, self._link = ByteRate(self._assumed.copy), ByteRate(self._assumed.link)
        self._encoded_at = 0.0
        self._preprocessed = 0.0, 0.0  # recent seconds, and their embeddings
        # The work and seconds of the encoder's last batch, summed over its jobs that have ended so far.
        self._batch: tuple[Work, float] | None = None

    def join_gang(self, rank: int) -> None:
        """In a gang, only rank 0 times its steps. The other ranks get its speeds with their jobs; see `assume`.

        So all ranks cut their chunks by one model, and fill their steps to the same time. Call this after rank 0 has
        run its first prompts alone.
        """
        self._gang_rank, self._fit = rank, StepFit() if rank else self._fit
        self._assumed, self._fitted = self._fit.fitted(self._assumed), None
        self._fit.waits_for_others = True

    @property
    def speeds(self) -> Speeds:
        self._fitted = self._fitted or self._fit.fitted(self._assumed)
        return self._with_copies(self._fitted)

    @property
    def unhindered(self) -> Speeds:
        """The speeds that the worker would have if it shared its device or cores with no other."""
        return self._with_copies(self._fit.fitted(self._assumed, unhindered=True))

    def _with_copies(self, fitted: Speeds) -> Speeds:
        if self._preprocessed[1]:
            fitted = replace(fitted, preprocess=self._preprocessed[0] / self._preprocessed[1])
        if self._link.amount:
            return replace(fitted, copy=self._copy.value, link=self._link.value)
        return replace(fitted, copy=self._copy.value, guessed=(*fitted.guessed, "link"))

    def assume(self, speeds: Speeds) -> None:
        """Adopts a peer's `speeds` for the kinds of work that this worker has not timed itself.

        A decode worker, for example, may never compute a prompt.
        """
        if (assumed := self._assumed.taking(self.speeds.guessed, speeds)) != self._assumed:
            self._assumed, self._fitted = assumed, None

    def stepped(self, steps: Iterable[tuple[Work, float]]) -> None:
        """Records what each step did, and its seconds."""
        known = None if self._gang_rank is None else self.speeds
        self._fitted = None
        for work, seconds in steps:
            if known is None or not (self._gang_rank or has_waited(known, work, seconds)):
                self._fit.add(work, seconds)
            if work.tokens > FEW_TOKENS:
                self._link.recover()
                self._copy.recover()

    def encoded(self, began: float, ended: float, embeddings: int) -> None:
        """Records the time of an encoder's job, leaving out its wait for the job before it.

        The engine's step times cannot be used, since an encoder's step returns before its device is done. The jobs of
        one batch end together, so the first seems to take the whole batch's time and the others almost none. So the
        others are merged into the first job's record.
        """
        waited, seconds = began < self._encoded_at, ended - max(began, self._encoded_at)
        self._encoded_at = ended
        if not embeddings:
            return
        if waited and self._batch:
            work, so_far = self._batch
            if seconds / embeddings < _SAME_BATCH * so_far / work.embeddings:
                self._fit.remove(work, so_far)
                embeddings, seconds = embeddings + work.embeddings, seconds + so_far
        self._batch = Work(embeddings=embeddings), seconds
        self.stepped([self._batch])

    def preprocessed(self, seconds: float, embeddings: int) -> None:
        """Records an item's time on one preprocessor, divided by their number."""
        earlier_s, earlier = self._preprocessed
        self._preprocessed = _DECAY * earlier_s + seconds, _DECAY * earlier + embeddings

    def loaded(self, copy: Copied) -> None:
        """Records a copy from the node's pool into the engine's cache."""
        self._copy.add(copy.seconds - copy.waited, copy.nbytes)

    def saved(self, copy: Copied) -> None:
        """Records a copy into the pool as if it were a load, but only if it was faster than the estimate for loads.

        A slow save says nothing about loads: it may be the first to touch that memory, with a page fault for each 4
        KiB.
        """
        if copy.seconds - copy.waited < self._copy.value * copy.nbytes:
            self.loaded(copy)

    def crossed(self, seconds: float, nbytes: int) -> None:
        """Records a copy from another worker or node."""
        self._link.add(seconds, nbytes)
