"""Finds out why an engine has failed, from its processes' exit codes and from its log.

The log is the only way to an exception that was raised in one of vLLM's processes. Their client learns only that the
engine is dead, and raises an error that says "see above".
"""

import re
import signal
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ray_epd.configs.plain_text import plain, without_colour
from ray_epd.connectors.rpc.error_chain import root_cause_first

_LOGS = (Path("/proc/self/fd/1"), Path("/proc/self/fd/2"))  # an engine shares its worker's log files
_TAIL_BYTES = 1 << 20
# The signals that a process's own faults raise. Any other signal was sent from outside.
_FAULTS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP)
_RANK_DIED = re.compile(r"died unexpectedly(?: \(exit code: (-?\d+)\))?|Actor(?:Died|Unavailable)Error")
_EXCEPTION_TYPE = re.compile(r"\b(\w+(?:Error|Exception))(?::|$)", re.MULTILINE)
_ERROR_LINE = re.compile(r"\b\w+Error: .+")
_COLLECTIVE_FAILED = re.compile(r"Dist(Backend|Network|Store)Error|gloo/transport|NCCL|HCCL|DeepEP")
# A rank's own fault on its device often surfaces in its next collective.
_OWN_FAULT = re.compile(r"cuda (error|failure)|illegal|out of memory|aicore|device-side", re.IGNORECASE)
_SEE_ABOVE = "initialization failed"  # marks those of vLLM's errors that only point to another process's error


class EngineLog:
    """Reads what the engine's processes log from now on.

    Use it only at start-up. Later errors may quote a user's request.
    """

    def __init__(self) -> None:
        self._starts = {path: path.stat().st_size for path in _LOGS if path.is_file()}

    def first_error(self) -> str | None:
        """The first line like "ValueError: ...". Read from the log, since vLLM passes no exception to its client."""
        logged = b"".join(path.read_bytes()[start:] for path, start in self._starts.items())
        errors: list[str] = _ERROR_LINE.findall(without_colour(logged.decode(errors="replace")))
        return next((plain(error) for error in errors if _SEE_ABOVE not in error), None)


def root_cause(error: BaseException) -> str | None:
    """Returns the earliest informative exception in the chain of `error`, in the format of `EngineLog.first_error`."""
    for kind, message in root_cause_first(error):
        line = _ERROR_LINE.match(f"{kind}: {plain(message)}")
        if line and _SEE_ABOVE not in line[0]:
            return line[0]
    return None


class FailureDiagnosis:
    """Decides whether a serving engine failed by itself, so that a request may be to blame, or was killed."""

    def __init__(self, manager: Any) -> None:
        """Takes vLLM's manager of an engine's processes, once they have started."""
        self._manager = manager
        self._ranks = [process for process in psutil.Process().children(recursive=True) if _is_rank(process)]

    def cause(self) -> str | None:
        """Returns `cause_of_death` for this engine.

        Call it as soon as the engine has failed. vLLM soon ends the ranks itself, and they would then seem to have been
        killed from outside.
        """
        lost_rank = not all(map(_is_alive, self._ranks))
        return cause_of_death([core.exitcode for core in self._manager.processes], lost_rank, _log_tail())

    def failed_in_a_collective(self) -> bool:
        return waited_in_vain(_log_tail())


def waited_in_vain(log: str) -> bool:
    """Whether the log's last error says that a collective has failed because of another rank."""
    return any(
        _COLLECTIVE_FAILED.search(line) and not _OWN_FAULT.search(line) for line in _ERROR_LINE.findall(log)[-1:]
    )


def cause_of_death(exit_codes: Sequence[int | None], lost_rank: bool, log: str) -> str | None:
    """Names the signal, exception type or exit code with which an engine failed. None if it was killed or told to end.

    The result never quotes an exception's message, which may hold parts of a request. `exit_codes` are those of the
    engine cores: -N after signal N, and None for a core that has raised but not exited yet. The type of its exception,
    and the exit code of a rank, come from `log`, since vLLM passes neither to its client.
    """
    codes = [code for code in exit_codes if code is not None]
    if rank_died := _RANK_DIED.search(log):  # the core raises no matter how the rank ended, so use the rank's exit code
        codes = [int(rank_died[1] or 0)]
    elif lost_rank:
        return None
    ended_from_outside = any(code <= 0 and -code not in _FAULTS for code in codes)
    if ended_from_outside:
        return None
    if faults := [signal.Signals(-code).name for code in codes if code < 0]:
        return faults[0]
    if raised := _EXCEPTION_TYPE.search(log.partition("EngineCore encountered a fatal error")[2]):
        return raised[1]
    return f"exit code {codes[0]}" if codes else "an exception"


def _is_rank(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return "::Worker" in " ".join(process.cmdline())
    return False


def _is_alive(process: psutil.Process) -> bool:
    """False also for a process that is exiting, which loses its command line before it becomes a zombie."""
    with suppress(psutil.Error):
        return bool(process.is_running() and process.cmdline())
    return False


def _log_tail() -> str:
    tails = []
    for path in filter(Path.is_file, _LOGS):
        with suppress(OSError), path.open("rb") as log:
            log.seek(max(0, path.stat().st_size - _TAIL_BYTES))
            tails.append(log.read().decode(errors="replace"))
    return without_colour("\n".join(tails))
