import os
import re
import subprocess

import pytest

from ray_epd.app.cli.doctor_ingress import judge
from ray_epd.configs import haproxy
from ray_epd.configs.file import ServeFile
from ray_epd.configs.schema import parse
from tests.support.servers import ROOT

ON = {haproxy.SWITCH: "1", **haproxy.settings()}
LARGE = {"decode": {"replicas": 2, "engine": {"tensor_parallel_size": 2}}}


@pytest.mark.parametrize(
    ("args", "device", "variables", "words"),
    [
        ({}, "cuda", {}, None),
        (LARGE, "cpu", {}, None),
        (LARGE, "cuda", {}, "the tokens of 4 devices"),
        (LARGE, "npu", {haproxy.SWITCH: "0"}, "the tokens of 4 devices"),
        (LARGE, "cuda", ON, None),
        ({}, "cuda", {name: ON[name] for name in ON if name != haproxy.HARD_STOP}, "cuts the streams"),
        ({"proxy": {"max_replicas": 4}}, "cuda", ON, "admit 4096 requests"),
        ({"proxy": {"max_replicas": 4}}, "cuda", ON | {haproxy.CONNECTIONS: "20000"}, None),
    ],
)
def test_what_would_hold_up_or_cut_streams_is_named(args, device, variables, words):
    served = ServeFile({}, parse({"model": "any"} | args), None, 8000, "/")
    warnings = [finding.seen for finding in judge(served, device, variables) if finding.level != "ok"]
    assert [words in seen for seen in warnings] == [True] if words else not warnings


@pytest.mark.parametrize("path", ["Dockerfile", "docs/operating.md"])
def test_each_way_to_start_a_cluster_has_the_same_variables(path):
    for name, value in (ON | {haproxy.BINARY: f".*{haproxy.COMMAND}"}).items():
        assert re.search(rf"{name}={value}\b", (ROOT / path).read_text())


def test_our_command_becomes_rays_haproxy():
    said = subprocess.check_output([ON[haproxy.BINARY], "-v"], env=os.environ | ON, text=True, timeout=30)
    assert said.startswith("HAProxy version")
