"""Runs workers under NVIDIA's Multi-Process Service (MPS), so that those on one GPU run concurrently.

Without MPS they would be time-sliced. A node has one MPS daemon for all our workers. Each worker holds a shared file
lock for as long as it lives. A keeper process starts the daemon, and stops it as soon as it can take that lock
exclusively, which means that the last worker has exited. No setting of a GPU is changed.

An MPS client that dies while its kernels run may corrupt the other clients on its GPU, so the control plane replaces
those workers too.
"""

import fcntl
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

CONTROL = "nvidia-cuda-mps-control"
_PIPES = "CUDA_MPS_PIPE_DIRECTORY"
_USUAL_PIPES = "/tmp/nvidia-mps"  # where CUDA looks for a daemon if the variable is unset
_LIMIT_S = 30.0  # the timeout for each answer of the daemon, and for its start and its exit
_CLIENT = "import ctypes, sys; sys.exit(ctypes.CDLL('libcuda.so.1').cuInit(0) != 0)"


def join() -> bool:
    """Makes this process and its children use MPS, and returns whether that worked. Call it before CUDA is used.

    If the operator already runs a daemon, that one is used. If CUDA_MPS_PIPE_DIRECTORY is set but no daemon answers
    there, this starts none and returns False.
    """
    if not shutil.which(CONTROL):
        return False
    if (has_daemon := _answers(os.environ.get(_PIPES, _USUAL_PIPES))) or _PIPES in os.environ:
        return has_daemon
    folder = Path(tempfile.gettempdir(), f"ray-epd-{os.geteuid()}-mps")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.geteuid():  # another user could give us a daemon of theirs
        return False
    with (folder / "starting").open("a") as starting:
        fcntl.flock(starting, fcntl.LOCK_EX)
        users = os.open(folder / "users", os.O_RDWR | os.O_CREAT)
        fcntl.flock(users, fcntl.LOCK_SH)
        is_up = _answers(str(folder)) or _start(str(folder))
    # The daemon starts its MPS server only when a client connects. That may fail, so a test client goes first.
    if not (is_up and _succeeds([sys.executable, "-c", _CLIENT], str(folder))):
        os.close(users)
        return False
    os.environ[_PIPES] = str(folder)
    return True


def _answers(pipes: str) -> bool:
    return _succeeds([CONTROL], pipes, b"get_server_list\n")


def _succeeds(command: list[str], pipes: str, given: bytes = b"") -> bool:
    with suppress(subprocess.SubprocessError):
        environment = os.environ | {_PIPES: pipes}
        subprocess.run(command, input=given, env=environment, capture_output=True, timeout=_LIMIT_S, check=True)
        return True
    return False


def _start(folder: str) -> bool:
    """Starts the keeper process, and returns whether its daemon answers in time.

    The daemon inherits few of our environment variables, so that it sees all GPUs and is not killed when one private
    cluster shuts down.
    """
    environment = {name: value for name, value in os.environ.items() if name in ("PATH", "LD_LIBRARY_PATH")}
    environment |= {_PIPES: folder, "CUDA_MPS_LOG_DIRECTORY": folder}
    command, nowhere = [sys.executable, "-I", __file__, folder], subprocess.DEVNULL
    subprocess.call(command, env=environment, stdin=nowhere, stdout=nowhere, stderr=nowhere, start_new_session=True)
    deadline = time.monotonic() + _LIMIT_S
    while not (is_up := _answers(folder)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return is_up


def _keep(folder: str) -> None:
    if os.fork():  # detach, or the keeper would be killed with the children of the worker that started it
        return
    daemon = subprocess.Popen([CONTROL, "-f"], start_new_session=True)
    # Blocks until the last worker has exited. From then on, a new worker waits until this keeper has exited.
    fcntl.flock(os.open(Path(folder, "users"), os.O_RDWR), fcntl.LOCK_EX)
    if daemon.poll() is None:
        _succeeds([CONTROL], folder, b"quit\n")
    try:
        daemon.wait(_LIMIT_S)
    except subprocess.TimeoutExpired:
        os.killpg(daemon.pid, signal.SIGKILL)


if __name__ == "__main__":
    _keep(sys.argv[1])
