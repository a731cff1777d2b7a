"""Runs an object, the *server*, in a child of a fork server, and carries calls to it over a pipe.

On a CPU, a worker's server runs so. Inside a Ray actor vLLM refuses to fork, so each process of an engine would import
vLLM again. The child is no actor, and can fork its engine. `start` and `ForkedServer` run in the caller; `main` runs in
the child.
"""

import asyncio
import logging
import pkgutil
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import uvloop
from setproctitle import setproctitle

from ray_epd.actors.forks import fork_server
from ray_epd.configs.errors import DeploymentError

logger = logging.getLogger(__name__)

# Modules for the fork server to preload. Each CPU engine would otherwise import them again after the fork.
ENGINE_MODULES = ("vllm.v1.engine.core", "vllm.v1.worker.cpu_worker", "ray_epd.connectors.plugins.prefix_plugin")


class ServerDiedError(DeploymentError):
    """The child has ended without an answer."""


class ForkedServer:
    """Stands in for the server in the child: each of its async methods can be called here, one call at a time.

    Arguments and results are pickled. Whatever the method raises arrives as a DeploymentError.
    """

    def __init__(self, child: fork_server.Child) -> None:
        self._child, self._lifeline = child

    def kill(self) -> None:
        """Has the kernel kill the child. A call that is under way then raises ServerDiedError."""
        self._lifeline.close()

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        return partial(asyncio.to_thread, self._exchange, method)

    def _exchange(self, method: str, *args: Any) -> Any:
        try:
            self._child.send((method, args))
            answer = self._child.recv()
        except (EOFError, OSError):
            raise ServerDiedError("its server process has died") from None
        if isinstance(answer, DeploymentError):
            raise answer
        return answer


def start(server_class: str, args: tuple[Any, ...], title: str, preload: Sequence[str]) -> ForkedServer:
    """Has a new child build `server_class(*args)`. Blocks while the fork server imports the class and `preload`.

    The class is named as "module:Class", so that the caller need not import it. `title` is the child's name in `ps`.
    """
    try:
        child = fork_server.fork((__name__, server_class.partition(":")[0], *preload))
    except EOFError as error:
        raise DeploymentError(f"vLLM cannot be imported: {error}") from None
    child.connection.send((server_class, args, title))
    return ForkedServer(child)


def main(actor: Connection) -> None:
    uvloop.run(_serve(actor))  # uvloop, as in the Ray actor that hosts the server on a GPU or NPU


async def _serve(actor: Connection) -> NoReturn:
    """Answers the actor's calls, one at a time. The server's own tasks go on between them."""
    server_class, args, title = actor.recv()
    setproctitle(title)
    server = pkgutil.resolve_name(server_class)(*args)
    while True:
        method, args = await asyncio.to_thread(actor.recv)
        try:
            actor.send(await getattr(server, method)(*args))
        except DeploymentError as error:
            actor.send(error)
        except Exception as error:  # sent as text, since not every exception can be pickled
            logger.exception("%s failed", method)
            actor.send(DeploymentError(repr(error)))
