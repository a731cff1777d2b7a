"""The record of which requests were running when an engine crashed. The fleet keeps it, and each proxy a copy.

A *content* is what a request asks for. It is identified by its fingerprint, so that copies of a request count as one. A
*crash record* says that a content was a suspect in one crash. A content is *convicted* when its records prove that it
crashes engines, and *acquitted* when it has since run without harm. `app/proxy/pipeline/quarantine.py` acts on these
records.
"""

import asyncio
import time
from collections.abc import Iterable, Sequence
from weakref import WeakValueDictionary

from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import Caller, until_closed

EXPIRY_S = 3600.0  # a content's records expire this long after its latest crash
CONTENTS_KEPT = 4096
_RECORDS_KEPT = 8  # for each content
# How far apart two crashes may be and count as the same place; an engine may be a step or two ahead of its outputs.
_SAME_PLACE_TOKENS = 2


def conviction(crash_records: Sequence[m.CrashRecord]) -> Sequence[m.CrashRecord]:
    """Returns the records that convict a content, or an empty list. `crash_records` must be oldest first.

    One crash proves nothing, since devices fail too. A later crash convicts the content if it was the only suspect, and
    if one of these holds: an earlier crash came at the same place in its output, or it was also the only suspect in two
    earlier crashes.
    """
    for index, last in enumerate(crash_records):
        earlier = crash_records[:index]
        same_place = [record for record in earlier if _at_same_place(record, last)]
        alone = [record for record in earlier if record.alone]
        if last.alone and (same_place or len(alone) > 1):
            return [*(same_place or alone), last]
    return []


def _at_same_place(one: m.CrashRecord, other: m.CrashRecord) -> bool:
    """Whether two crashes came equally far into the client's answer, or equally far into their jobs."""
    return abs(one.sent - other.sent) <= _SAME_PLACE_TOKENS or abs(one.outputs - other.outputs) <= _SAME_PLACE_TOKENS


class CrashRecords:
    """Crash records by fingerprint. They are bounded in number, and they expire."""

    def __init__(self) -> None:
        self._crash_records: dict[str, tuple[m.CrashRecord, ...]] = {}  # ordered by the latest update
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def of(self, fingerprint: str) -> tuple[m.CrashRecord, ...]:
        """Returns a content's crash records, oldest first. Forgets them if they have expired."""
        if (records := self._crash_records.get(fingerprint, ())) and records[-1].at + EXPIRY_S < time.time():
            del self._crash_records[fingerprint]
            return ()
        return records

    def copy(self, fingerprints: Iterable[str] | None = None) -> m.CrashesRecorded:
        """Returns a message with the records of these contents, or of all contents.

        A content that has no records is listed as acquitted.
        """
        known = {key: self.of(key) for key in list(self._crash_records if fingerprints is None else fingerprints)}
        acquitted = tuple(key for key, records in known.items() if not records)
        return m.CrashesRecorded({key: records for key, records in known.items() if records}, acquitted)

    def update(self, news: m.CrashesRecorded) -> None:
        """Merges in new records and acquittals. Records may come twice and in any order. A conviction never changes."""
        for fingerprint in news.acquitted:
            if not conviction(self.of(fingerprint)):
                self._crash_records.pop(fingerprint, None)
        for fingerprint, crash_records in news.crash_records.items():
            if not conviction(known := self.of(fingerprint)):
                self._crash_records.pop(fingerprint, None)
                by_crash = {record.worker: record for record in (*crash_records, *known)}  # a worker crashes only once
                self._crash_records[fingerprint] = tuple(sorted(by_crash.values(), key=lambda c: c.at))[-_RECORDS_KEPT:]
        # Evict the oldest suspects first, and the convicted last.
        if (excess := len(self._crash_records) - CONTENTS_KEPT) > 0:
            for fingerprint in sorted(self._crash_records, key=lambda key: bool(conviction(self._crash_records[key])))[
                :excess
            ]:
                del self._crash_records[fingerprint]

    def turn(self, fingerprint: str) -> asyncio.Lock:
        """The lock to hold while a suspect runs, since copies that ran together could each crash an engine."""
        return self._turns.setdefault(fingerprint, asyncio.Lock())


class FleetCrashRecords(CrashRecords):
    """The fleet's copy, which passes each proxy's updates on to all proxies. After a restart, the proxies refill it."""

    def __init__(self) -> None:
        super().__init__()
        self._followers: set[Caller] = set()

    async def handle(self, message: m.CrashesRecorded | m.FollowCrashRecords | m.Try, caller: Caller) -> None:
        match message:
            case m.CrashesRecorded():
                self.update(message)
                news = self.copy([*message.crash_records, *message.acquitted])
                for follower in self._followers:
                    follower.reply(news)
            case m.FollowCrashRecords():
                self._followers.add(caller)
                try:
                    caller.reply(self.copy())
                    await until_closed()
                finally:
                    self._followers.remove(caller)
            case m.Try(fingerprint=fingerprint):
                async with self.turn(fingerprint):
                    caller.reply(m.YourTurn())
                    await until_closed()
