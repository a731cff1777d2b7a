"""Two network namespaces joined by a veth pair, as two hosts. Neither can reach this machine's own network."""

import subprocess
from contextlib import ExitStack, contextmanager

import pytest

HERE, THERE = "192.0.2.1", "192.0.2.2"
_HOLD = ("sh", "-c", "echo && exec cat")  # says that its namespaces exist, and keeps them until its input closes
_AS_A_USER = ("setpriv", "--bounding-set=-all", "--inh-caps=-all")  # with none of root's capabilities


@contextmanager
def two_hosts():
    """Yields two prefixes for commands, which then run without privileges on the host at HERE or at THERE."""
    if subprocess.run(["unshare", "-rn", "true"], check=False).returncode:
        pytest.skip("this machine allows no network namespaces")
    with ExitStack() as stack:

        def start(*command):
            holder = subprocess.Popen([*command, *_HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            assert stack.enter_context(holder).stdout.readline()
            return holder.pid, ("nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials")

        _, here = start("unshare", "-rn")
        pid, there = start(*here, "unshare", "-n")
        subprocess.run([*here, *f"ip link add eth0 type veth peer name eth0 netns {pid}".split()], check=True)
        for host, address in ((here, HERE), (there, THERE)):
            commands = f"address add {address}/24 dev eth0\nlink set eth0 up\nlink set lo up\n"
            subprocess.run([*host, "ip", "-batch", "-"], input=commands, text=True, check=True)
        yield (*here, *_AS_A_USER), (*there, *_AS_A_USER)
