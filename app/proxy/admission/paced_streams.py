"""Keeps the event loop's turns short while thousands of answers stream.

Both uvloop and Ray accept only one new connection or call in each turn (iteration) of the loop. With long turns, calls
would queue up until Serve's health check timed out behind them. Serve would then kill a replica that was only busy.
"""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ray_epd.app.proxy.admission.pacer import Pacer
from ray_epd.app.proxy.admission.request_budget import current_exchange

_CHUNKS_PER_TURN = 16


class PacedStreams:
    """ASGI middleware that makes a stream wait for the pacer after it has sent one chunk for each of its sequences.

    The tokens that arrive meanwhile go out together, which costs far less than one by one.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._pacer = app, Pacer(_CHUNKS_PER_TURN)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, chunks = current_exchange.get(None), 0
        # A round is one chunk for each sequence. A chat's first round holds only the role, so two rounds pass before
        # the first wait, and the first token is not delayed.
        rounds = 2

        async def paced(message: Message) -> None:
            nonlocal chunks, rounds
            await send(message)
            chunks += bool(message.get("more_body"))
            if chunks >= rounds * max(1, exchange.tasks if exchange else 0):
                cost, chunks, rounds = chunks, 0, 1
                await self._pacer.wait(send, cost)

        await self._app(scope, receive, paced)
