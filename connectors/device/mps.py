"""NVIDIA's Multi-Process Service, under which the workers that share a GPU run side by side instead of in turns.

A node has one daemon for all our workers. Each worker holds a shared lock for as long as it lives. A keeper process
starts the daemon, and ends it as soon as it can take that lock for itself. No setting of a GPU is changed.

A client that dies amid its kernels may corrupt the others on its GPU, so the fleet replaces them with it.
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
_LIMIT_S = 30.0  # for each answer of the daemon, and for its start and its end
_CLIENT = "import ctypes, sys; sys.exit(ctypes.CDLL('libcuda.so.1').cuInit(0) != 0)"


def join() -> bool:
    """Has this process and those that it starts use MPS. Returns whether they will. Call it before CUDA is used.

    An operator's daemon is used if there is one. If the variable names a folder without one, we start none.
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
    # The daemon starts its server only for a client, and that may fail.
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
    """The daemon gets few of our variables, so it sees all GPUs, and is not ended with one private cluster."""
    environment = {name: value for name, value in os.environ.items() if name in ("PATH", "LD_LIBRARY_PATH")}
    environment |= {_PIPES: folder, "CUDA_MPS_LOG_DIRECTORY": folder}
    command, nowhere = [sys.executable, "-I", __file__, folder], subprocess.DEVNULL
    subprocess.call(command, env=environment, stdin=nowhere, stdout=nowhere, stderr=nowhere, start_new_session=True)
    deadline = time.monotonic() + _LIMIT_S
    while not (is_up := _answers(folder)) and time.monotonic() < deadline:
        time.sleep(0.1)
    return is_up


def _keep(folder: str) -> None:
    if os.fork():  # or it would be killed with the children of the worker that started it
        return
    daemon = subprocess.Popen([CONTROL, "-f"], start_new_session=True)
    fcntl.flock(os.open(Path(folder, "users"), os.O_RDWR), fcntl.LOCK_EX)  # a newcomer now waits for our end
    if daemon.poll() is None:
        _succeeds([CONTROL], folder, b"quit\n")
    try:
        daemon.wait(_LIMIT_S)
    except subprocess.TimeoutExpired:
        os.killpg(daemon.pid, signal.SIGKILL)


if __name__ == "__main__":
    _keep(sys.argv[1])
