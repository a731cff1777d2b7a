"""Our Mooncake transport on the links that only the fake has. tests/transports runs the real engine."""

import asyncio
import os
import threading
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

from ray_epd.connectors.layout.copies import Copies, TransferError, UnsettledError
from ray_epd.connectors.transports import mooncake, rdma
from ray_epd.connectors.transports.mooncake import Mooncake
from tests.support.fake_mooncake import ASCEND_ALIGNMENT, Network

SIZE = 1 << 16


class Rank:
    """A pretend process with a device, and registered memory that is full of `fill`."""

    def __init__(self, network, protocol, fill=0, host="127.0.0.1", environment=None, misaligned=0):
        here = threading.local()
        enter = partial(setattr, here, "device", 0)
        enter()
        raw = np.full(ASCEND_ALIGNMENT + 2 * SIZE, fill, np.uint8)
        self.memory = raw[-raw.ctypes.data % ASCEND_ALIGNMENT + misaligned :][:SIZE]
        with network.process(lambda: getattr(here, "device", None)):
            os.environ.update(environment or {})
            self.transport = Mooncake(host, protocol, enter)
            self.environment = dict(os.environ)
        self.transport.register({self.memory.ctypes.data: SIZE})

    def copies(self, other, pieces=1):
        offsets = np.arange(pieces) * (SIZE // pieces)
        return Copies(
            other.memory.ctypes.data + offsets, self.memory.ctypes.data + offsets, np.full(pieces, SIZE // pieces)
        )

    async def read(self, other, pieces=1):
        await self.transport.read(other.transport.endpoint, self.copies(other, pieces))


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
@pytest.mark.parametrize(("build", "protocol"), [("cuda", "tcp"), ("cuda", "rdma"), ("ascend", "ascend")])
def test_thousands_of_pieces_arrive_and_nothing_is_refused(build, protocol, host):
    network = Network(build)
    source, target = Rank(network, protocol, 7, host), Rank(network, protocol, 0, host)
    asyncio.run(target.read(source, pieces=4096))
    assert (target.memory == 7).all() and network.refusals == []


def test_a_first_connection_between_npus_may_take_as_long_as_ascend_allows():
    network = Network("ascend")
    network.connect_s = 2 * 10  # two tries of ASCEND_CONNECT_TIMEOUT
    source, target = Rank(network, "ascend", 7), Rank(network, "ascend")
    asyncio.run(target.read(source))
    assert (target.memory == 7).all()


def test_settings_of_the_users_own_are_kept_or_refused():
    assert Rank(Network(), "tcp", environment={"MC_TRANSFER_TIMEOUT": "99"}).environment["MC_TRANSFER_TIMEOUT"] == "99"
    patient = Rank(Network("ascend"), "ascend", environment={"ASCEND_CONNECT_TIMEOUT": "100000"})
    assert int(patient.environment["MC_TRANSFER_TIMEOUT"]) > 200
    with pytest.raises(TransferError, match="MC_FORCE_TCP is set"):
        Rank(Network(), "rdma", environment={"MC_FORCE_TCP": "1"})


def test_an_unaligned_region_on_ascend_is_explained():
    with pytest.raises(TransferError, match="aligned to 2 MiB"):
        Rank(Network("ascend"), "ascend", misaligned=512)


@pytest.mark.parametrize(
    ("build", "protocol", "late_s"),
    [("cpu", "tcp", 5), ("cuda", "rdma", 65), ("ascend", "ascend", 2 * (10 + 33))],
)
def test_pages_stay_out_of_use_while_a_piece_that_was_overtaken_may_land(monkeypatch, build, protocol, late_s):
    """A later read succeeds at once, on another lane, card or thread. `late_s` is how long Mooncake keeps trying."""
    network, slept, sleep = Network(build), [], asyncio.sleep
    source, target = Rank(network, protocol, 7), Rank(network, protocol)

    async def pass_time(seconds):
        slept.append(seconds)
        if sum(slept) >= late_s:
            network.land()
        await sleep(0)

    async def main():
        network.fail_next = True
        with pytest.raises(UnsettledError):
            await target.read(source)
        await target.transport.settled(target.copies(source))

    monkeypatch.setattr(asyncio, "sleep", pass_time)
    asyncio.run(main())
    target.memory[:] = 1  # the pages have a new owner
    network.land()
    assert (target.memory == 1).all()


def test_pages_come_back_although_a_dead_npu_fails_each_read_slowly(monkeypatch):
    network = Network("ascend")
    source, target = Rank(network, "ascend", 7), Rank(network, "ascend")
    del network.engines[source.transport.endpoint]

    async def main():
        loop, sleep = asyncio.get_running_loop(), asyncio.sleep
        clock = loop.time
        monkeypatch.setattr(loop, "time", lambda: clock() + 20 * len(network.refusals))  # each is a connect timeout
        monkeypatch.setattr(asyncio, "sleep", lambda _: sleep(0))
        with suppress(UnsettledError):
            await target.read(source)
        await asyncio.wait_for(target.transport.settled(target.copies(source)), 1000)

    asyncio.run(main())
    assert len(network.refusals) == 2


@pytest.fixture
def node(tmp_path, monkeypatch):
    """A GPU node with an active port that it may open."""
    for name in ("_PORTS", "_DEVICES", "_PEERMEM", "_NVIDIA", "_DRIVER"):
        monkeypatch.setattr(rdma, name, tmp_path / name)
    for file in ("_PORTS/mlx5_0/ports/1/state", "_DEVICES/uverbs0", "_NVIDIA"):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text("4: ACTIVE")
    monkeypatch.setattr(rdma.resource, "getrlimit", lambda _: (64 << 10, 64 << 10))
    return tmp_path


@pytest.mark.parametrize(
    ("network", "expected"),
    [
        (Network(nics=0), "could not start with protocol rdma"),
        (Network(dmabuf=False), "`modprobe nvidia-peermem` and set WITH_NVIDIA_PEERMEM=1"),
        (Network("cpu", locked_bytes=SIZE // 2), "`ulimit -l` is 64 KiB"),
    ],
)
def test_rdma_that_does_not_work_is_an_error_with_a_remedy(node, network, expected):
    with pytest.raises(TransferError, match=expected):
        Rank(network, "rdma")


def test_a_node_with_the_closed_driver_registers_through_peermem(node):
    (node / "_PEERMEM").mkdir()
    (node / "_DRIVER").write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  580.65.06")
    Rank(network := Network(dmabuf=False, peermem=True), "rdma")
    assert not network.refusals


def test_a_container_that_sees_the_hosts_ports_but_not_their_devices_is_told(node):
    assert rdma.missing() is None
    (node / "_DEVICES/uverbs0").unlink()
    assert "give the container `--device" in rdma.trial("127.0.0.1", "cuda")


def test_the_image_and_the_makefile_install_what_mooncake_links_against(pytestconfig):
    for file in ("Dockerfile", "Makefile"):
        assert set(mooncake.SYSTEM_LIBRARIES.values()) <= set((pytestconfig.rootpath / file).read_text().split())
    assert "flashinfer download-kernels" in (pytestconfig.rootpath / "Dockerfile").read_text()
