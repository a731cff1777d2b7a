"""The rules of the source tree, as docs/architecture.md and each package's `__init__.py` state them."""

import ast
import re
import shutil
import subprocess
import sys
import zipfile
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LAYERS = ["app", "actors", "connectors", "configs"]
SOURCES = sorted(path.relative_to(ROOT).as_posix() for layer in LAYERS for path in (ROOT / layer).rglob("*.py"))
SUBPACKAGES = sorted({source.rpartition("/")[0] for source in SOURCES} - set(LAYERS))
MAY_IMPORT_VLLM = {
    "actors/cpu/patch_hook.py",
    "actors/cpu/patches.py",
    "actors/engine/client.py",
    "actors/engine/config.py",
    "actors/engine/encoding.py",
    "actors/engine/preflight.py",
    "actors/engine/dry_run.py",
    "actors/engine/scheduler_limits.py",
    "actors/engine/step_outputs.py",
    "actors/media/decoding.py",
    "actors/media/images.py",
    "actors/media/preprocessor.py",
    "actors/media/processes.py",
    "actors/media/processor.py",
    "actors/media/video.py",
    "actors/worker/probe.py",
    "app/proxy/media/cache.py",
    "app/proxy/media/checks.py",
    "app/proxy/media/decode.py",
    "app/proxy/media/download.py",
    "app/proxy/media/fetch.py",
    "app/proxy/media/files/chat.py",
    "app/proxy/media/files/outlines.py",
    "app/proxy/media/files/reading.py",
    "app/proxy/media/keys.py",
    "app/proxy/media/memory.py",
    "app/proxy/media/processing.py",
    "app/proxy/media/rendered.py",
    "app/proxy/vllm_api/build.py",
    "app/proxy/vllm_api/engine_client.py",
    "app/proxy/vllm_api/fingerprints.py",
    "app/proxy/vllm_api/llm.py",
    "app/proxy/vllm_api/metering.py",
    "app/proxy/vllm_api/patches/grammars.py",
    "app/proxy/vllm_api/patches/long_text.py",
    "app/proxy/vllm_api/patches/refusals.py",
    "app/proxy/vllm_api/patches/stalls.py",
    "app/proxy/vllm_api/patches/validation.py",
    "app/proxy/vllm_api/request.py",
    "app/proxy/vllm_api/request_checks.py",
    "app/proxy/vllm_api/request_metrics.py",
    "connectors/plugins/ec_plugin.py",
    "connectors/plugins/kv_plugin.py",
    "connectors/plugins/loopback_plugin.py",
    "connectors/plugins/prefix_plugin.py",
    "connectors/plugins/prefix_store.py",
    "connectors/plugins/rank_plugin.py",
    "connectors/plugins/replay_plugin.py",
    "connectors/plugins/replay_v1_plugin.py",
    "connectors/plugins/scheduler/chunk_sizer.py",
    "connectors/plugins/scheduler/overtaking.py",
    "connectors/plugins/scheduler/draft_padding.py",
    "connectors/plugins/scheduler/step_timer.py",
    "connectors/plugins/scheduler_plugin.py",
    "connectors/plugins/vllm_layout.py",
}
NEED_ONLY_TORCH_AND_NUMPY = {  # since `make test-device` runs where nothing else is installed
    source
    for source in SOURCES
    if source.startswith(("connectors/layout", "connectors/device", "connectors/transports"))
} - {
    "connectors/layout/prefix_keys.py",
    *(f"connectors/transports/{name}.py" for name in ("p2p", "trial", "trial_process")),
} | {
    "connectors/rpc/__init__.py",
    "connectors/rpc/background.py",
}


def nodes(source):
    return ast.walk(ast.parse((ROOT / source).read_text()))


def imports(source):
    for node in nodes(source):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{source} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def file_of(name):
    """The source that defines a dotted name of ours, or None."""
    for length in (len(name), len(name) - 1):
        path = "/".join(name[1:length])
        for source in (f"{path}.py", f"{path}/__init__.py"):
            if source in SOURCES:
                return source
    return None


IMPORTED = {source: {file_of(name) for name in imports(source) if name[0] == "ray_epd"} for source in SOURCES}


def part_of(package, source):
    """The name of the package's own module or sub-package that holds this source, or None."""
    if source.startswith(f"{package}/"):
        return source.removeprefix(f"{package}/").partition("/")[0].removesuffix(".py")
    return None


def imports_among(package):
    """For each of a package's modules and sub-packages, the others that it imports."""
    graph = defaultdict(set)
    for source, used in IMPORTED.items():
        if part := part_of(package, source):
            graph[part] |= {part_of(package, other) for other in used} - {part, None}
    return graph


