"""A job's results, in OpenAI's batch output format. The file is also the job's only record of what is done.

A result's `id` has the format's version and the digest of its request, which shows a file that is another input's.
"""

import fcntl
import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Any

from ray_epd.app.batch.checklist import Checklist
from ray_epd.app.batch.inputs import BatchError, BatchRequest
from ray_epd.app.driver.connection import RequestError

_ID = re.compile(r"batch_req_v1_([0-9a-f]{16})")


def result(entry: BatchRequest, outcome: Mapping[str, Any] | Exception) -> dict[str, Any]:
    response, error = None, None
    if not isinstance(outcome, Exception):
        response = {"status_code": 200, "request_id": outcome.get("id", ""), "body": outcome}
    elif isinstance(outcome, RequestError):
        error = {"code": "request_failed", "message": f"{entry.place}: {outcome}"}
        if outcome.status:
            response = {"status_code": outcome.status, "request_id": "", "body": {"error": {"message": str(outcome)}}}
    else:
        error = {"code": "invalid_request", "message": f"{entry.place}: {outcome}"}
    return {
        "id": f"batch_req_v1_{entry.digest:016x}",
        "custom_id": entry.custom_id,
        "response": response,
        "error": error,
    }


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
        line = json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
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
        unwanted, whole, is_ended = set[int](), 0, True
        with self.path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    try:
                        record = json.loads(line)
                    except ValueError:
                        if line.endswith(b"\n") or line[:2] not in (b"{", b'{"', b"\0\0"):
                            raise self._foreign(f"line {number} is not JSON") from None
                        self._file.truncate(whole)  # it is the last, and was cut off
                        break
                    if not self._keeps(record, number, checklist, retry_failed):
                        unwanted.add(number)
                whole, is_ended = whole + len(line), line.endswith(b"\n")
        if not is_ended:
            self._file.write(b"\n")
        if unwanted:
            self._rewrite_without(unwanted)

    def _keeps(self, record: Any, number: int, checklist: Checklist, retry_failed: bool) -> bool:
        """A failure is dropped when its request was mended or removed. An answer only if it is a repeat."""
        if not (isinstance(record, dict) and isinstance(record.get("custom_id"), str) and "response" in record):
            raise self._foreign(f"line {number} is not a result")
        custom_id, error, stamp = record["custom_id"], record.get("error"), _ID.fullmatch(str(record.get("id")))
        wanted, has_failed = checklist.digest_of(custom_id), bool(error) or not record["response"]
        if wanted is None and not (has_failed and stamp):
            raise self._foreign(f"line {number} has the custom_id {custom_id!r}, which the input lacks")
        is_outdated = wanted is None or (stamp is not None and int(stamp[1], 16) != wanted)
        if is_outdated and not has_failed:
            raise self._foreign(f"line {number} answers another request, prompt or picture for {custom_id!r}")
        if is_outdated or (has_failed and retry_failed) or not checklist.tick(custom_id):
            return False
        self.counts["failed" if has_failed else "answered"] += 1
        return True

    def _foreign(self, reason: str) -> BatchError:
        return BatchError(f"{self.path} is not this input's output, and is left as it is: {reason}. Name another file")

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
