"""Tells an engine that failed by itself from one that was killed, which is no request's doing."""

import re
import signal
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

LOGS = (Path("/proc/self/fd/1"), Path("/proc/self/fd/2"))  # an engine shares its worker's log files
_TAIL_BYTES = 1 << 20
_FAULTS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP)
_RANK_DIED = re.compile(r"died unexpectedly(?: \(exit code: (-?\d+)\))?|Actor(?:Died|Unavailable)Error")
_EXCEPTION = re.compile(r"\b(\w+(?:Error|Exception))(?::|$)", re.MULTILINE)


class Autopsy:
    def __init__(self, manager: Any) -> None:
        """Takes vLLM's manager of an engine's processes, once they have started."""
        self._manager = manager
        self._ranks = [process for process in psutil.Process().children(recursive=True) if _is_rank(process)]

    def cause(self) -> str | None:
        """Call as soon as the engine has failed, before it takes its ranks down. None if it was killed."""
        lost_rank = not all(map(_is_alive, self._ranks))
        cores = getattr(self._manager, "processes", ())
        # When one engine of a data-parallel group ends, vLLM ends the others.
        cores = [core for core in cores if core.name == self._manager.failed_proc_name] or cores
        return cause_of_death([core.exitcode for core in cores], lost_rank, _log_tail())


def cause_of_death(exit_codes: Sequence[int | None], lost_rank: bool, log: str) -> str | None:
    """A few words that hold nothing of any request. An engine that has raised may still be running, with no code."""
    codes = [code for code in exit_codes if code is not None]
    if died := _RANK_DIED.search(log):  # the engine then raises, whatever has happened to the rank
        codes = [int(died[1] or 0)]
    elif lost_rank:
        return None
    if any(code <= 0 and -code not in _FAULTS for code in codes):
        return None
    if faults := [signal.Signals(-code).name for code in codes if code < 0]:
        return faults[0]
    raised = _EXCEPTION.findall(log.partition("EngineCore encountered a fatal error")[2])
    return str(raised[0]) if raised else f"exit code {codes[0]}" if codes else "an exception"


def _is_rank(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return "::Worker" in " ".join(process.cmdline())
    return False


def _is_alive(process: psutil.Process) -> bool:
    """A process that is exiting has lost its command line before it becomes a zombie."""
    with suppress(psutil.Error):
        return bool(process.is_running() and process.cmdline())
    return False


def _log_tail() -> str:
    tails = []
    for path in filter(Path.is_file, LOGS):
        with suppress(OSError), path.open("rb") as log:
            log.seek(max(0, path.stat().st_size - _TAIL_BYTES))
            tails.append(log.read().decode(errors="replace"))
    return "\n".join(tails)
