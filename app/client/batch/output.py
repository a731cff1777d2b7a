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
    """What `ResultFile._read` found in the file. Lines are identified by their number."""

    is_ours: bool = False  # whether any line belongs to this input
    has_format_1: bool = False
    failures: dict[int, str] = field(default_factory=dict)  # line -> `custom_id`, for failures of unchanged requests
    unwanted: set[int] = field(default_factory=set)
    cut_bytes: int = 0  # the length of a truncated last line
    lacks_line_end: bool = False


class ResultFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.counts = Counter(answered=0, failed=0)  # how many results the file holds

    @contextmanager
    def opened(self, checklist: Checklist, *, retry_failed: bool) -> Iterator[None]:
        """Locks the file, marks its results as done in the checklist, and repairs a truncated last line.

        Raises BatchError, and changes nothing, if the file belongs to another input or another job is writing it.
        """
        self._file = self._locked(self.path)
        try:
            if self.path.is_file():
                self._resume(checklist, retry_failed)
            yield
        finally:
            with suppress(OSError):  # a pipe does not support fsync
                os.fsync(self._file.fileno())
            self._file.close()

    def append(self, record: Mapping[str, Any]) -> None:
        """Writes one result without buffering, so that killing the job loses at most this result."""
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
        # Failures are marked last, so that a request's answer always wins over its failure.
        for number, custom_id in found.failures.items():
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
        """Scans the file and marks its answers in the checklist, without writing.

        Raises BatchError unless the file is blank or belongs to this input.
        """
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
                    raise self._wrong_file_error(f"line {number} {error}") from None
                if stored:
                    self._classify(stored, number, checklist, found)
                else:
                    found.cut_bytes, found.is_ours = len(line), found.is_ours or _starts_a_result(line, checklist)
        if not (is_blank or found.is_ours):
            raise self._wrong_file_error("no line in it is the result of one of these requests")
        return found

    def _classify(self, stored: records.Stored, number: int, checklist: Checklist, found: _Contents) -> None:
        """Counts a stored result as an answer, a failure, or a line to drop.

        A failure is dropped once its request has been changed or removed. An answer is dropped only if it is a
        duplicate; one that matches no current request raises BatchError.
        """
        custom_id = stored.custom_id
        wanted = checklist.digest_of(custom_id, stored.version or records.VERSIONS[-1])
        if wanted is None and not (stored.has_failed and stored.version):
            raise self._wrong_file_error(f"line {number} has the custom_id {custom_id!r}, which the input lacks")
        # An input line that was too malformed to send, such as a header, may occur in two different inputs. So its
        # result does not prove that this file belongs to this input. We accept it as proof only in format 1, which
        # stores no `input_id`.
        is_same_request = stored.digest == wanted and (stored.was_sent or stored.version == 1)
        found.is_ours |= wanted is not None and (is_same_request or stored.input_id == checklist.input_id)
        found.has_format_1 |= stored.version == 1
        is_outdated = stored.digest not in (None, wanted)
        if is_outdated and not stored.has_failed:
            reason = f"line {number} answers another request, prompt or image for {custom_id!r}"
            raise self._wrong_file_error(reason, ", or delete that line to have it answered anew")
        if stored.has_failed and not is_outdated:
            found.failures[number] = custom_id
        elif not is_outdated and checklist.tick(custom_id):
            self.counts["answered"] += 1
        else:
            found.unwanted.add(number)

    def _wrong_file_error(self, reason: str, or_else: str = "") -> BatchError:
        return BatchError(
            f"{self.path} is not this input's output, and is left as it is: {reason}. Name another file{or_else}"
        )

    def _rewrite_without(self, unwanted: Collection[int]) -> None:
        """Rewrites the file without these lines. A copy is written first, and replaces the file only when complete."""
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
