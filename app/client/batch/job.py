"""`epd batch`: sends the requests that have no result yet, and appends each result as it comes."""

import asyncio
import json
import sys
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ray_epd.app.client.batch import output, records, routes
from ray_epd.app.client.batch.checklist import Checklist
from ray_epd.app.client.batch.inputs import BatchError, BatchRequest, Input
from ray_epd.app.client.client import Client, connections, ends_a_job
from ray_epd.app.client.completions import Completions
from ray_epd.app.client.connection import Channel, Reply, post, refusal
from ray_epd.app.client.flow import Flow

_FAILURES_SHOWN = 10


def run(source: Input, path: Path, client: Client, flow: Flow, *, priority: int, retry_failed: bool) -> bool:
    """Runs the job and returns whether every request has an answer. Raises BatchError if it cannot go on."""
    results = output.ResultFile(path)
    try:
        if path.exists() and path.samefile(source.path):
            raise BatchError("INPUT and OUTPUT are the same")
        checklist = Checklist(source)
        if others := source.passed_over:
            _say(f"Passing over {others.total():,} files that are no images: {_plain(', '.join(sorted(others)))}")
        with results.opened(checklist, retry_failed=retry_failed):
            before, began = results.counts.total(), time.monotonic()
            try:
                _send(checklist, results, client, flow, priority)
            finally:
                _say(_summary(results, len(checklist), before, time.monotonic() - began))
    except OSError as error:
        raise BatchError(f"{error.filename or path}: {error.strerror}") from None
    return results.counts["answered"] == len(checklist)


def _send(checklist: Checklist, results: output.ResultFile, client: Client, flow: Flow, priority: int) -> None:
    async def ask(channel: Channel, entry: BatchRequest) -> dict[str, Any]:
        try:
            return records.result(entry, await _reply_to(entry, channel, flow, priority), checklist.input_id)
        except Exception as error:
            if ends_a_job(error):
                raise
            return records.result(entry, error, checklist.input_id)

    @asynccontextmanager
    async def connected() -> AsyncIterator[Callable[[BatchRequest], Awaitable[dict[str, Any]]]]:
        async with connections(client) as channel:
            yield partial(ask, channel)

    shown = 0
    with (
        _progress(len(checklist), results, flow) as bar,
        closing(Completions(checklist.missing(), connected, flow)) as ended,
    ):
        for _, record in ended:
            if isinstance(record, Exception):
                raise BatchError(str(record))
            results.append(record)
            bar.update()
            if record["error"] and (shown := shown + 1) <= _FAILURES_SHOWN:
                _say(f"Failed: {_plain(record['error']['message'])}")


async def _reply_to(entry: BatchRequest, channel: Channel, flow: Flow, priority: int) -> Reply:
    """Sends one request, with retries, and returns the server's reply, which may be an error.

    Raises if the request cannot be sent, if no reply comes, or if the server refuses the key.
    """
    if entry.mistake:
        raise ValueError(entry.mistake)
    body = await asyncio.to_thread(entry.body) if callable(entry.body) else entry.body
    body = routes.with_defaults(entry.path, body, {"priority": priority})
    data = json.dumps(body).encode()
    reply = await flow.persist(partial(post, channel, entry.path, data, routes.headers(body)), len(data))
    if reply.status != HTTPStatus.OK and ends_a_job(error := refusal(reply.status, reply.body)):
        raise error
    return reply


@contextmanager
def _progress(total: int, results: output.ResultFile, flow: Flow) -> Iterator["tqdm[Any]"]:
    """Shows a progress bar, which a thread refreshes even while no result arrives.

    If stderr is not a terminal, the bar is printed only every 30 s.
    """
    ended, period_s = threading.Event(), 0.5 if sys.stderr.isatty() else 30.0

    def refresh() -> None:
        shown = ""
        while not ended.wait(0.5):
            note = f"waiting: {flow.trouble:.120}" if flow.trouble else f"{results.counts['failed']:,} failed"
            bar.set_postfix_str(note, refresh=period_s < 1 or (bool(flow.trouble) and note != shown))
            shown = note if flow.trouble else shown

    with tqdm(
        total=total, initial=results.counts.total(), unit="request", mininterval=period_s, maxinterval=60, smoothing=0
    ) as bar:
        threading.Thread(target=refresh, daemon=True).start()
        try:
            yield bar
        finally:
            ended.set()


def _summary(results: output.ResultFile, total: int, before: int, seconds: float) -> str:
    answered, failed = results.counts["answered"], results.counts["failed"]
    done, left = answered + failed - before, total - answered - failed
    return (
        f"{answered:,} of {total:,} answered and {failed:,} failed, in {results.path}. "
        f"This run did {done:,} in {tqdm.format_interval(seconds)}, {done / seconds:,.1f} a second."
        + (f" {left:,} are left; the same command goes on with them." if left else "")
        + (" --retry-failed repeats the failed ones." if failed else "")
    )


def _plain(text: str) -> str:
    """Escapes control characters, so that a file name cannot inject escape sequences into the terminal."""
    return text.encode("unicode_escape").decode()


def _say(text: str) -> None:
    tqdm.write(text, file=sys.stderr)
