"""The commands of the README, as a user runs them."""

import json
import os
import re
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest
import yaml

from ray_epd.actors.cpu.defaults import cpu_defaults
from ray_epd.app.client.local_cluster import descendants, free_port, kill_descendants, private_environment
from ray_epd.configs.schema import parse
from tests.support.media import ask, image
from tests.support.parity import assert_split
from tests.support.processes import survivors
from tests.support.servers import ROOT, SMOLVLM, Split, eventually, no_shared_memory_left

BIN = Path(sys.executable).parent


@pytest.fixture
def config(tmp_path):
    """The repository's own, on a free port."""
    deployment = yaml.safe_load((ROOT / "serve_config.yaml").read_text())
    port = deployment["http_options"]["port"] = free_port()
    deployment["applications"][0]["args"]["routing"] = {"split": "always"}  # or an idle decode worker would do all
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(deployment))
    return tmp_path / "config.yaml", Split(f"http://127.0.0.1:{port}", SMOLVLM)


@pytest.fixture
def no_shared_memory_is_left():
    with no_shared_memory_left():
        yield


def in_foreground(command, **options):
    """A shell has background jobs ignore Ctrl-C, and these tests may run in one."""
    return subprocess.Popen(["env", "--default-signal=INT", *command], process_group=0, **options)


def interrupt(process):
    """Sends Ctrl-C as a terminal does, and returns the processes that outlive it."""
    family = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGINT)
    process.wait(120)
    return survivors(family, 30)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["demo", "--image", "missing.png"], "epd: --image: .*missing.png"),
        (["serve", "missing.yaml"], "epd: cannot read missing.yaml"),
        (["scale"], "epd: give at least one of --encoder"),
        (["serve", "typo.yaml"], "epd: the config has mistakes:\n  engine.dtyp: .* 'dtype'\n$"),
    ],
)
def test_a_mistake_ends_the_command_before_ray_starts(tmp_path, arguments, expected):
    application = {"import_path": "ray_epd.app:build", "args": {"model": "m", "engine": {"dtyp": "half"}}}
    (tmp_path / "typo.yaml").write_text(yaml.safe_dump({"applications": [application]}))
    result = subprocess.run([BIN / "epd", *arguments], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (1, "") and re.match(expected, result.stderr)


def test_epd_status_names_the_address_where_nothing_listens():
    url = f"http://127.0.0.1:{free_port()}"
    result = subprocess.run([BIN / "epd", "status", "--url", url], capture_output=True, text=True, check=False)
    assert result.returncode == 1 and result.stderr.startswith(f"epd: no answer from {url}")


def test_epd_version_names_the_release():
    assert re.fullmatch(r"ray-epd \d\S+\n", subprocess.check_output([BIN / "epd", "--version"], text=True))


@pytest.mark.ci
def test_epd_doctor_finds_this_install_sound_and_a_config_too_large():
    command = [BIN / "epd", "doctor", ROOT / "configs/gpu-rdma.yaml"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    levels = {topic: level for level, topic in re.findall(r"^(\w+) +([\w ]+):", result.stdout, re.M)}
    assert [levels[topic] for topic in ("Ray", "vLLM", "torch", "Mooncake", "config")] == ["ok"] * 5
    assert (result.returncode, levels["fit"]) == (1, "PROBLEM")


@pytest.mark.full
@pytest.mark.parametrize("until", ["configuring", "curl "])
def test_epd_serve_prints_a_working_curl_line_and_ctrl_c_leaves_nothing(config, until, no_shared_memory_is_left):
    process = in_foreground([BIN / "epd", "serve", config[0]], stdout=subprocess.PIPE, text=True)
    try:
        line = next(line for line in process.stdout if until in line)
        if line.startswith("curl"):
            assert json.loads(subprocess.check_output(line, shell=True))["choices"][0]["message"]["content"]
        else:
            assert config[1].http.get("/health").status_code == 503
    finally:
        assert interrupt(process) == []


@pytest.mark.full
def test_serve_run_starts_its_own_ray_and_ctrl_c_leaves_nothing(config, tmp_path, no_shared_memory_is_left):
    path, server = config
    environment = private_environment(tmp_path) | {"RAY_ADDRESS": "local"}
    process = in_foreground([BIN / "serve", "run", path], env=environment, cwd=tmp_path)
    try:
        eventually(server.healthy, timeout=400, period=1)
        answer = server.openai.chat.completions.create(model=SMOLVLM, messages=ask(image(1), "Hm?"), max_tokens=4)
        assert_split(server.trace(answer.id), encoded=1)
        assert interrupt(process) == []
        assert descendants(tmp_path) == []
    finally:
        kill_descendants(tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_install_outside_the_checkout(tmp_path, source, no_shared_memory_is_left):
    """The new environment borrows this one's dependencies, but not its ray-epd."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (site,) = (tmp_path / "env").glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    package = f"git+file://{ROOT}"
    if source == "wheel":
        subprocess.run([BIN / "uv", "build", "--out-dir", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("*.whl")
    subprocess.run(
        [BIN / "uv", "pip", "install", "--python", tmp_path / "env/bin/python", "--no-deps", package], check=True
    )
    output = subprocess.check_output([tmp_path / "env/bin/epd", "demo"], cwd=tmp_path, text=True)
    in_float32 = cpu_defaults(parse({"model": SMOLVLM}), "encoder")["dtype"] == "float32"  # else in bfloat16
    embeddings = f"{147_456 if in_float32 else 73_728:,} bytes of embeddings"
    assert re.search(rf"A: \w.*\nencode .* {embeddings}\nprefill .*\ntransfer .* by mooncake\ndecode ", output, re.S)
