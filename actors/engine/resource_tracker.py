"""Starts Python's resource tracker where Ray cannot kill it, so that it unlinks a dead engine's shared memory."""

import os
import subprocess
import sys
from multiprocessing import resource_tracker

from ray_epd.connectors.upstream.patches.engine import RESOURCE_TRACKER_PIPE

# The parent exits at once, which leaves the tracker an orphan.
_ORPHANED = "import os, sys; from multiprocessing.resource_tracker import main; os.fork() or main(int(sys.argv[1]))"


def start_apart() -> None:
    """Gives this process and its future children a tracker that ends after them. Call before an engine starts.

    Ray kills an actor's children and its process group, so this tracker is in neither.
    """
    theirs, ours = os.pipe()
    command = [sys.executable, "-c", _ORPHANED, str(theirs)]
    subprocess.run(command, stdin=subprocess.DEVNULL, pass_fds=[theirs], process_group=0, check=True)
    os.close(theirs)
    RESOURCE_TRACKER_PIPE.replace(resource_tracker._resource_tracker, ours)  # as in a spawned process
