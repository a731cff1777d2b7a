"""A job's file of results, which is also its record of what is done. `records.py` has the format of a line."""

import fcntl
import os
import shutil
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path
from typing import Any

from ray_epd.app.client.batch import format_1, records
from ray_epd.app.client.batch.checklist import Checklist
from ray_epd.app.client.batch.inputs import BatchError, ImageFolder


@dataclass
class _Contents:
    """What a reading of the file has found. Lines are given by their number."""

    is_ours: bool = False  # whether any line belongs to this input
    has_format_1: bool = False
    failures: dict[int, str] = field(default_factory=dict)  # the `custom_id` of each whose request is unchanged
    unwanted: set[int] = field(default_factory=set)
    cut_bytes: int = 0  # of a last line that was cut off
    lacks_line_end: bool = False


class ResultFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.counts = Counter(answered=0, failed=0)  # of the results in it

    @contextmanager
    def opened(self, checklist: Checklist, *, retry_failed: bool) -> Iterator[None]:
        """Ticks the file's results in the checklist, and mends a last line that was cut off.

        Raises BatchError, and changes nothing, if the file is not this input's or another job is writing it.
        """
        self._file = self._locked(self.path)
        try:
            if self.path.is_file():
                self._resume(checklist, retry_failed)
            yield
        finally:
            with suppress(OSError):  # a pipe has no such thing
                os.fsync(self._file.fileno())
            self._file.close()

    def append(self, record: Mapping[str, Any]) -> None:
        """Nothing is buffered, so a kill loses no result but this one."""
        line = records.encode(record)
        try:
            while line:
                line = line[self._file.write(line) :]
        except OSError as error:
            raise BatchError(f"cannot write {self.path}: {error.strerror}") from None
        self.counts["failed" if record["error"] else "answered"] += 1

    def _locked(self, path: Path) -> FileIO:
        file = FileIO(path, "a")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise BatchError(f"another job is writing {self.path}") from None
        return file

    def _resume(self, checklist: Checklist, retry_failed: bool) -> None:
        checklist.compare_with(format_1.noted_digests(self.path))
        found = self._read(checklist)
        for number, custom_id in found.failures.items():  # after all answers, so that none gives way to a failure
            if retry_failed or not checklist.tick(custom_id):
                found.unwanted.add(number)
            else:
                self.counts["failed"] += 1
        if found.cut_bytes:
            self._file.truncate(self.path.stat().st_size - found.cut_bytes)
        elif found.lacks_line_end:
            self._file.write(b"\n")
        if found.unwanted:
            self._rewrite_without(found.unwanted)
        if found.has_format_1 and isinstance(checklist.source, ImageFolder):
            format_1.note_digests(self.path, checklist.digests)

    def _read(self, checklist: Checklist) -> _Contents:
        """Ticks the answers, and writes nothing. Raises BatchError unless the file is blank or this input's."""
        found, is_blank = _Contents(), True
        with self.path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                found.lacks_line_end = not line.endswith(b"\n")
                if not line.strip():
                    continue
                is_blank = False
                try:
                    stored = records.decode(line)
                except ValueError as error:
                    raise self._foreign(f"line {number} {error}") from None
                if stored:
                    self._judge(stored, number, checklist, found)
                else:
                    found.cut_bytes, found.is_ours = len(line), found.is_ours or _starts_a_result(line, checklist)
        if not (is_blank or found.is_ours):
            raise self._foreign("no line in it is the result of one of these requests")
        return found

    def _judge(self, stored: records.Stored, number: int, checklist: Checklist, found: _Contents) -> None:
        """A failure is unwanted once its request has been mended or removed, and an answer only if it is a repeat."""
        custom_id = stored.custom_id
        wanted = checklist.digest_of(custom_id, stored.version or records.VERSIONS[-1])
        if wanted is None and not (stored.has_failed and stored.version):
            raise self._foreign(f"line {number} has the custom_id {custom_id!r}, which the input lacks")
        # Two inputs may share a line that is no request, such as a header. Format 1 has nothing else to tell them by.
        is_same_request = stored.digest == wanted and (stored.was_sent or stored.version == 1)
        found.is_ours |= wanted is not None and (is_same_request or stored.input_id == checklist.input_id)
        found.has_format_1 |= stored.version == 1
        is_outdated = stored.digest not in (None, wanted)
        if is_outdated and not stored.has_failed:
            reason = f"line {number} answers another request, prompt or image for {custom_id!r}"
            raise self._foreign(reason, ", or delete that line to have it answered anew")
        if stored.has_failed and not is_outdated:
            found.failures[number] = custom_id
        elif not is_outdated and checklist.tick(custom_id):
            self.counts["answered"] += 1
        else:
            found.unwanted.add(number)

    def _foreign(self, reason: str, or_else: str = "") -> BatchError:
        return BatchError(
            f"{self.path} is not this input's output, and is left as it is: {reason}. Name another file{or_else}"
        )

    def _rewrite_without(self, unwanted: Collection[int]) -> None:
        """The copy takes the file's place only when it is whole."""
        target = self.path.resolve()
        copy = target.with_name(f".{target.name}.partial")
        try:
            with target.open("rb") as lines, copy.open("wb") as kept:
                kept.writelines(line for number, line in enumerate(lines, 1) if number not in unwanted)
                kept.flush()
                os.fsync(kept.fileno())
            shutil.copymode(target, copy)
            with self._file:
                self._file = self._locked(copy)
                copy.replace(target)
        finally:
            copy.unlink(missing_ok=True)


def _starts_a_result(cut: bytes, checklist: Checklist) -> bool:
    return any(
        records.is_start_of_result(cut, version, int(digest))
        for digests in checklist.digests
        for version, digest in zip(records.VERSIONS, digests, strict=True)
    )
