"""One line of the output file of `epd batch`, in OpenAI's batch output format.

A line's `id` holds the format's version and the request's digest, so a line from another input can be recognized. A
failure also stores the digest of the input's path. That still ties the line to its input after the user has fixed the
request, which changes the request's digest.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import Any, NamedTuple

from ray_epd.app.client.batch.inputs import BatchRequest
from ray_epd.app.client.connection import Reply, RequestError, refusal

VERSIONS = (1, 2)  # new lines use the last version; `format_1.py` says how the first differs
_ID = re.compile(r"batch_req_v(\d{1,9})_([0-9a-f]{16})")


class Stored(NamedTuple):
    """The fields of a stored line that a resuming job needs."""

    custom_id: str
    version: int | None  # None if another program wrote it
    digest: int | None
    has_failed: bool
    input_id: object  # the digest of INPUT's path, which only failures store
    was_sent: bool


def result(entry: BatchRequest, outcome: Reply | Exception, input_id: str) -> dict[str, Any]:
    response, code, problem = None, "request_failed", None
    if isinstance(outcome, Exception):
        code, problem = code if isinstance(outcome, RequestError) else "invalid_request", str(outcome)
    else:
        body, request_id = _json_object(outcome.body), outcome.request_id
        if body is not None and outcome.status == HTTPStatus.OK:
            request_id = body.get("id", request_id)  # the id under which the server keeps the trace
        else:
            problem = str(refusal(outcome.status, outcome.body))
        if body is None:
            body = {"error": {"message": outcome.body.decode(errors="replace")}}
        response = {"status_code": outcome.status, "request_id": request_id, "body": body}
    error = None if problem is None else {"code": code, "message": f"{entry.place}: {problem}", "input": input_id}
    return {"id": _id(VERSIONS[-1], entry.digest), "custom_id": entry.custom_id, "response": response, "error": error}


def _json_object(data: bytes) -> dict[str, Any] | None:
    with suppress(ValueError):
        if isinstance(value := json.loads(data), dict):
            return value
    return None


def encode(record: Mapping[str, Any]) -> bytes:
    return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def decode(line: bytes) -> Stored | None:
    """Parses a line. Returns None for a truncated last line, and raises ValueError if the line is not a result."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        goes_on = isinstance(error, json.JSONDecodeError) and error.msg == "Extra data" and not line.endswith(b"\0")
        if line.endswith(b"\n") or goes_on or not b'{"'.startswith(_written(line)[:2]):
            raise ValueError("is not JSON") from None
        return None
    if not (isinstance(record, dict) and isinstance(record.get("custom_id"), str) and "response" in record):
        raise ValueError("is not a result")
    stamp, response, failure = _ID.fullmatch(str(record.get("id"))), record["response"], record.get("error")
    version, digest = (int(stamp[1]), int(stamp[2], 16)) if stamp else (None, None)
    if version not in (None, *VERSIONS):
        raise ValueError(f"is in format {version}, which needs a later ray-epd")
    has_answer = isinstance(response, dict) and response.get("status_code") == HTTPStatus.OK
    input_id, code = (failure.get("input"), failure.get("code")) if isinstance(failure, dict) else (None, None)
    has_failed = bool(failure) or not has_answer
    return Stored(record["custom_id"], version, digest, has_failed, input_id, was_sent=code != "invalid_request")


def is_start_of_result(cut: bytes, version: int, digest: int) -> bool:
    """Returns whether the truncated line `cut` starts like the result of the request with this digest."""
    start, written = f'{{"id": "{_id(version, digest)}", "custom_id": '.encode(), _written(cut[:100])
    return bool(written) and start.startswith(written[: len(start)])


def _id(version: int, digest: int) -> str:
    return f"batch_req_v{version}_{digest:016x}"


def _written(cut: bytes) -> bytes:
    """Strips trailing zero bytes, which a file may have in place of its last bytes after a power failure."""
    return cut.rstrip(b"\0")
