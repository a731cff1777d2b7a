import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from signal import SIGKILL, SIGSTOP

import psutil
import pytest

from ray_epd.actors.forks.fork_server import fork
from tests.support.processes import survivors


@pytest.fixture
def actor(tmp_path):
    def start():
        command, environment = [sys.executable, "-m", "tests.support.forked"], os.environ | {"OURS": str(tmp_path)}
        process = subprocess.Popen(command, env=environment, cwd=Path(__file__).parents[4], stdout=subprocess.PIPE)
        running.enter_context(process)
        running.callback(process.kill)
        return process

    with ExitStack() as running:
        yield start


def family(actor):
    return {name: psutil.Process(pid) for name, pid in json.loads(actor.stdout.readline()).items()}


def gone(*processes):
    return not survivors(processes, 10)


def test_actors_share_one_import_and_each_takes_only_its_own_processes_along(actor):
    actors = [actor(), actor()]
    first, second = map(family, actors)
    assert first["server"] == second["server"] and first["host"] != second["host"]
    first["host"].send_signal(SIGSTOP)
    first["engine"].send_signal(SIGSTOP)
    actors[0].kill()
    assert gone(first["host"], first["engine"])
    third = actor()
    assert family(third)["server"] == second["server"] and second["engine"].is_running()
    actors[1].kill()
    third.kill()
    assert gone(*second.values())


def test_the_death_of_the_server_harms_nobody(actor):
    first = family(actor())
    first["server"].send_signal(SIGKILL)
    assert gone(first["server"])
    assert family(actor())["server"] != first["server"]
    assert psutil.STATUS_ZOMBIE not in (first["host"].status(), first["engine"].status())


def test_a_module_that_cannot_be_imported_is_an_error_and_no_hang():
    with pytest.raises(EOFError):
        fork(["no_such_module"])
