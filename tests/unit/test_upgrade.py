"""The parts of `make test-vllm`, on small stand-ins for vLLM and for the package index."""

import os
import subprocess
import sys

import pytest

from ray_epd.configs.vllm_args import Installed
from tests.upgrade import __main__ as upgrade
from tests.upgrade import failures, overlay

FAILING = """import pytest

@pytest.fixture
def servers():
    try:
        raise KeyError("the cause")
    except KeyError as error:
        raise RuntimeError("it did not start") from error

def test_one(servers): ...
def test_two(servers): ...
def test_three(): assert 1 == 2
def test_four(): ...
"""


def add_package(folder, name, version, *requirements):
    (info := folder / f"{name}-{version}.dist-info").mkdir()
    fields = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {text}" for text in requirements)]
    (info / "METADATA").write_text("\n".join(fields))
    (info / "RECORD").write_text(f"{info.name}/METADATA,,\n")


def test_it_adds_what_we_lack_or_have_too_old_and_names_what_it_leaves(tmp_path, monkeypatch):
    index = {"pyyaml>=99": ("pyyaml", "99", "its_helper"), "its-helper": ("its_helper", "1")}

    def install(requirement, folder):
        if requirement not in index:
            raise overlay.BuildError(requirement)
        add_package(folder, *index[requirement])

    monkeypatch.setattr(overlay, "install", install)
    met = ["numpy", "absent; extra == 'bench'", "absent; sys_platform == 'win32'"]
    add_package(tmp_path, "vllm", "1", *met, "PyYAML>=99", "torch==99", "nvidia-new", "only_source")
    added, left = overlay.add_dependencies(tmp_path)
    assert added == ["its-helper 1", "pyyaml 99"]
    assert left == ["nvidia-new", "only-source (no wheel could be installed)", "torch==99"]


@pytest.mark.parametrize(
    ("tag", "commits", "version"),
    [
        ("v0.36.0", 0, "0.36.0"),
        ("v0.36.0", 2, "0.36.1.dev2"),
        ("v0.37.0rc1", 1, "0.37.0rc2.dev1"),
        (None, 0, "0.1.dev1"),
    ],
)
def test_a_checkout_is_named_after_its_last_tag_and_is_not_written_to(tmp_path, tag, commits, version):
    def git(*arguments):
        author = ["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
        subprocess.run(["git", "-C", checkout, *author, *arguments], check=True, capture_output=True, env=clean)

    checkout, folder = tmp_path / "checkout", tmp_path / "overlay"
    clean = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    for file, text in {"vllm/__init__.py": "", "requirements/common.txt": "-r other.txt\ntorch>99  # why\n"}.items():
        (checkout / file).parent.mkdir(parents=True)
        (checkout / file).write_text(text)
    if tag:
        commit = ("commit", "--allow-empty", "-m", "A change")
        for command in (("init",), commit, ("tag", tag), *[commit] * commits):
            git(*command)
    assert overlay.build(str(checkout), folder) == ([], ["torch>99"])
    assert Installed.at(folder / "vllm").version == version
    assert [path.name for path in (checkout / "vllm").iterdir()] == ["__init__.py"]


def test_what_is_no_version_wheel_or_checkout_is_refused(tmp_path):
    with pytest.raises(overlay.BuildError, match="is not a version such as"):
        overlay.build(str(tmp_path / "missing.whl"), tmp_path / "overlay")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {"of_a.py": "import gone", "of_b.py": FAILING},
            [
                "of_a: ModuleNotFoundError: No module named 'gone'",
                "of_b.test_one and 1 more: RuntimeError: it did not start",
                "of_b.test_three: assert 1 == 2",
            ],
        ),
        ({"of_a.py": "import os\nos._exit(7)"}, ["pytest ended with status 7: "]),
        ({"of_a.py": "def test_sound(): ..."}, []),
    ],
)
def test_each_distinct_error_is_one_line(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(upgrade, "FOLDER", tmp_path)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    arguments = [*map(tmp_path.joinpath, files), *upgrade.interpreter.BRIEFLY, "--continue-on-collection-errors"]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert upgrade.run_pytest("run", [*arguments, f"--rootdir={tmp_path}"], environment) == expected


def test_the_changes_to_one_definition_share_a_line():
    changes = ["vllm.a:A: the field `x` is new", "vllm.b:f: it is gone", "vllm.a:A: the field `y` is gone"]
    assert failures.of_source(changes) == [f"{changes[0]}; the field `y` is gone", changes[1]]


def test_the_later_steps_start_in_spite_of_changes_to_the_source(tmp_path):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/__init__.py").touch()
    check = "from ray_epd.connectors.upstream.registry import *; check_libraries(allow_untested_vllm=True)"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}

    def starts():
        return not subprocess.run(
            [sys.executable, "-c", check], env=environment, capture_output=True, check=False
        ).returncode

    assert not starts()
    (tmp_path / "sitecustomize.py").write_text(upgrade.IGNORE_SOURCE_CHANGES)
    assert starts()
