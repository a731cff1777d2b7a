"""POST /epd/apply, which passes a new config to the fleet.

A config can name code for the workers to run, so the key of the model's clients is not enough for this route.
"""

import json
from http import HTTPStatus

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


class _ApplyBody(msgspec.Struct, forbid_unknown_fields=True):
    application: dict[str, object]
    dry_run: bool = False


def route(membership: Membership) -> Route:
    async def apply(request: Request) -> Response:
        if not auth.rights(request.scope).is_operator:
            return auth.only_the_operator(request.scope, "apply a config, since one can run code on the cluster")
        try:
            body = await _read(request)
            answer = await membership.tell_fleet(m.Apply(json.dumps(body.application).encode(), body.dry_run))
            if isinstance(answer, m.Refused):
                raise RefusedError(HTTPStatus.BAD_REQUEST, answer.reason)
            applied = expect(m.Applied, answer)
        except RefusedError as error:
            return error_response(error.status, str(error))
        except ClientDisconnect:
            return Response(status_code=HTTPStatus.BAD_REQUEST)
        except CallError:
            return error_response(HTTPStatus.SERVICE_UNAVAILABLE, "The fleet is starting; ask again in a moment.")
        changes = msgspec.to_builtins(applied.differences)
        return JSONResponse(
            {"changes": changes, "costs": applied.costs, "update": applied.update, "last_event": applied.last_event}
        )

    return Route("/epd/apply", apply, methods=["POST"])


async def _read(request: Request) -> _ApplyBody:
    body = b""
    async for chunk in upload.chunks(request, _UPLOAD_TIMEOUT_S):
        body += chunk
        if len(body) > _BODY_BYTES:
            raise RefusedError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "The body is too large for a config.")
    try:
        return msgspec.json.decode(body, type=_ApplyBody)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RefusedError(HTTPStatus.BAD_REQUEST, f"body: {error}") from None
