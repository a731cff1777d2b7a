"""What we use of the insides of Ray, torch and Python. Nothing here starts a cluster."""

import argparse
import inspect
import os
import subprocess
import sys
from datetime import timedelta
from fnmatch import fnmatch
from pathlib import Path
from unittest.mock import MagicMock, patch

import torch.distributed as dist
from ray._common.constants import HEAD_NODE_RESOURCE_NAME
from ray._private import node, ray_logging, state
from ray.scripts import scripts
from ray.serve import context
from ray.serve._private.client import ServeControllerClient
from ray.serve._private.controller import ServeController
from ray.serve._private.thirdparty.get_asgi_route_name import extract_route_patterns, get_asgi_route_name
from ray.serve.config import HTTPOptions
from ray.util import placement_group
from starlette.routing import Route

from ray_epd.actors.engine import config as engine_config
from ray_epd.app.proxy.http.route_names import NamedRoutes
from tests.support.servers import eventually

_LEAK = """
import os
from multiprocessing import resource_tracker, shared_memory
from ray_epd.actors.engine.resource_tracker import start_apart
start_apart()
ours = resource_tracker._resource_tracker._fd
memory = shared_memory.SharedMemory(create=True, size=1)
print(memory.name, resource_tracker.getfd() == ours, flush=True)
os._exit(0)
"""


def test_serves_client_knows_the_url_and_the_host():
    inspect.signature(context._get_global_client).bind()
    with patch("ray.get", side_effect=[HTTPOptions(host="127.0.0.1"), "http://127.0.0.1:8000"]):
        client = ServeControllerClient(MagicMock())
    assert (client.http_config.host, client.root_url) == ("127.0.0.1", "http://127.0.0.1:8000")


def test_serves_client_reads_and_takes_a_config_as_the_dashboard_does():
    inspect.signature(ServeControllerClient.get_serve_details).bind("self")
    assert inspect.signature(ServeController.apply_config).bind("self", "schema").arguments["config"] == "schema"


def test_ray_tells_which_nodes_drain_and_what_each_has_free():
    inspect.signature(state.state.get_draining_nodes).bind()
    inspect.signature(state.available_resources_per_node).bind()
    inspect.signature(placement_group).bind([], "STRICT_PACK", _soft_target_node_id="")


def test_serve_names_a_request_by_the_routes_that_we_show_it():
    app = NamedRoutes(None, [Route("/epd/logs/{worker}", print)])
    assert {"/epd/logs/{worker}", "/v1/completions"} < {pattern.path for pattern in extract_route_patterns(app)}
    requests = [("GET", "/epd/logs/a"), ("POST", "/v1/completions"), ("GET", "/unknown")]
    names = [get_asgi_route_name(app, {"type": "http", "method": method, "path": path}) for method, path in requests]
    assert names == ["/epd/logs/{worker}", "/v1/completions", None]


def test_an_actors_log_is_named_after_its_pid_in_the_sessions_folder():
    with patch("ray._private.worker._global_node"), patch("ray.get_runtime_context"):
        assert fnmatch(ray_logging.get_worker_log_file_name("WORKER"), f"worker-*-{os.getpid()}")
    assert 'os.path.join(self._session_dir, "logs")' in inspect.getsource(node.Node)


def test_the_head_node_has_the_resource_that_we_ask_for():
    assert HEAD_NODE_RESOURCE_NAME == "node:__internal_head__"


def test_ray_start_takes_its_two_fixed_ports_from_where_we_change_them():
    assert [option.default for option in scripts.start.params if option.name == "dashboard_port"] == [8265]
    assert callable(scripts.get_ray_client_dependency_error)
    assert "get_ray_client_dependency_error() is None" in inspect.getsource(scripts.start.callback)


def test_a_process_groups_options_take_a_device_and_a_timeout():
    """The options are compiled classes, which refuse an attribute that they lack."""
    gloo = dist.ProcessGroupGloo._Options()
    gloo._devices, gloo._timeout = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")], timedelta(seconds=5)
    assert dist.ProcessGroupGloo(dist.HashStore(), 0, 1, gloo).options._timeout == timedelta(seconds=5)
    if dist.is_nccl_available():
        dist.ProcessGroupNCCL.Options()._timeout = timedelta(days=365)


def test_argparse_tells_how_a_flag_takes_its_values():
    parser = argparse.ArgumentParser()
    repeated = parser.add_argument_group().add_argument("--repeated", action="append")
    assert parser._option_string_actions["--repeated"] is repeated and isinstance(repeated, argparse._AppendAction)
    assert list(engine_config._words(parser, "repeated", [1, 2])) == ["--repeated=1", "--repeated=2"]


def test_python_uses_the_resource_tracker_that_we_start():
    name, kept = subprocess.check_output([sys.executable, "-c", _LEAK], text=True, stderr=subprocess.DEVNULL).split()
    assert kept == "True"
    eventually(lambda: not Path("/dev/shm", name).exists())
