"""Finds the request that crashes engines, and refuses it from then on.

`actors/worker/suspect_tracker.py` is the worker's half.

A request is identified by its *content*, so that a client's retry is recognised. Each crash that the content may have
caused leaves a *crash record*, and one record makes it *suspected*. Its next attempt, from any client, is a *trial*,
which starts alone on its worker. If the engine survives, the records are cleared (the content is *acquitted*). If not,
the content is *convicted*: every proxy refuses it until the records expire. `actors/fleet/crash_records.py` has the
exact rule.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from http import HTTPStatus

from msgspec import structs

from ray_epd.actors.fleet.crash_records import EXPIRY_S, CrashRecords, conviction
from ray_epd.app.proxy.admission.request_budget import RefusedError
from ray_epd.app.proxy.pipeline.request import Request
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import CallError

_TRIAL_MARGIN_OUTPUTS = 3  # how many outputs a trial must give beyond the point at which the engine crashed
_TURN_WAIT_S = 900.0  # the longest wait for another proxy's trial, which may itself wait for a new worker


class SuspectedError(Exception):
    """Another copy of the request has just become a suspect, so this attempt must make way for a trial."""


@dataclass(frozen=True)
class Content:
    """The fingerprints of a request. A crash is recorded against the smallest part that the failed job had seen."""

    whole: str = ""  # the prompt with its sampling options
    prompt: str = ""  # the prompt with its media, but without the options
    items: tuple[str, ...] = ()  # the keys of the media that may go to encoders
    bare: Callable[[], Request] | None = None  # makes a request for the prompt alone, whose outputs go nowhere

    @property
    def fingerprints(self) -> list[str]:
        return [fingerprint for fingerprint in (*self.items, self.prompt, self.whole) if fingerprint]


class QuarantineCheck:
    """Tracks whether one request is suspected, and what its current attempt must prove.

    One object serves all of the request's attempts.
    """

    def __init__(self, membership: Membership, request: Request, content: Content) -> None:
        self._membership, self._request, self._content = membership, request, content
        self._crash_records: CrashRecords = membership.crash_records
        self._history: list[m.CrashRecord] = []  # this request's crash records, kept even after an acquittal
        self._screened = False  # its prompt has run alone and crashed nothing
        self.trial = 0  # how many outputs this attempt must give to pass, if it is a trial
        self.screening: Request | None = None  # the prompt alone, if this attempt must run that first

    async def begin(self, held: ExitStack) -> None:
        """Sets `trial` and `screening` for the next attempt. Raises RefusedError if the content is convicted.

        A suspected request first takes a lock that all proxies share, so that only one copy of it is on trial at a
        time. It keeps the lock until `held` closes.
        """
        self.trial, self.screening = 0, None
        if not (suspected := self._suspected()):
            return
        turn = self._crash_records.turn(suspected[0])
        await turn.acquire()
        held.callback(turn.release)
        if fleet := self._membership.fleet:
            with suppress(CallError):  # without the fleet, only this proxy's own lock applies
                await held.enter_context(fleet.open(m.Try(suspected[0]))).next(_TURN_WAIT_S)
        if not (suspected := self._suspected()):  # another copy was acquitted while we waited
            held.close()
            return
        self.trial = _TRIAL_MARGIN_OUTPUTS + max(c.outputs for key in suspected for c in self._crash_records.of(key))
        # Run the prompt first without its sampling options. A crash is then recorded against the prompt itself, so the
        # same prompt with other options is refused too, and does not crash further engines.
        if self._content.bare and not (self._screened or self._request.sent):
            self.screening = self._content.bare()

    def stamped(self, job: m.Job) -> m.Job:
        """Returns the job with the fingerprint that a crash would be recorded against.

        Call it just before the job is opened: it raises if the content has got a crash record since `begin`.
        """
        if self._suspected() and not self.trial:
            raise SuspectedError
        content = self._content
        if job.stage == "encoder":
            # a tile's crash is recorded against its whole image
            items = (self._request.media[key].whole for key in job.publish.values())
            fingerprint = next((key for key in items if key in content.items), content.prompt)
        elif self.screening or (job.stage == "prefill" and not self._request.sent):
            fingerprint = content.prompt
        else:
            fingerprint = content.whole
        return structs.replace(job, fingerprint=fingerprint, trial=self.trial, replayed=self._request.replayed)

    def passed(self) -> None:
        """Clears a suspect's crash records. Call once the attempt is past the point of the crash, or has ended."""
        if self.screening:
            self._screened = True
        elif self.trial:
            self._membership.spread(m.CrashesRecorded(acquitted=tuple(self._content.fingerprints)))
            self.trial = 0

    def crashed(self, worker: m.Member, crash: m.Crashed) -> None:
        """Records the crash if the worker suspects this request. Raises RefusedError if that convicts the content."""
        if crash.suspect:
            record = m.CrashRecord(
                worker=worker.id,
                at=time.time(),
                cause=crash.cause,
                alone=crash.alone,
                sent=self._request.sent,
                outputs=crash.outputs,
            )
            self._history.append(record)
            known = [c for key in self._content.fingerprints for c in self._crash_records.of(key)] if self.trial else []
            self._membership.spread(m.CrashesRecorded({crash.suspect: (*known, *self._history)}))
            self._suspected()  # raises if the content is now convicted

    def _suspected(self) -> list[str]:
        """Returns the fingerprints that have crash records. Raises RefusedError if one is convicted."""
        suspected = [fingerprint for fingerprint in self._content.fingerprints if self._crash_records.of(fingerprint)]
        for fingerprint in suspected:
            if proof := conviction(self._crash_records.of(fingerprint)):
                raise RefusedError(HTTPStatus.BAD_REQUEST, self._refusal(fingerprint, proof))
        return suspected

    def _refusal(self, fingerprint: str, proof: Sequence[m.CrashRecord]) -> str:
        items, last, workers = self._content.items, proof[-1], " and ".join(record.worker for record in proof)
        if fingerprint in items:
            what = f"its media item {items.index(fingerprint) + 1}"
        elif fingerprint == self._content.prompt:
            what = "its prompt"
        else:
            what = "its prompt with these sampling options"
        minutes = math.ceil((last.at + EXPIRY_S - time.time()) / 60)
        return (
            f"This request is refused, because {what} has crashed the engines of {workers} ({last.cause}; see their "
            f"logs). Change it, or try again in {minutes} minutes."
        )
