"""GET /epd/logs/{worker}: the last lines of a connector's log, or of a worker's log with its engine's output.

A Ray task on the actor's node reads Ray's log files, so this works after the actor has died, and without Ray's
dashboard.
"""

import asyncio
import os
import re
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ray_epd.app.proxy.admission.guard import error_response
from ray_epd.app.proxy.admission.request_budget import RefusedError
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.configs import redact
from ray_epd.configs.schema import Config
from ray_epd.connectors import messages as m

_TAIL_BYTES = 128 << 10  # how much is read from the end of stdout, and of stderr
_TIMEOUT_S = 60
_TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_RAYS_MARKS = re.compile(r"^:(job_id|actor_name|task_name|task_attempt_start|task_attempt_end):.*\n", re.MULTILINE)


def route(membership: Membership, config: Config) -> Route:
    turn = asyncio.Lock()  # one read at a time: each concurrent task would start another Ray process on its node

    async def answer(request: Request) -> Response:
        members = membership.members
        try:
            actor = _find(members, request.path_params["worker"])
            async with turn:
                streams = await _read(actor, _secrets(members, config))
        except RefusedError as error:
            return error_response(error.status, str(error))
        return JSONResponse({"id": actor.id, "node": actor.node, "pid": actor.pid, **streams})

    return Route("/epd/logs/{worker}", answer)


def _find(members: m.Members, given: str) -> m.Member | m.ConnectorInfo:
    """Returns the worker or connector whose id is `given` or starts with it.

    A match that ends at a hyphen in the id is preferred, so `decode-1` finds `decode-1-ab12` and not `decode-10-cd34`.
    Raises RefusedError if no id matches, or if several do.
    """
    present: dict[str, m.Member | m.ConnectorInfo] = {w.id: w for w in members.workers}
    present |= {c.id: c for c in members.connectors}
    known = present | {w.id: w for w in members.departed if w.id not in present}
    found = [name for name in known if f"{name}-".startswith(f"{given}-")]
    found = found or [name for name in known if name.startswith(given)]
    if len(found) > 1:  # the ids of a gang's other ranks begin with that of its rank 0
        found = [name for name in found if not any(name.startswith(f"{other}-r") for other in found)]
    if len(found) == 1:
        return known[found[0]]
    listed = ", ".join(name if name in present else f"{name} (gone)" for name in found or known)
    if found:
        raise RefusedError(HTTPStatus.BAD_REQUEST, f"Several ids begin with '{given}': {listed}.")
    raise RefusedError(HTTPStatus.NOT_FOUND, f"No worker or connector is named '{given}'. Known: {listed or 'none'}.")


def _secrets(members: m.Members, config: Config) -> list[str]:
    addresses = [w.address for w in (*members.workers, *members.departed)] + [c.address for c in members.connectors]
    settings = {"config": config.model_dump(mode="json"), "environment": dict(os.environ)}
    return [*(address.token for address in addresses if address), *config.all_keys(), *redact.secrets_in(settings)]


async def _read(actor: m.Member | m.ConnectorInfo, secrets: Sequence[str]) -> dict[str, str]:
    if actor.node is None or actor.pid is None:
        raise RefusedError(HTTPStatus.NOT_FOUND, f"{actor.id} has no log, since it has not run on any node.")
    there = NodeAffinitySchedulingStrategy(actor.node, soft=False)
    task = ray.remote(_read_here).options(num_cpus=0, max_retries=0, scheduling_strategy=there)
    reading = await asyncio.to_thread(task.remote, actor.pid, secrets)  # the first call waits for the head node
    try:
        streams: dict[str, str] = await asyncio.wait_for(reading, _TIMEOUT_S)
    except (RayError, TimeoutError) as error:
        await asyncio.to_thread(ray.cancel, reading)
        problem = f"The node of {actor.id} is gone or does not answer ({type(error).__name__})."
        raise RefusedError(HTTPStatus.SERVICE_UNAVAILABLE, problem) from None
    if not streams:
        raise RefusedError(HTTPStatus.NOT_FOUND, f"Ray has no log file of {actor.id}, process {actor.pid} on its node.")
    return streams


def _read_here(pid: int, secrets: Sequence[str]) -> dict[str, str]:
    context = ray.get_runtime_context()
    return _tails(Path(context.get_temp_dir(), context.get_session_name(), "logs"), pid, secrets)


def _tails(folder: Path, pid: int, secrets: Sequence[str]) -> dict[str, str]:
    """Returns the ends of `stdout` and `stderr` of the last Ray worker with this pid, or nothing if there was none."""
    if not (files := list(folder.glob(f"worker-*-{pid}.out"))):
        return {}
    out = max(files, key=lambda path: path.stat().st_mtime)
    return redact.redacted({"stdout": _tail(out), "stderr": _tail(out.with_suffix(".err"))}, secrets)


def _tail(path: Path) -> str:
    """Returns the file's last lines as plain text. Each redrawing of a progress bar becomes a line."""
    if not path.is_file():
        return ""
    with path.open("rb") as log:
        start = log.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        text = re.sub(r"\r\n?", "\n", log.read(_TAIL_BYTES).decode(errors="replace"))
    if start:
        text = "[earlier lines are left out]\n" + (text.partition("\n")[2] or text)
    return _TERMINAL_CODES.sub("", _RAYS_MARKS.sub("", text))
