"""What tests do to a simulated application."""

import asyncio
import json
from copy import deepcopy
from itertools import count

from ray_epd.actors.control.serve_sync import args_of
from ray_epd.connectors import messages as m

THREE_ROLES = {role: {"replicas": 1, "engine": {}} for role in ("encoder", "prefill", "decode")}
_requests = count()


def status(operations):
    return operations.serve.proxies.running()[0].membership.members


def changed(operations, **changes):
    return deepcopy(dict(args_of(operations.serve.entry))) | changes


async def apply(operations, *, dry_run=False, **changes):
    entry = json.dumps({"args": changed(operations, **changes)}).encode()
    return await operations.tell_fleet(m.Apply(entry, dry_run, str(next(_requests))))


async def roll_back(operations):
    return await operations.tell_fleet(m.Rollback(False, str(next(_requests))))


async def until(condition, within=300):
    async with asyncio.timeout(within):
        while not (result := condition()):
            await asyncio.sleep(0.1)
    return result


async def outcome(operations, update, within=300):
    """Waits for the end of the update with this id."""
    await until(lambda: status(operations).update.id == update and status(operations).update.state != "running", within)
    return status(operations).update


def workers(operations):
    return {actor.id for actor in operations.ray.actors.values() if actor.role != "connector"}


def kill_decode(operations):
    victim = next(actor for actor in operations.ray.actors.values() if actor.role == "decode" and actor.alive)
    victim.process.kill()
    return victim
