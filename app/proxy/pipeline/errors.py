"""The pipeline's errors. Some end only one attempt, which is retried, and some end the whole request."""

from collections.abc import Iterator
from contextlib import contextmanager

from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import CallError


class UnservableError(Exception):
    """The request was given up. The message is for the client."""


class WorkerError(Exception):
    """An attempt has failed on this worker."""

    def __init__(self, worker: m.Member, cause: CallError) -> None:
        self.worker, self.cause = worker, cause


class PixelsNeededError(Exception):
    """An attempt omitted the pixels of a cached prefix, but the prefix has been evicted. No worker is at fault."""


class FileError(Exception):
    """A worker could not make fitting pixels of a media file. Another attempt would fail in the same way."""

    def __init__(self, failure: m.NotPreprocessed) -> None:
        self.failure = failure


def check_files(reply: m.Message | None) -> m.Message | None:
    """Returns a job's reply, unless it says that one of the job's files is of no use."""
    if isinstance(reply, m.NotPreprocessed):
        raise FileError(reply)
    return reply


@contextmanager
def blaming(worker: m.Member) -> Iterator[None]:
    """Turns a failed call within the block into a failure of that worker."""
    try:
        yield
    except CallError as error:
        raise WorkerError(worker, error) from None
