"""A trial: a timed read between two workers over both Mooncake and p2p, whose result helps to choose the transport.

It runs before the workers' engines start. Each end runs in its own process (`trial_process.py`), since only exiting
releases a CUDA context or a failed Mooncake engine. That process exits when its stdin closes, so it does not outlive
its worker.
"""

import asyncio
import sys
from contextlib import suppress
from typing import NamedTuple, TypeVar

import msgspec

from ray_epd.connectors.layout.copies import TransferError

_T = TypeVar("_T")
_LIMIT_S = 120.0  # the timeout for each answer of the process


class TrialSource(NamedTuple):
    """Where the other end can read from."""

    mooncake: str  # the transport's endpoint
    p2p: str
    address: int


class TimedRead(NamedTuple):
    seconds: float = 0.0  # seconds per byte
    error: str | None = None


class Trial:
    """One end of a trial. `open` both ends, have one `read` the other's source, and `close` both."""

    _process: asyncio.subprocess.Process | None = None

    async def open(self, host: str, device: str, protocol: str) -> TrialSource:
        """Starts this end's process, and returns where to read from. Raises TransferError if a transport fails."""
        await self.close()
        pipe, module = asyncio.subprocess.PIPE, "ray_epd.connectors.transports.trial_process"
        self._process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", module, host, device, protocol, stdin=pipe, stdout=pipe
        )
        return await self._answer(TrialSource)

    async def read(self, source: TrialSource) -> tuple[TimedRead, TimedRead]:
        """Times a read from `source`, and returns the results for Mooncake and for p2p, in that order."""
        assert self._process and self._process.stdin
        self._process.stdin.write(msgspec.json.encode(source) + b"\n")
        readings = []
        for _ in range(2):
            try:
                readings.append(await self._answer(TimedRead))
            except TransferError as error:
                readings.append(TimedRead(error=str(error)))
        return readings[0], readings[1]

    async def close(self) -> None:
        """Kills the process, and returns when its device memory is free again."""
        process, self._process = self._process, None
        if process:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def _answer(self, kind: type[_T]) -> _T:
        if not (self._process and self._process.stdout):
            raise TransferError("the trial has ended")
        try:
            line = await asyncio.wait_for(self._process.stdout.readline(), _LIMIT_S)
        except TimeoutError:
            await self.close()
            raise TransferError(f"the trial took more than {_LIMIT_S:g} s") from None
        if not line:
            raise TransferError("the trial's process has ended; the worker's log says why")
        return msgspec.json.decode(line, type=kind)