def test_imports_run_down_the_four_layers():
    for source, used in IMPORTED.items():
        below = tuple(LAYERS[LAYERS.index(source.partition("/")[0]) :])
        assert all(other.startswith(below) for other in used), source


@pytest.mark.parametrize("package", SUBPACKAGES)
def test_a_package_imports_from_its_neighbours_only_what_it_says(package):
    parent, _, own = package.rpartition("/")
    docstring = ast.get_docstring(ast.parse((ROOT / package / "__init__.py").read_text()))
    said = re.search(rf"May import from {Path(parent).name}: ([^.]+)\.", docstring)
    assert said, "its docstring must say what it may import"
    assert imports_among(parent)[own] <= set(re.findall(r"\w+", said[1])) - {"nothing"}


def test_no_import_runs_in_a_circle():
    modules = {source: used - {source} for source, used in IMPORTED.items()}
    for graph in (modules, *map(imports_among, LAYERS + SUBPACKAGES)):
        assert set(TopologicalSorter(graph).static_order()) == set(graph)


@pytest.mark.parametrize("package", LAYERS + SUBPACKAGES)
def test_a_package_has_about_a_dozen_modules_at_most(package):
    assert len(list((ROOT / package).glob("[!_]*.py"))) <= 13


def test_no_class_name_is_used_twice():
    homes = defaultdict(list)
    for source in SOURCES:
        for node in nodes(source):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(source)
    assert not {name: sources for name, sources in homes.items() if len(sources) > 1}


def test_module_paths_in_strings_exist():
    """vLLM, Ray and our child processes import these by name, so no other check would see a wrong one."""
    for source in [*SOURCES, "Dockerfile", "pyproject.toml", "docs/api.md"]:
        for path in re.findall(rf"ray_epd\.(?:{'|'.join(LAYERS)})[\w.]*\w", (ROOT / source).read_text()):
            name = path.split(".")
            assert (home := file_of(name)), f"{path} in {source}"
            assert name[-1] in home or name[-1] in (ROOT / home).read_text(), f"{path} in {source}"


def test_imports_in_scripts_that_are_held_in_strings_exist():
    for source in SOURCES:
        for module, name in re.findall(r"from (ray_epd[\w.]+) import (\w+)", (ROOT / source).read_text()):
            assert (home := file_of([*module.split("."), name])), f"{module} in {source}"
            assert name in home or re.search(rf"\b{name}\b", (ROOT / home).read_text()), f"{name} in {source}"


def test_only_the_named_modules_import_vllm():
    assert {source for source in SOURCES if any(name[0] == "vllm" for name in imports(source))} == MAY_IMPORT_VLLM


def test_the_package_imports_no_test_tools():
    assert not [source for source in SOURCES if any(name[0] in ("unittest", "pytest") for name in imports(source))]


def test_connectors_and_configs_know_nothing_of_ray():
    assert not [
        s for s in SOURCES if s.startswith(("connectors", "configs")) and any(n[0] == "ray" for n in imports(s))
    ]


@pytest.mark.parametrize("source", sorted(NEED_ONLY_TORCH_AND_NUMPY))
def test_layouts_planner_and_transports_stand_alone(source):
    assert IMPORTED[source] <= NEED_ONLY_TORCH_AND_NUMPY
    for name in imports(source):
        assert name[0] in {"ray_epd", "torch", "torch_npu", "numpy", "mooncake", *sys.stdlib_module_names}, name


_IMPORT_ALL = """
import importlib, sys
for name in sys.argv[2:]:
    file = importlib.import_module(name).__file__
    assert file.startswith(sys.argv[1]), f"{name} came from {file}"
"""


@pytest.mark.ci
def test_a_built_wheel_has_every_file_and_every_module_imports_from_it(tmp_path):
    """An editable install finds a package that pyproject.toml has left out."""
    tree, site = tmp_path / "tree", tmp_path / "site"
    for layer in LAYERS:
        shutil.copytree(ROOT / layer, tree / layer, ignore=shutil.ignore_patterns("__pycache__"))
    files = {f"ray_epd/{path.relative_to(tree)}" for path in tree.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tree)
    subprocess.run([sys.executable, "-m", "uv", "build", "--quiet", "--wheel", "-o", tmp_path, tree], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if name.startswith("ray_epd/")} == files
        wheel.extractall(site)
    modules = [
        "ray_epd." + source.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for source in SOURCES
    ]
    subprocess.run([sys.executable, "-c", _IMPORT_ALL, site, *modules], cwd=site, check=True)
