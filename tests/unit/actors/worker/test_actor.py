"""How a worker's actor reaches its server, and how a failure to start is worded. No engine runs."""

import asyncio
import os
import threading
from pathlib import Path

import psutil
import pytest

from ray_epd.actors.engine import failure_diagnosis
from ray_epd.actors.forks import forked_server
from ray_epd.actors.transport_choice import Choice
from ray_epd.actors.worker import actor
from ray_epd.actors.worker.jobs import Jobs
from ray_epd.actors.worker.spec import WorkerSpec
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import parse
from ray_epd.connectors.rpc.wire import CallError

SEE_ABOVE = RuntimeError("Engine core initialization failed. See root cause above.")


@pytest.fixture
def worker(monkeypatch):
    """Makes a worker for a device, with a stub for its server."""
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if not k.startswith("VLLM_")})
    monkeypatch.setattr(actor.ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.setattr(actor, "_SERVER_CLASS", "tests.support.stub_server:StubServer")
    monkeypatch.setattr(forked_server, "ENGINE_MODULES", ())
    return lambda device: actor.Worker(WorkerSpec("decode-0", "decode", 0, parse({"model": "m"}), device, 1))


def test_a_list_of_vllm_plugins_does_not_open_a_private_cluster(worker):
    os.environ["RAY_EPD_CLUSTER"] = "home"
    worker("cuda")
    assert "VLLM_PLUGINS" not in os.environ  # all are loaded
    os.environ["VLLM_PLUGINS"] = "theirs"
    worker("cuda")
    assert os.environ["VLLM_PLUGINS"] == "theirs,ray_epd_loopback"


async def server_process(worker):
    configured = await worker.configure(Choice("p2p", "tcp"))
    assert configured.dtype == "float32"
    return psutil.Process(int(configured.front_end))


@pytest.mark.parametrize(
    ("device", "environment"),
    [
        ("cuda", {}),
        ("npu", {}),
        ("cpu", {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}),
        ("cpu", {"VLLM_CPU_OMP_THREADS_BIND": "auto"}),
    ],
)
def test_a_server_that_is_not_forked_is_called_directly(worker, device, environment):
    async def run(worker):
        assert (await server_process(worker)).pid == os.getpid()
        unpicklable = threading.Lock()
        assert await worker.probe_media(unpicklable) is unpicklable

    os.environ.update(environment)
    asyncio.run(run(worker(device)))


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_calls_take_turns_and_fail_alike_in_the_actor_and_in_a_fork(worker, device):
    async def run(worker):
        await server_process(worker)
        assert await asyncio.gather(*map(worker.probe_media, "abc")) == list("abc")
        with pytest.raises(DeploymentError, match=r"^the layouts differ$"):
            await worker.probe(None, 0)
        with pytest.raises(DeploymentError, match=r"^KeyError\('no such adapter'\)$"):
            await worker.add_lora(b"")

    asyncio.run(run(worker(device)))


def test_a_forked_server_has_its_workers_name_and_its_death_is_explained(worker, capfd):
    async def run(worker):
        assert (await server_process(worker)).cmdline()[0] == "ray-epd::decode-0"
        with pytest.raises(DeploymentError, match=r"^the engine did not start: MemoryError: last words$"):
            await worker.load("")
        with pytest.raises(DeploymentError, match=r"^it cannot load an embedding: its server process has died$"):
            await worker.probe_media("sample")

    asyncio.run(run(worker("cpu")))


def test_a_failed_import_is_passed_on_by_its_root_cause(worker, monkeypatch, tmp_path):
    Path(tmp_path, "broken.py").write_text("raise ImportError('no kernels') from OSError('no libnuma\\nat all')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(forked_server, "ENGINE_MODULES", ("broken",))
    monkeypatch.setattr(failure_diagnosis, "_LOGS", ())
    with pytest.raises(DeploymentError, match=r"^vLLM cannot be imported: OSError: no libnuma$"):
        asyncio.run(server_process(worker("cpu")))


@pytest.fixture
def failing(worker, monkeypatch, tmp_path):
    """Makes a worker with the real server, whose engine logs a text and then has its client raise an error."""
    log = tmp_path / "log"
    log.write_text("ImportError: of an optional module, long before\n")
    monkeypatch.setattr(failure_diagnosis, "_LOGS", (log,))
    from ray_epd.actors.worker import server  # it imports vLLM

    monkeypatch.setattr(server.resource_tracker, "start_apart", lambda: None)

    def make(logged, error):
        def fail(*_):
            log.write_text(log.read_text() + logged)
            raise error

        made = worker("cuda")
        made._server = real = server.WorkerServer(made._spec, os.getpid())
        real._jobs, real._add_preprocessors = Jobs(), lambda: None
        real._start_engine, real._try_media, real._vital = fail, lambda _: asyncio.to_thread(fail), []
        return made

    return make


def caused_by(cause, error):
    error.__cause__ = cause
    return error


@pytest.mark.ci
@pytest.mark.parametrize(
    ("logged", "error", "expected"),
    [
        ("(EngineCore) ValueError: no room for the KV cache\n", SEE_ABOVE, "ValueError: no room for the KV cache"),
        ("", SEE_ABOVE, repr(SEE_ABOVE)),
        ("", ValueError("bad executor\nin detail"), "ValueError: bad executor"),
        ("", caused_by(OSError("no port"), RuntimeError("no client")), "OSError: no port"),
    ],
)
def test_a_failed_load_names_its_root_cause(failing, logged, error, expected):
    with pytest.raises(DeploymentError) as raised:
        asyncio.run(failing(logged, error).load(""))
    assert str(raised.value) == f"the engine did not start: {expected}"


@pytest.mark.ci
@pytest.mark.parametrize(
    ("logged", "error", "expected"),
    [
        ("RuntimeError: no kernel\n", CallError("it failed"), "it failed (RuntimeError: no kernel)"),
        ("", CallError("it failed"), "it failed"),
        ("", ValueError("no size"), "ValueError('no size') (ValueError: no size)"),
    ],
)
def test_a_failed_media_probe_names_its_root_cause(failing, logged, error, expected):
    with pytest.raises(DeploymentError) as raised:
        asyncio.run(failing(logged, error).probe_media(None))
    assert str(raised.value) == f"it cannot encode a test image or audio clip: {expected}"
