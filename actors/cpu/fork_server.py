"""Starts processes that have their modules imported already, so that a node pays for vLLM's import once.

Whoever first needs a server starts it, and it ends with its last child. It runs none of their work, so its death harms
nobody. The kernel kills each child, with all that it has started, when the process that asked for it ends.
"""

import errno
import fcntl
import gc
import hashlib
import importlib
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import NoReturn

_CREDENTIALS = struct.Struct("iII")  # process, user, group


def fork(modules: Sequence[str]) -> Connection:
    """Has a new process call `main(connection)` of the first module, with our environment and log files.

    Raises EOFError if the modules cannot be imported.
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    sameness = repr((modules, os.getuid(), sys.executable, os.getcwd(), sorted(environment.items())))  # noqa: PTH109
    name = f"\0ray-epd-{hashlib.sha256(sameness.encode()).hexdigest()[:32]}"
    while True:
        (ours, theirs), (lifeline, never_closed) = Pipe(), os.pipe()
        with theirs, socket.socket(socket.AF_UNIX) as request:
            started = _start_server(name, lifeline, modules, environment)
            with suppress(ConnectionError):
                request.connect(name)
                if not _is_ours(request):
                    raise PermissionError("another user has taken the fork server's name")
                socket.send_fds(request, [b"."], [theirs.fileno(), lifeline, 1, 2])
        os.close(lifeline)
        try:
            ours.recv_bytes()
            return ours
        except (EOFError, ConnectionError):  # unless it is our own, the server was just ending
            os.close(never_closed)
            if started:
                raise EOFError from None


def _start_server(name: str, lifeline: int, modules: Sequence[str], environment: dict[str, str]) -> bool:
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(name)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            return False
        listener.listen(socket.SOMAXCONN)
        fds = (listener.fileno(), lifeline)
        command = [sys.executable, "-u", "-m", __name__, *map(str, fds), *modules]
        subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, pass_fds=fds, process_group=0, check=True)
    return True


def _is_ours(peer: socket.socket) -> bool:
    user: int = _CREDENTIALS.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))[1]
    return user == os.getuid()


def _die_with(lifeline: int) -> None:
    """Once the pipe's other end is closed, our process group gets SIGKILL, which also reaches a frozen process."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([lifeline], [], [], 0)[0]:
        os._exit(1)


def _serve(listener: socket.socket, lifeline: int, modules: Sequence[str]) -> NoReturn:
    _die_with(lifeline)
    gc.disable()
    first, *_ = map(importlib.import_module, modules)
    gc.freeze()  # or each child's first collection would copy all these pages
    gc.enable()
    fcntl.fcntl(lifeline, fcntl.F_SETFL, 0)
    os.close(lifeline)
    signal.signal(signal.SIGCHLD, _reap)
    while True:
        with listener.accept()[0] as request:
            fds = socket.recv_fds(request, 1, 4)[1] if _is_ours(request) else []
        if fds and os.fork() == 0:
            listener.close()
            _be_child(first.main, *fds)
        for fd in fds:
            os.close(fd)


def _reap(*_: object) -> None:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        os._exit(0)


def _be_child(main: Callable[[Connection], None], control: int, lifeline: int, out: int, err: int) -> NoReturn:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(out, 1)
        os.dup2(err, 2)
        os.setpgid(0, 0)
        _die_with(lifeline)
        connection = Connection(control)
        os.register_at_fork(after_in_child=connection.close)
        connection.send_bytes(b"")
        main(connection)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


if __name__ == "__main__" and os.fork() == 0:  # so that it does not belong to the worker that happened to start it
    _serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]), sys.argv[3:])
