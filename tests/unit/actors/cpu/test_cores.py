import os
import subprocess

import pytest

from ray_epd.actors.cpu import cores, environment


@pytest.mark.parametrize("forked", [False, True])
def test_a_worker_has_one_thread_until_its_engine_gets_at_most_all_cores(monkeypatch, forked):
    told_torch, available = [], len(os.sched_getaffinity(0))
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(cores.torch, "set_num_threads", told_torch.append)
    environment.prepare()
    assert os.environ["OMP_NUM_THREADS"] == "1" and environment.may_fork()
    cores.set_threads(available + 1, forked)
    assert os.environ["OMP_NUM_THREADS"] == str(available)
    assert told_torch == ([available] if forked else [])


@pytest.mark.parametrize(("role", "added"), [("decode", 0), ("prefill", 5), ("encoder", 10)])
def test_the_engines_processes_get_their_roles_niceness_on_top_of_ours(monkeypatch, role, added):
    niceness = {}
    monkeypatch.setattr(os, "setpriority", lambda _, thread, value: niceness.update({thread: value}))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as engine:
        cores.set_niceness(role)
    assert niceness[engine.pid] == os.nice(0) + added and os.getpid() not in niceness
