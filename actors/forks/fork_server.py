"""Starts processes that have their modules imported already, so that a node pays for vLLM's import once.

The first caller of `fork` starts the fork server, which ends with its last child. It runs none of the children's work,
so they go on if it dies. Each child holds a *lifeline*: the read end of a pipe whose write end only its caller holds.
When the caller ends, the pipe closes, and the kernel kills the child with all that it has started.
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
from typing import BinaryIO, NamedTuple, NoReturn

from setproctitle import getproctitle

from ray_epd.connectors.rpc.error_chain import root_cause_first

_CREDENTIALS = struct.Struct("iII")  # process, user, group
_STDOUT, _STDERR = 1, 2
_PARENT = "RAY_EPD_FORK_SERVER"  # in a child's environment: the name of its fork server, which it may use in its turn
_FDS_PER_REQUEST = 4  # the child's end of the connection, its lifeline, and the caller's stdout and stderr


class Child(NamedTuple):
    connection: Connection  # our end
    lifeline: BinaryIO  # closing it kills the child


def fork(modules: Sequence[str]) -> Child:
    """Has a new process call `main(connection)` of the first module, with our environment and log files.

    If the modules cannot be imported, raises EOFError with the reason as its text. A caller that is a child itself gets
    a sibling, so it must name the same first module.
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    # Callers share a fork server only if they agree in all that could affect an import.
    identity = repr((modules, os.getuid(), sys.executable, os.getcwd(), sorted(environment.items())))  # noqa: PTH109
    digest = environment.setdefault(_PARENT, hashlib.sha256(identity.encode()).hexdigest()[:32])
    name = f"\0ray-epd-{digest}"  # an abstract socket, which leaves no file
    while True:
        ours, theirs = Pipe()
        lifeline, held_until_exit = os.pipe()
        with theirs, socket.socket(socket.AF_UNIX) as request:
            we_started_it = _start_server(name, lifeline, theirs.fileno(), modules, environment)
            with suppress(ConnectionError):
                request.connect(name)
                if not _is_ours(request):
                    raise PermissionError("another user has taken the fork server's name")
                socket.send_fds(request, [b"."], [theirs.fileno(), lifeline, _STDOUT, _STDERR])
        os.close(lifeline)
        try:
            failure = ours.recv_bytes().decode()  # empty from a child; from the fork server, why its imports failed
        except (EOFError, ConnectionError):
            failure = "the fork server has died"
        if not failure:
            return Child(ours, os.fdopen(held_until_exit, "wb", buffering=0))
        os.close(held_until_exit)
        if we_started_it:
            raise EOFError(failure)
        # Another caller's fork server was just ending, so try again.


def _start_server(name: str, lifeline: int, starter: int, modules: Sequence[str], environment: dict[str, str]) -> bool:
    """Starts a fork server, or returns False if one has the name already. Requests queue while it imports."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(name)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            return False
        listener.listen(socket.SOMAXCONN)
        fds = (listener.fileno(), lifeline, starter)
        command = [sys.executable, "-u", "-m", __name__, *map(str, fds), *modules]
        subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, pass_fds=fds, process_group=0, check=True)
    return True


def _is_ours(peer: socket.socket) -> bool:
    user: int = _CREDENTIALS.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))[1]
    return user == os.getuid()


def _die_with(lifeline: int) -> None:
    """Has the kernel send SIGKILL to our process group when the pipe's other end closes. That works even if we hang."""
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([lifeline], [], [], 0)[0]:
        os._exit(1)


def _serve(listener: socket.socket, lifeline: int, starter: Connection, modules: Sequence[str]) -> NoReturn:
    """Imports the modules, then forks a child for each request.

    While it imports, the fork server dies if the caller that started it dies. Afterwards it outlives that caller.
    """
    _die_with(lifeline)
    # setproctitle must locate the title's memory now, since it cannot do so once an environment variable has been
    # changed.
    getproctitle()
    gc.disable()
    with starter:
        try:
            first, *_ = map(importlib.import_module, modules)
        except Exception as error:
            traceback.print_exc()  # first, since the starter closes our lifeline when it hears of the failure
            kind, message = root_cause_first(error)[0]
            starter.send_bytes(f"{kind}: {message}".splitlines()[0].encode(errors="replace"))
            os._exit(1)
    gc.freeze()  # or each child's first collection would write to the imported objects, and so copy their memory
    gc.enable()
    fcntl.fcntl(lifeline, fcntl.F_SETFL, 0)  # undoes `_die_with`
    os.close(lifeline)
    signal.signal(signal.SIGCHLD, _reap)
    while True:
        with listener.accept()[0] as request:
            fds = socket.recv_fds(request, 1, _FDS_PER_REQUEST)[1] if _is_ours(request) else []
        if fds and os.fork() == 0:
            listener.close()
            _be_child(first.main, *fds)
        for fd in fds:
            os.close(fd)


def _reap(*_: object) -> None:
    """Collects the children that have ended, and ends the fork server if none is left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        os._exit(0)


def _be_child(main: Callable[[Connection], None], control: int, lifeline: int, out: int, err: int) -> NoReturn:
    """Runs `main` with the caller's log files, in a process group of its own that dies with the caller."""
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(out, _STDOUT)
        os.dup2(err, _STDERR)
        os.setpgid(0, 0)
        _die_with(lifeline)
        connection = Connection(control)
        # Otherwise our own forks would keep the connection open, and the caller would not notice our death.
        os.register_at_fork(after_in_child=connection.close)
        connection.send_bytes(b"")
        main(connection)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


# The fork server detaches by a fork of its own, so that it is no child of the worker that happened to start it.
if __name__ == "__main__" and os.fork() == 0:
    _serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]), Connection(int(sys.argv[3])), sys.argv[4:])
