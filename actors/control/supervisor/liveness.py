"""Detects dead and hung processes, without mistaking a broken link or a stall of our own for one."""

import asyncio
from contextlib import closing, suppress

from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import CALL_TIMEOUT_S, CallError, LinkError, dial

SILENT = f"it has not answered for {CALL_TIMEOUT_S:g} s"
_PERIOD_S = 1.0
_TRIES = 3  # the peer is dead after this many links in a row fail before their first answer
_RETRY_S = 0.05


async def until_dead(address: m.Address, *, reports_crashes: bool = False) -> str | None:
    """Returns once the process has died or stopped answering, with the cause if that is known here.

    A stall of our own is not mistaken for a death: the links have no heartbeat (`watched=False`), so the peer keeps
    them open, and a call's timeout counts only the seconds in which this process ran. With `reports_crashes`, the peer
    is a worker, which reports its engine's crash before it exits.
    """
    failures = 0
    while failures < _TRIES:
        try:
            with closing(await dial(address, watched=False)) as link:
                crash_report = link.open(m.AwaitDeath()) if reports_crashes else None
                try:
                    while True:
                        await link.call(m.GetStatus())
                        failures = 0
                        with suppress(TimeoutError):
                            async with asyncio.timeout(_PERIOD_S):
                                await link.closed.wait()
                except LinkError:
                    if crash_report and isinstance(crash := await crash_report.next(), m.Crashed):
                        return crash.cause
                    raise
        except LinkError:
            failures += 1
            await asyncio.sleep(_RETRY_S)
        except CallError:
            return SILENT
    return None


async def answers(address: m.Address) -> bool:
    with suppress(CallError), closing(await dial(address, watched=False)) as link:
        return await link.call(m.GetStatus()) is not None
    return False
