"""What another host can reach of a process that is no root. Both hosts are network namespaces of the test's own."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support.two_hosts import HERE, THERE, two_hosts

MOONCAKE = """
from ray_epd.connectors.transports.mooncake import Mooncake
transports = [Mooncake(sys.argv[1], "tcp") for _ in range(2)]
print("ready"); input()
"""
# Restricts once a line arrives. It accepts nothing, so a connection waits in the kernel's queue.
SLOW_TO_RESTRICT = """
import socket
from ray_epd.connectors.transports import loopback
both = sys.argv[1] == "::"
server = socket.create_server((sys.argv[1], 0), family=socket.AF_INET6 if both else socket.AF_INET, dualstack_ipv6=both)
print(server.getsockname()[1]); input()
try:
    loopback.restrict_listeners()
    print("restricted; blocking:", os.get_blocking(server.fileno()))
except Exception as error:
    print(error)
"""
DIAL = """
import socket
print(*(errno.errorcode.get(socket.socket().connect_ex((sys.argv[1], int(port))), "open") for port in sys.argv[2:]))
"""


@pytest.fixture(scope="module")
def hosts():
    with two_hosts() as hosts:
        yield hosts


@contextmanager
def running(host, code, *args):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MC_")}
    command = [*host, sys.executable, "-u", "-c", f"import errno, os, sys\n{code}", *map(str, args)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def dial(host, address, ports):
    with running(host, DIAL, address, *ports) as process:
        return set(process.stdout.readline().split())


@pytest.mark.parametrize(("address", "from_there"), [("127.0.0.1", "ECONNREFUSED"), (HERE, "open")])
def test_mooncake_takes_other_hosts_only_if_its_node_is_not_on_loopback(hosts, address, from_there):
    here, there = hosts
    with running(here, MOONCAKE, address) as server:
        assert server.stdout.readline() == "ready\n"
        table = subprocess.check_output([*here, "ss", "--no-header", "-ltn"], text=True)
        ports = [row.split()[3].rpartition(":")[2] for row in table.splitlines()]
        assert len(ports) == 4  # each engine has one for handshakes and one for data
        assert dial(there, HERE, ports) == {from_there}
        assert dial(here, "127.0.0.1", ports) == {"open"}


@pytest.mark.parametrize("everywhere", ["0.0.0.0", "::"])
@pytest.mark.parametrize("is_local", [True, False], ids=["from this host", "from the other"])
def test_a_host_that_connects_before_the_port_is_closed_fails_the_start(hosts, everywhere, is_local):
    if everywhere == "::" and not os.access("/proc/net/tcp6", os.R_OK):
        pytest.skip("this kernel has no IPv6")
    here, there = hosts
    with running(here, SLOW_TO_RESTRICT, everywhere) as server:
        port = int(server.stdout.readline())
        assert (dial(here, "127.0.0.1", [port]) if is_local else dial(there, HERE, [port])) == {"open"}
        said, _ = server.communicate("\n")
    assert ("restricted; blocking: True" if is_local else f"{THERE} connected to port {port}") in said
