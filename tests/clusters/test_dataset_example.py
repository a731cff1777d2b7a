"""Repeated runs of the Ray Data example, on real Ray Data and with no model. test_two_nodes.py runs it with one."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from pyarrow import parquet
from ray import serve

from ray_epd.app.client import deploy
from tests.support.servers import ROOT, Cluster, eventually

pytestmark = pytest.mark.full
EXAMPLE = ROOT / "docs/examples/caption_dataset.py"


@serve.deployment(ray_actor_options={"num_cpus": 0})
class Captioner:
    async def exchange(self, *_):
        yield 200, json.dumps({"id": "1", "choices": [{"message": {"content": "An image."}}]}).encode()


application = Captioner.bind()


@pytest.fixture(scope="module")
def cluster(request):
    with Cluster("--num-cpus=3", session=request.session) as cluster:
        applications = [{"name": "epd", "import_path": f"{__name__}:application"}]
        cluster.deploy(deploy.serve_config({}, cluster.port) | {"applications": applications})
        eventually(lambda: cluster.applications()["epd"]["status"] == "RUNNING", 120, 0.5)
        yield cluster


def test_another_run_adds_only_what_is_missing(cluster, tmp_path):
    def run():
        command = [sys.executable, EXAMPLE, "images", "captions"]
        environment = cluster.environment | {"RAY_ADDRESS": cluster.address}
        return subprocess.run(command, cwd=tmp_path, env=environment, timeout=120, check=False).returncode

    (images := tmp_path / "images").mkdir()
    for names in (["a.png", "b.png"], ["a.png", "b.png"], ["a.png", "b.png", "c.png"]):
        for name in names:
            Image.new("RGB", (8, 8)).save(images / name)
        assert run() == 0
        rows = parquet.read_table(tmp_path / "captions").to_pylist()
        assert sorted((Path(row["path"]).name, row["answer"]) for row in rows) == [(n, "An image.") for n in names]
    for folder in (tmp_path / "captions", tmp_path / "captions-checkpoint"):
        moved = folder.rename(tmp_path / "moved")
        assert run() == 1 and not folder.exists()
        moved.rename(folder)
