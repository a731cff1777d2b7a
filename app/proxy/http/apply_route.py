"""POST /epd/apply and /epd/rollback, which ask the fleet for another config.

A config can name code for the workers to run, so the key of the model's clients is not enough for these routes.
"""

import asyncio
import json
from contextlib import suppress
from http import HTTPStatus
from typing import TypeVar
from uuid import uuid4

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ray_epd.app.proxy.admission import upload
from ray_epd.app.proxy.admission.guard import error_response
from ray_epd.app.proxy.admission.request_budget import RefusedError
from ray_epd.app.proxy.http import auth
from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import CallError, expect

_BODY_BYTES = 1 << 20
_UPLOAD_TIMEOUT_S = 20.0
_FLEET_WAIT_S = 60.0  # enough for Serve to replace the fleet
_RETRY_S = 0.5


class _RollbackBody(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    dry_run: bool = False


class _ApplyBody(_RollbackBody):
    application: dict[str, object]


_Body = TypeVar("_Body", bound=_RollbackBody)


def routes(membership: Membership) -> list[Route]:
    async def change(request: Request, kind: type[_RollbackBody]) -> Response:
        if not auth.rights(request.scope).is_operator:
            return auth.only_the_operator(request.scope, "apply a config, since one can run code on the cluster")
        try:
            applied = await _ask(membership, _message(await _read(request, kind)))
        except RefusedError as error:
            return error_response(error.status, str(error))
        except ClientDisconnect:
            return Response(status_code=HTTPStatus.BAD_REQUEST)
        changes = msgspec.to_builtins(applied.differences)
        return JSONResponse(
            {"changes": changes, "costs": applied.costs, "update": applied.update, "last_event": applied.last_event}
        )

    async def apply(request: Request) -> Response:
        return await change(request, _ApplyBody)

    async def rollback(request: Request) -> Response:
        return await change(request, _RollbackBody)

    return [Route("/epd/apply", apply, methods=["POST"]), Route("/epd/rollback", rollback, methods=["POST"])]


def _message(body: _RollbackBody) -> m.Apply | m.Rollback:
    if isinstance(body, _ApplyBody):
        return m.Apply(json.dumps(body.application).encode(), body.dry_run, uuid4().hex)
    return m.Rollback(body.dry_run, uuid4().hex)


async def _ask(membership: Membership, message: m.Apply | m.Rollback) -> m.Applied:
    """Sends the message until a fleet answers. One that has saved the change and then died has left the answer too."""
    if not membership.members.started:
        raise RefusedError(HTTPStatus.SERVICE_UNAVAILABLE, "The fleet is starting; ask again in a moment.")
    with suppress(TimeoutError):
        async with asyncio.timeout(_FLEET_WAIT_S):
            while True:
                with suppress(CallError):
                    if isinstance(answer := await membership.tell_fleet(message), m.Refused):
                        raise RefusedError(HTTPStatus.BAD_REQUEST, answer.reason)
                    return expect(m.Applied, answer)
                await asyncio.sleep(_RETRY_S)
    outcome = "Nothing was changed." if message.dry_run else "The update may have begun; `epd status` shows it."
    raise RefusedError(HTTPStatus.SERVICE_UNAVAILABLE, f"The control plane does not answer. {outcome}")


async def _read(request: Request, kind: type[_Body]) -> _Body:
    body = b""
    async for chunk in upload.chunks(request, _UPLOAD_TIMEOUT_S):
        body += chunk
        if len(body) > _BODY_BYTES:
            raise RefusedError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "The body is too large for a config.")
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RefusedError(HTTPStatus.BAD_REQUEST, f"body: {error}") from None
