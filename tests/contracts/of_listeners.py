"""What we patch in gRPC, Ray, torch and vLLM so that a private cluster listens on loopback only."""

import inspect
import subprocess
import sys

from ray._private.workers import default_worker
from ray.serve._private import haproxy, haproxy_templates

from ray_epd.configs.haproxy import monitoring_on_loopback
from tests.support.servers import ROOT

_SHOW = """
import os, psutil
from tests.support.listeners import listeners
print(*(listener.is_on_loopback for listener in listeners([psutil.Process()])), flush=True)
os._exit(0)
"""
_IN_A_RAY_WORKER = """
import asyncio, grpc, ray_epd.actors.loopback_servers
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import haproxy
assert isinstance(server := grpc.aio.server(), grpc.aio._server.Server)
add_port_to_grpc_server(server, "[::]:0")
asyncio.get_event_loop().run_until_complete(server.start())
haproxy.start_metrics_wsgi_server(0, None, reuse_port=True)
"""
_IN_A_RANK = """
import psutil, socket
from types import SimpleNamespace
from unittest.mock import MagicMock
from torch.distributed import TCPStore
from vllm.config import KVEventsConfig
from vllm.distributed.kv_events import EventPublisherFactory
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from ray_epd.connectors.plugins import loopback_plugin
from tests.support.listeners import listeners

def check(count):
    assert [listener.is_on_loopback for listener in listeners([psutil.Process()])] == [True] * count

shared = {"is_master": True, "wait_for_workers": False, "multi_tenant": True}
early = TCPStore("127.0.0.1", 0, **shared)
loopback_plugin.install()
TCPStore("127.0.0.1", early.port, **shared).set("key", "early")
store = TCPStore(host_name="127.0.0.1", port=0, **shared)
check(2)
TCPStore("127.0.0.1", store.port, 1, True, multi_tenant=True).set("key", "late")
assert early.get("key") == b"early" and TCPStore("127.0.0.1", store.port).get("key") == b"late"

publisher = EventPublisherFactory.create(KVEventsConfig(enable_kv_cache_events=True, endpoint="tcp://*:*"))
check(3)

class Stock:
    def __init__(self, *_):
        self.server = socket.create_server(("", 0))

KVConnectorFactory.get_connector_class = lambda _: Stock
connector = KVConnectorFactory.create_connector(MagicMock(), SimpleNamespace(), None)
"""


def on_loopback(code):
    """Whether each socket on which a new process listens after this code is closed to other hosts."""
    return subprocess.check_output([sys.executable, "-c", code + _SHOW], cwd=ROOT, text=True).splitlines()[-1].split()


def test_a_ray_worker_imports_our_module_and_serves_servers_then_bind_to_loopback():
    assert "args.worker_preload_modules" in inspect.getsource(default_worker)
    assert on_loopback(_IN_A_RAY_WORKER) == ["True"] * 2


def test_stores_publishers_and_stock_connectors_are_closed_and_a_store_can_still_be_shared():
    assert on_loopback(_IN_A_RANK) == ["True"] * 4


def test_haproxy_is_given_its_config_as_a_file_whose_two_open_ports_we_find():
    assert '"-f", self.config_file_path' in inspect.getsource(haproxy.HAProxyApi)
    template = monitoring_on_loopback(haproxy_templates.HAPROXY_CONFIG_TEMPLATE)
    addresses = [line.split()[1] for line in template.splitlines() if line.split()[:1] == ["bind"]]
    assert addresses == ["unix@{{", "127.0.0.1:{{", "{{", "{{", "127.0.0.1:{{"]
