"""Nothing replaces an attribute of a library but through a `Patch`, and every `Patch` is applied somewhere."""

import ast
import re
from contextlib import suppress
from importlib import import_module

import pytest

from ray_epd.connectors.upstream.entries import Patch
from tests.unit.test_imports import ROOT, SOURCES

# What looks like a patch, and is none.
NO_PATCHES = {
    # Attributes of objects of ours
    "actors/weights/adapters.py: held.expiry",
    "app/proxy/admission/guard.py: self._capacity.limits",
    "app/proxy/http/proxy.py: self._membership.own_problem",
    "app/proxy/observe/metrics.py: trace.on_stage",
    "app/proxy/tenants/directory.py: trace.on_end",
    "app/proxy/vllm_api/engine_client.py: exchange.afterwards",
    "app/proxy/vllm_api/llm.py: relay.end",
    "configs/schema.py: copy._release",
    "configs/schema.py: copy._vllm_version",
    # A field of our own copy of a config
    "actors/engine/config.py: config.parallel_config",
    "actors/media/processor.py: model.multimodal_config",
    # Private settings of objects that we have just made. Each is a PrivateName.
    "actors/engine/config.py: engine._api_process_count",
    "app/proxy/vllm_api/patches/validation.py: field._type_adapter",
    "connectors/transports/collectives.py: options._devices",
    "connectors/transports/collectives.py: options._timeout",
    # A module that cannot be imported on this node
    "app/proxy/http/ascend_driver.py: sys.modules['torch_npu']",
}
_VALUES = ("max", "min", "replace", "msgspec.structs.replace", "structs.replace")  # what these return is no wrapper


def patches_in(text):
    """Yields each place that may patch a library.

    That is every use of `setattr` or of an object's dict, and every assignment to an attribute that is not the
    object's own, if its owner was imported, its name is private, or its value is a function or a class.
    """
    nodes = list(ast.walk(ast.parse(text)))
    imported = {
        (alias.asname or alias.name).partition(".")[0]
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)}

    def is_code(value):
        if isinstance(value, ast.Call):
            wrappers = ("partial", "staticmethod", "classmethod", "property", "MethodType")
            return ast.unparse(value.func) in wrappers or any(map(is_code, value.args))
        if isinstance(value, ast.Tuple):
            return any(map(is_code, value.elts))
        return isinstance(value, ast.Lambda) or ast.unparse(value).removeprefix("self.") in defined

    for node in nodes:
        if isinstance(node, ast.Constant) and re.match(r"\s*(from \S+ )?import ", str(node.value)):  # a script
            with suppress(SyntaxError):
                yield from patches_in(node.value)
        if isinstance(node, ast.Call) and re.search(r"\b(set|del)attr$|__setattr__$", ast.unparse(node.func)):
            yield ast.unparse(node.func)
        if not isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) or node.value is None:
            continue
        for written in ast.walk(ast.Tuple(node.targets if isinstance(node, ast.Assign) else [node.target])):
            if not isinstance(getattr(written, "ctx", None), ast.Store):
                continue
            name = ast.unparse(written)
            if isinstance(written, ast.Subscript) and re.search(r"^vars\(|__dict__|^sys\.modules", name):
                yield name
            if not isinstance(written, ast.Attribute) or ast.unparse(written.value) == "self":
                continue
            is_private = written.attr[0] == "_" and written.attr not in ("__traceback__", "__name__")
            is_call = isinstance(node.value, ast.Call) and ast.unparse(node.value.func) not in _VALUES
            wraps_itself = is_call and name in map(ast.unparse, node.value.args)
            if name.partition(".")[0] in imported or is_private or is_code(node.value) or wraps_itself:
                yield name


def test_nothing_patches_a_library_but_through_the_registry():
    sources = [s for s in SOURCES if not s.startswith(("connectors/upstream/entries.py", "app/planner/simulator/"))]
    found = {f"{source}: {place}" for source in sources for place in patches_in((ROOT / source).read_text())}
    assert sorted(found) == sorted(NO_PATCHES)


@pytest.mark.parametrize(
    "code",
    [
        "import fastapi.routing\nfastapi.routing.Request = Ours",
        "from ray import serve\nserve.LIMIT = 3",
        "def f(llm):\n  async def checked(): ...\n  llm.add_request = checked",
        "def f(llm):\n  llm.add_request = wrapped(llm.add_request)",
        "def f(renderer):\n  renderer.a, renderer.b = 1, lambda: 2",
        "def f(config):\n  config.get_class = partial(g, config)",
        "def f(manager):\n  manager._reader = Reader()",
        "SCRIPT = 'import ray; ray.LIMIT = 3'",
        "def f(module):\n  vars(module)['name'] = g",
        "def f(module):\n  setattr(module, 'name', g)",
    ],
)
def test_each_way_to_patch_is_noticed(code):
    assert list(patches_in(code))


def test_every_patch_is_applied():
    users = "".join((ROOT / source).read_text() for source in SOURCES if not source.startswith("connectors/upstream"))
    for file in (ROOT / "connectors/upstream/patches").glob("[!_]*.py"):
        for name, value in vars(import_module(f"ray_epd.connectors.upstream.patches.{file.stem}")).items():
            assert not isinstance(value, Patch) or re.search(rf"\b{name}\.(wrap|replace|temporarily)\(", users), name
