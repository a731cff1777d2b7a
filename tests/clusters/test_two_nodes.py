"""A Ray cluster of two nodes on this machine, with encoder and decode on one and prefill on the other."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet

from tests.support.checkpoints import checkpoint
from tests.support.faults import LONG, STREAMS, stream
from tests.support.media import IDS, ask, image, tokens
from tests.support.parity import Pair, assert_same, assert_split
from tests.support.sabotage import ENGINE, sabotage
from tests.support.servers import CPU_FLAGS, ROOT, Cluster, eventually, plain
from tests.support.traffic import go_on, steady
from tests.support.verify import assert_verified

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def nodes(request):
    with (
        Cluster(f"--resources={json.dumps({'east': 9})}", session=request.session) as cluster,
        plain(checkpoint("qwen_vl"), CPU_FLAGS) as reference,
    ):
        cluster.add_node(resources={"west": 9})
        yield cluster, reference


@pytest.mark.parametrize("backend", ["mooncake", "p2p"])
def test_embeddings_and_kv_cross_between_nodes(nodes, backend):
    cluster, reference = nodes
    east, west = {"resources": {"east": 1}}, {"resources": {"west": 1}}
    roles = {"encoder": east, "prefill": west, "decode": east}
    with cluster.split(reference.model, engine=CPU_FLAGS, transfer={"backend": backend}, **roles) as split:
        servers = Pair(split, reference.wait())
        _, trace = servers.chat(ask(image(1), image(2, (320, 320)), "Far away?"))
        assert_split(trace, encoded=2, transport=backend)
        assert_split(servers.chat(ask("Again", image(2, (320, 320))))[1], reused=1, transport=backend)
        status = split.status()
        node = {worker["role"]: worker["node"] for worker in status["workers"]}
        assert node["encoder"] == node["decode"] != node["prefill"]
        assert all(pool["bytes_used"] for pool in status["connectors"])
        split.wait_until_idle()

        answer, _ = servers.complete(prompt := tokens(1, 200), max_tokens=70, extra_body=IDS)
        split.wait_until_saved()
        _, trace = servers.complete(prompt + answer["choices"][0]["token_ids"] + tokens(2, 40))
        assert trace["cached_tokens"] == 256 and trace["pool_tokens"] == 64  # what decode made, from the other node
        assert "prefix from another node" in assert_verified(split)[0]


def test_a_stream_outlives_the_node_that_decodes_it(nodes):
    cluster, reference = nodes
    doomed = cluster.add_node(resources={"south": 9})
    roles = {"encoder": {"resources": {"east": 1}}, "prefill": {"resources": {"east": 1}}}
    roles["decode"] = {"resources": {"south": 1}, "engine": ENGINE}
    request = ask(image(3), "Go on."), LONG | STREAMS["plain"]
    on_head = {"ray_actor_options": {"num_cpus": 0, "resources": {"east": 1}}}
    # Serve runs an HTTP proxy on each node that has a replica. Here they share a port, so none may be on that node.
    deployments = [{"name": name} | on_head for name in ("EPDProxy", "Fleet")]
    with cluster.split(reference.model, engine=CPU_FLAGS, deployments=deployments, **roles) as split:
        survivors = {worker["pid"] for worker in split.workers("encoder") + split.workers("prefill")}
        with sabotage(cluster, "slow"), ThreadPoolExecutor(1) as thread:
            answer = thread.submit(stream, split, *request, arrivals := [])
            eventually(lambda: len(arrivals) > 5, period=0.02)
            for process in [*psutil.Process(doomed.pid).children(recursive=True), doomed]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        assert_same(answer.result(), stream(reference.wait(), *request, []))
        assert split.trace(answer.result()["id"])["route"]["decode"].startswith("prefill")
        assert_same(stream(split, *request, []), answer.result())
        cluster.add_node(resources={"south": 9})
        eventually(lambda: [worker["state"] for worker in split.workers("decode")] == ["ready"], 300, 1)
        assert survivors < {worker["pid"] for worker in split.status()["workers"]}
        split.wait_until_idle(timeout=45)


def test_a_node_that_ray_drains_is_left_only_once_the_replacement_is_ready(nodes):
    cluster, reference = nodes
    cluster.add_node(resources={"spot": 9})
    roles = {"encoder": {"replicas": 0}, "prefill": {"replicas": 0}, "decode": {"resources": {"spot": 1}}}
    deployments = [{"name": name, "ray_actor_options": {"resources": {"east": 1}}} for name in ("EPDProxy", "Fleet")]
    with cluster.split(reference.model, engine=CPU_FLAGS, deployments=deployments, **roles) as split:
        (old,) = split.workers("decode")
        cluster.add_node(resources={"spot": 9})
        notice = ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=test", "--deadline-remaining-seconds=900"]
        ray = [Path(sys.executable).parent / "ray", "drain-node", f"--address={cluster.address}"]

        def send(_):
            answer = split.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 16}).raise_for_status()
            return split.trace(answer.json()["id"])

        with steady(send) as traces:
            go_on(traces)
            subprocess.run([*ray, f"--node-id={old['node']}", *notice], env=cluster.environment, check=True)
            eventually(lambda: old["node"] not in {c["node"] for c in split.status()["connectors"]}, 300, 1)
            go_on(traces)
        (new,) = split.workers("decode")
        assert {(t["attempts"], t["route"]["decode"]) for t in traces} == {(1, old["id"]), (1, new["id"])}
        order = [(event["kind"], event["worker"]) for event in split.status()["events"]]
        assert order[-3:] == [("drain", None), ("start", new["id"]), ("drain", old["id"])]


def test_streams_leave_a_node_in_the_30_seconds_after_its_sigterm(nodes):
    cluster, reference = nodes
    doomed = cluster.add_node(resources={"pod": 9})
    roles = {"encoder": {"replicas": 0}, "prefill": {"resources": {"east": 1}, "engine": ENGINE}}
    roles["decode"] = {"resources": {"pod": 1}, "engine": ENGINE}
    on_head = {"ray_actor_options": {"num_cpus": 0, "resources": {"east": 1}}}
    deployments = [{"name": name} | on_head for name in ("EPDProxy", "Fleet")]
    request = ask("Go on."), LONG | STREAMS["plain"] | {"max_tokens": 950}  # 30 ms a token, so it outlasts the node
    with cluster.split(reference.model, engine=CPU_FLAGS, deployments=deployments, **roles) as split:
        with sabotage(cluster, "slow"), ThreadPoolExecutor(1) as thread:
            answer = thread.submit(stream, split, *request, arrivals := [])
            eventually(lambda: arrivals, period=0.02)
            doomed.terminate()
        assert_same(answer.result(), stream(reference.wait(), *request, []))
        assert split.trace(answer.result()["id"])["route"]["decode"].startswith("prefill")
        events = split.status()["events"]
        assert any("its requests move" in event["message"] for event in events)
        assert not any(event["kind"] == "death" and event["worker"].startswith("decode") for event in events)
        doomed.wait(60)


def test_the_ray_data_example_captions_a_folder_and_a_table(nodes, tmp_path):
    cluster, reference = nodes
    (folder := tmp_path / "images").mkdir()
    for n in range(8):
        Image.effect_noise((112, 112), 10 + n).convert("RGB").save(folder / f"{n}.png")
    (folder / "broken.png").write_text("no image")
    paths = sorted(folder.iterdir())
    table = pyarrow.table({"path": map(str, paths), "bytes": [path.read_bytes() for path in paths], "n": range(9)})
    parquet.write_table(table, tmp_path / "images.parquet")
    east, west = {"resources": {"east": 1}}, {"resources": {"west": 1}}
    with cluster.split(reference.model, engine=CPU_FLAGS, encoder=east, prefill=west, decode=east) as split:
        for source in (folder, tmp_path / "images.parquet"):
            command = [
                sys.executable,
                ROOT / "docs/examples/caption_dataset.py",
                source,
                target := f"{source}-captions",
            ]
            subprocess.run(command, env=cluster.environment | {"RAY_ADDRESS": cluster.address}, check=True, timeout=240)
            rows = {Path(row["path"]).name: row for row in parquet.read_table(target).to_pylist()}
            assert "not an image" in rows.pop("broken.png")["error"] and len(rows) == 8
            assert all(row["answer"] is not None and row["error"] is None for row in rows.values())
        assert rows["3.png"]["n"] == 3
        traces = [trace for trace in split.http.get("/epd/requests").json()["requests"] if trace["status"] == 200]
        assert len(traces) == 16 and all(trace["route"]["prefill"] for trace in traces)
        assert {(trace["recomputes"], trace["attempts"]) for trace in traces} == {(0, 1)}
