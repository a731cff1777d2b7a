"""How the proxies share what they know of requests that crash engines; see `app/proxy/pipeline/quarantine.py`."""

from ray_epd.connectors.records import Message, Record


class CrashRecord(Record, frozen=True, kw_only=True):
    """A crash record: a request's content was a suspect when this worker's engine crashed."""

    worker: str
    at: float  # by the wall clock
    cause: str
    alone: bool  # it was the only suspect
    sent: int  # tokens that the client had by then
    outputs: int  # outputs that the job had produced by then


class CrashesRecorded(Message, frozen=True):
    """New crash records by fingerprint, and the fingerprints that have been cleared of suspicion (`acquitted`).

    As a call, it has the fleet pass them on to every proxy.

    Replies: nothing.
    """

    crash_records: dict[str, tuple[CrashRecord, ...]] = {}  # to add to those that are known
    acquitted: tuple[str, ...] = ()


class FollowCrashRecords(Message, frozen=True):
    """Keeps a proxy's copy of the crash records current.

    Replies: CrashesRecorded with all that are known, and again with each change.
    """


class Try(Message, frozen=True):
    """Takes the lock for running a suspect request. Other copies of that request wait while the call is open.

    Replies: YourTurn. By then the caller has been told whether the previous holder's run crashed or was cleared.
    """

    fingerprint: str


class YourTurn(Message, frozen=True):
    pass
