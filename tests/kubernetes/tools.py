"""Helm, Prometheus and Kubernetes' own programs, as the tests run them."""

import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "configs/helm"
EXAMPLES = {"default": CHART / "values.yaml"} | {path.stem: path for path in sorted(CHART.glob("examples/*.yaml"))}
HOST = "127.0.0.1"


def program(name):
    folders = [os.environ["PATH"], *map(str, ROOT.glob(".venv/tools/*/bin"))]
    found = shutil.which(name, path=os.pathsep.join(folders))
    assert found, f"{name} is not on PATH; `make helm prometheus` installs helm, prometheus and promtool"
    return found


def run(name, *arguments, text=None):
    """Returns the program's output. If it fails, the AssertionError has all that it said."""
    command = [program(name), *arguments]
    done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def template(example="default", release="epd", **values):
    return _template(example, release, yaml.safe_dump(values))


@cache
def _template(example, release, values):
    return run("helm", "template", release, CHART, "--values", EXAMPLES[example], "--values", "-", text=values)


def render(example="default", **values):
    """The chart's objects by kind."""
    return {each["kind"]: each for each in yaml.safe_load_all(template(example, **values)) if each}


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def server(name, folder, options):
    """Runs a program until the block ends. Yields a function that fails with its log if it has exited."""
    log = folder / f"{name}.log"
    with log.open("w") as output:
        command = [program(name), *(f"--{key}={value}" for key, value in options.items())]
        process = subprocess.Popen(command, stdout=output, stderr=output, cwd=folder)

    def assert_running():
        assert process.poll() is None, log.read_text()[-4000:]

    try:
        yield assert_running
    finally:
        process.kill()
        process.wait()
