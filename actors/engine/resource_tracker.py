"""Python's resource tracker unlinks the semaphores and shared memory of dead processes, if it outlives them."""

import os
import subprocess
import sys
from multiprocessing import resource_tracker

_ORPHANED = "import os, sys; from multiprocessing.resource_tracker import main; os.fork() or main(int(sys.argv[1]))"


def start_apart() -> None:
    """Ray kills an actor's children and its process group, so this tracker is in neither. It ends with its users."""
    theirs, ours = os.pipe()
    command = [sys.executable, "-c", _ORPHANED, str(theirs)]
    subprocess.run(command, stdin=subprocess.DEVNULL, pass_fds=[theirs], process_group=0, check=True)
    os.close(theirs)
    resource_tracker._resource_tracker._fd = ours  # type: ignore[attr-defined]  # as in a spawned process
