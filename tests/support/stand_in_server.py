"""An OpenAI-style server with no model. An answer is a digest of its messages, so a mix-up shows.

As a script it prints its URL, and serves until it is killed.
"""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager
from zlib import crc32

from aiohttp import web

HOST = "127.0.0.1"


def answer_to(messages):
    return f"{crc32(json.dumps(messages).encode()):08x}"


class StandIn:
    """`react` gets each body, and may return a response in place of the answer."""

    def __init__(self, listener, keeps_bodies=True):
        self.url, self._listener = f"http://{HOST}:{listener.getsockname()[1]}", listener
        self.bodies, self.headers, self._keeps_bodies = [], [], keeps_bodies
        self.open = self.most_open = 0
        self.react = None

    async def _chat(self, request):
        body = await request.json()
        if self._keeps_bodies:
            self.bodies.append(body)
            self.headers.append(request.headers)
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            if self.react and (response := await self.react(body)) is not None:
                return response
        finally:
            self.open -= 1
        text = answer_to(body.get("messages"))
        choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        return web.json_response({"id": "chatcmpl-1", "choices": [choice]})

    async def serve(self, until):
        app = web.Application(client_max_size=1 << 26)
        app.router.add_post("/v1/{route:.+}", self._chat)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1, handler_cancellation=True)
        await runner.setup()
        await web.SockSite(runner, self._listener, backlog=4096).start()
        await asyncio.to_thread(until.wait)
        await runner.cleanup()


def error(status, message="no"):
    return web.json_response({"error": {"message": message}}, status=status)


@contextmanager
def stand_in(port=0):
    with socket.create_server((HOST, port)) as listener:
        server, stop = StandIn(listener), threading.Event()
        (thread := threading.Thread(target=asyncio.run, args=[server.serve(stop)], daemon=True)).start()
        try:
            yield server
        finally:
            stop.set()
            thread.join()


if __name__ == "__main__":
    alone = StandIn(socket.create_server((HOST, 0)), keeps_bodies=False)
    print(alone.url, flush=True)
    asyncio.run(alone.serve(threading.Event()))
