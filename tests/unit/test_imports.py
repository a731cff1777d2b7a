"""The import rules of docs/architecture.md."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LAYERS = ["app", "actors", "connectors", "configs"]
SOURCES = sorted(path.relative_to(ROOT).as_posix() for layer in LAYERS for path in (ROOT / layer).rglob("*.py"))
MAY_IMPORT_VLLM = {
    "app/fingerprints.py",
    "app/front_end.py",
    "app/media_cache.py",
    "app/media_checks.py",
    "app/media_decode.py",
    "app/media_download.py",
    "app/media_fetch.py",
    "app/media_keys.py",
    "app/media_memory.py",
    "app/relay.py",
    "app/rendered_media.py",
    "app/request_checks.py",
    "app/request_metrics.py",
    "app/stalls.py",
    "app/validation.py",
    "app/vllm_request.py",
    "actors/engine.py",
    "actors/engine_config.py",
    "actors/probe.py",
    "actors/scheduler_limits.py",
    "connectors/ec_plugin.py",
    "connectors/kv_plugin.py",
    "connectors/prefix_plugin.py",
    "connectors/prefix_store.py",
    "connectors/replay_plugin.py",
    "connectors/replay_v1_plugin.py",
    "connectors/vllm_layout.py",
}
NEED_ONLY_TORCH_AND_NUMPY = {
    f"connectors/{name}.py"
    for names in (
        ("background", "layout", "planes", "copies", "planner", "page_format"),
        ("streams", "device", "crossing", "page_copier", "pool_map", "collectives", "channel", "mooncake", "rdma"),
    )
    for name in names
}


def imports(source):
    for node in ast.walk(ast.parse((ROOT / source).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{source} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("source", SOURCES)
def test_imports_run_one_way(source):
    used = {name[1] for name in imports(source) if name[0] == "ray_epd"}
    assert used <= set(LAYERS[LAYERS.index(source.partition("/")[0]) :])


def test_only_the_named_modules_import_vllm():
    assert {source for source in SOURCES if any(name[0] == "vllm" for name in imports(source))} == MAY_IMPORT_VLLM


def test_connectors_and_configs_know_nothing_of_ray():
    assert not [
        s for s in SOURCES if s.startswith(("connectors", "configs")) and any(n[0] == "ray" for n in imports(s))
    ]


@pytest.mark.parametrize("source", sorted(NEED_ONLY_TORCH_AND_NUMPY))
def test_layouts_planner_and_transports_stand_alone(source):
    from sys import stdlib_module_names

    for name in imports(source):
        ours = name[0] == "ray_epd" and f"{name[1]}/{name[2]}.py" in NEED_ONLY_TORCH_AND_NUMPY
        assert ours or name[0] in {"torch", "torch_npu", "numpy", "mooncake", *stdlib_module_names}, name
