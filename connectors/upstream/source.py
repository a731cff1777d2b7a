"""Reads a library's definitions from its source files, without importing it.

Importing vLLM is slow and may need a GPU, and a platform's plugin may already have wrapped what we want to see. A
*target* names a definition, as in `vllm.v1.engine:EngineCoreOutput` or `vllm.connections:HTTPConnection._headers`.
Imports and base classes are followed, so a definition may move without breaking its target.
"""

import ast
from collections.abc import Iterable, Iterator
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import NamedTuple

from ray_epd.configs.vllm_args import parse_file

_Function = ast.FunctionDef | ast.AsyncFunctionDef


class NotFoundError(LookupError):
    """The source has no such definition, or it is not of the kind that was asked for."""


class _Found(NamedTuple):
    module: str
    node: ast.AST


class LibrarySource:
    """Parses each file once, and keeps it for as long as this object lives."""

    def __init__(self) -> None:
        self._parsed: dict[Path, ast.Module] = {}

    def require(self, target: str) -> None:
        """Raises NotFoundError unless the target exists. An attribute that a method sets on `self` counts."""
        self._find(target)

    def parameters(self, target: str) -> list[str]:
        """A function's parameters in order, without `self` or `cls`, and with the stars as they are written."""
        if not isinstance(function := self._find(target).node, _Function):
            raise NotFoundError("it is not a function")
        given = function.args
        names = [one.arg for one in (*given.posonlyargs, *given.args) if one.arg not in ("self", "cls")]
        if given.vararg or given.kwonlyargs:
            names.append(f"*{given.vararg.arg if given.vararg else ''}")
        return [*names, *(one.arg for one in given.kwonlyargs), *([f"**{given.kwarg.arg}"] if given.kwarg else [])]

    def fields(self, target: str) -> set[str]:
        """The fields of a dataclass, struct, named tuple or pydantic model, inherited ones included."""
        return {
            node.target.id
            for node in self._members(target)
            if isinstance(node, ast.AnnAssign)
            and isinstance(node.target, ast.Name)
            and "ClassVar" not in ast.unparse(node.annotation)
        }

    def methods(self, target: str) -> set[str]:
        """The public methods and properties of a class, inherited ones included."""
        return {node.name for node in self._members(target) if isinstance(node, _Function) and node.name[0] != "_"}

    def _members(self, target: str) -> Iterator[ast.stmt]:
        if not isinstance((found := self._find(target)).node, ast.ClassDef):
            raise NotFoundError("it is not a class")
        for _, definition in self._lineage(found):
            yield from _statements(definition.body)

    def _find(self, target: str) -> _Found:
        module, _, name = target.partition(":")
        if found := self._path(self._module(module), name):
            return found
        raise NotFoundError("it is gone")

    def _path(self, found: _Found | None, dotted: str) -> _Found | None:
        for name in dotted.split("."):
            found = found and self._attribute(found, name)
        return found

    def _module(self, module: str) -> _Found | None:
        if (file := _file(module)) is None:
            return None
        if file not in self._parsed:
            self._parsed[file] = parse_file(file)
        return _Found(module, self._parsed[file])

    def _attribute(self, owner: _Found, name: str) -> _Found | None:
        if isinstance(owner.node, ast.Module):
            return self._defined(owner.module, owner.node.body, name) or self._module(f"{owner.module}.{name}")
        for module, definition in self._lineage(owner):
            if found := self._defined(module, definition.body, name):
                return found
        for module, definition in self._lineage(owner):
            for node in ast.walk(definition):
                is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
                if is_set and ast.unparse(node) == f"self.{name}":
                    return _Found(module, node)
        return None

    def _defined(self, module: str, body: list[ast.stmt], name: str) -> _Found | None:
        """The last definition of a name in a module's or a class's body. Earlier ones are overloads."""
        for node in reversed(list(_statements(body))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                if alias := next((one for one in node.names if (one.asname or one.name) == name), None):
                    return self._imported(module, node, alias.name) or _Found(module, node)
            elif name in _names_bound_by(node):
                return _Found(module, node)
        return None

    def _imported(self, module: str, node: ast.Import | ast.ImportFrom, name: str) -> _Found | None:
        """Follows an import within its library. What comes from another library is not looked into."""
        if isinstance(node, ast.Import):
            return None
        is_package = (file := _file(module)) is not None and file.name == "__init__.py"
        origin = resolve_name("." * node.level + (node.module or ""), module if is_package else _parent(module))
        if origin.partition(".")[0] != module.partition(".")[0]:
            return None
        if origin == module:  # as in a package's `from . import submodule`
            return self._module(f"{module}.{name}")
        return self._path(self._module(origin), name)

    def _lineage(self, found: _Found) -> Iterator[tuple[str, ast.ClassDef]]:
        """Yields a class, and then those of its base classes that are in the same library."""
        if not isinstance(found.node, ast.ClassDef):
            return
        yield found.module, found.node
        for base in found.node.bases:
            name = ast.unparse(base.value if isinstance(base, ast.Subscript) else base)
            if (parent := self._path(self._module(found.module), name)) and parent != found:
                yield from self._lineage(parent)


def _file(module: str) -> Path | None:
    library, *parts = module.split(".")
    if (spec := find_spec(library)) is None or spec.origin is None:
        return None
    origin = Path(spec.origin)
    stem = (origin.parent if spec.submodule_search_locations else origin.with_suffix("")).joinpath(*parts)
    return next((file for file in (stem / "__init__.py", stem.with_suffix(".py")) if file.is_file()), None)


def _parent(module: str) -> str:
    return module.rpartition(".")[0]


def _statements(body: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    """Yields a body's statements, with those inside its `if` and `try` blocks. The first branch comes last."""
    for node in body:
        if isinstance(node, ast.If | ast.Try):
            yield from _statements([*node.orelse, *node.body])
        else:
            yield node


def _names_bound_by(node: ast.stmt) -> list[str]:
    if isinstance(node, _Function):
        is_setter = any(isinstance(one, ast.Attribute) and one.attr == "setter" for one in node.decorator_list)
        return [] if is_setter else [node.name]
    if isinstance(node, ast.ClassDef):
        return [node.name]
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    return [target.id for target in targets if isinstance(target, ast.Name)]
