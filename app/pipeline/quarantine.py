"""Finds the request that crashes engines, and refuses it from then on; `actors/worker/witness.py` is the worker's half.

A content is *suspected* after one crash. Its next attempt, whoever sends it, is a *trial*. If the engine survives that,
the content is acquitted. If not, it is *convicted*, and every proxy refuses it until the charges expire.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from http import HTTPStatus

from msgspec import structs

from ray_epd.actors.fleet.charges import EXPIRY_S, Charges, conviction
from ray_epd.app.admission.request_budget import RefusedError
from ray_epd.app.pipeline.request import Request
from ray_epd.app.routing.membership import Membership
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import CallError

_TRIAL_MARGIN = 3  # outputs beyond the place of the crash
_TURN_WAIT_S = 900.0


class SuspectedError(Exception):
    """Another copy of the request has just become a suspect, so this attempt must make way for a trial."""


@dataclass(frozen=True)
class Content:
    """The fingerprints of a request. A crash is laid to the smallest part that the failed job had."""

    whole: str = ""  # the prompt with its sampling options
    prompt: str = ""  # with its media
    items: tuple[str, ...] = ()  # the keys of the media that may go to encoders
    bare: Callable[[], Request] | None = None  # makes a request for the prompt alone, whose outputs go nowhere

    @property
    def fingerprints(self) -> list[str]:
        return [fingerprint for fingerprint in (*self.items, self.prompt, self.whole) if fingerprint]


class Case:
    """One request's standing, through all its attempts."""

    def __init__(self, membership: Membership, request: Request, content: Content) -> None:
        self._membership, self._request, self._content = membership, request, content
        self._charges: Charges = membership.charges
        self._history: list[m.Charge] = []  # its own, which an acquittal does not wipe
        self._screened = False
        self.trial = 0  # how many outputs this attempt must give to pass, if it is a trial
        self.screening: Request | None = None  # what this attempt runs in place of the request

    async def begin(self, held: ExitStack) -> None:
        """Call before each attempt. A suspect waits for its turn, which lasts as long as `held`."""
        self.trial, self.screening = 0, None
        if not (suspected := self._suspected()):
            return
        await (turn := self._charges.turn(suspected[0])).acquire()
        held.callback(turn.release)
        if fleet := self._membership.fleet:
            with suppress(CallError):  # without the fleet, each proxy holds its own trials
                await held.enter_context(fleet.open(m.Try(suspected[0]))).next(_TURN_WAIT_S)
        if not (suspected := self._suspected()):
            held.close()
            return
        self.trial = _TRIAL_MARGIN + max(c.outputs for key in suspected for c in self._charges.of(key))
        # If the prompt alone crashes an engine, other sampling options need not cost further engines to find that out.
        if self._content.bare and not (self._screened or self._request.sent):
            self.screening = self._content.bare()

    def stamped(self, job: m.Job) -> m.Job:
        """Call just before a job is opened, since the request may have waited long for it."""
        if self._suspected() and not self.trial:
            raise SuspectedError
        content = self._content
        if job.stage == "encoder":
            fingerprint = next((key for key in job.publish.values() if key in content.items), content.prompt)
        elif self.screening or (job.stage == "prefill" and not self._request.sent):
            fingerprint = content.prompt
        else:
            fingerprint = content.whole
        return structs.replace(job, fingerprint=fingerprint, trial=self.trial, replayed=self._request.replayed)

    def passed(self) -> None:
        """The attempt has come further than where the engine crashed, or to its end."""
        if self.screening:
            self._screened = True
        elif self.trial:
            self._membership.spread(m.Charged(acquitted=tuple(self._content.fingerprints)))
            self.trial = 0

    def crashed(self, worker: m.Member, crash: m.Crashed) -> None:
        """Raises if that convicts the request."""
        if crash.suspect:
            charge = m.Charge(
                worker=worker.id,
                at=time.time(),
                cause=crash.cause,
                alone=crash.alone,
                sent=self._request.sent,
                outputs=crash.outputs,
            )
            self._history.append(charge)
            known = [c for key in self._content.fingerprints for c in self._charges.of(key)] if self.trial else []
            self._membership.spread(m.Charged({crash.suspect: (*known, *self._history)}))
            self._suspected()

    def _suspected(self) -> list[str]:
        """The fingerprints that have charges. Raises if one is convicted."""
        suspected = [fingerprint for fingerprint in self._content.fingerprints if self._charges.of(fingerprint)]
        for fingerprint in suspected:
            if proof := conviction(self._charges.of(fingerprint)):
                raise RefusedError(HTTPStatus.BAD_REQUEST, self._refusal(fingerprint, proof))
        return suspected

    def _refusal(self, fingerprint: str, proof: Sequence[m.Charge]) -> str:
        items, last, workers = self._content.items, proof[-1], " and ".join(charge.worker for charge in proof)
        what = "its prompt" if fingerprint == self._content.prompt else "its prompt with these sampling options"
        what = f"its media item {items.index(fingerprint) + 1}" if fingerprint in items else what
        minutes = math.ceil((last.at + EXPIRY_S - time.time()) / 60)
        return (
            f"This request is refused, because {what} has crashed the engines of {workers} ({last.cause}; see their "
            f"logs). Change it, or try again in {minutes} minutes."
        )
