"""Checks entries against a small library that changes in the ways that vLLM does."""

import sys
from importlib import import_module
from textwrap import dedent

import pytest

from ray_epd.configs.errors import DeploymentError
from ray_epd.connectors.upstream import entries
from ray_epd.connectors.upstream.entries import ClassContract, Patch, PrivateName, RecordContract
from ray_epd.connectors.upstream.source import LibrarySource

BASE = """
    from typing import ClassVar

    class Base:
        LIMIT: ClassVar[int] = 3
        tokens: list

        def __init__(self):
            self._cache = {}

        def lookup(self, key, *, exact=True):
            return key

        def reset(self): ...
"""
TARGET = "upstream_library:Manager"
RECORD = RecordContract(target=TARGET, why="", fields={"sent": "tokens", "dropped": "stats"})
CLASS = ClassContract(target=TARGET, why="", ours="", overridden={"lookup": "key * exact"}, left_alone="reset")
NAME = PrivateName(target=f"{TARGET}._cache", why="")
PATCH = Patch(target=f"{TARGET}.lookup", parameters="key * exact", why="", until="")


@pytest.fixture
def library(tmp_path, monkeypatch):
    def install(old="", new=""):
        (folder := tmp_path / "upstream_library").mkdir()
        (folder / "__init__.py").write_text("from .manager import Manager")
        (folder / "manager.py").write_text("from . import base\nclass Manager(base.Base):\n  stats: int")
        (folder / "base.py").write_text(dedent(BASE.replace(old, new)))
        monkeypatch.syspath_prepend(tmp_path)

    entries._is_needed.cache_clear()
    yield install
    for name in [name for name in sys.modules if name.startswith("upstream_library")]:
        del sys.modules[name]


def test_entries_follow_imports_and_base_classes_without_importing_the_library(library):
    library()
    assert [entry.changes(LibrarySource()) for entry in (RECORD, CLASS, NAME, PATCH)] == [[], [], [], []]
    assert "upstream_library" not in sys.modules


@pytest.mark.parametrize(
    ("entry", "old", "new", "change"),
    [
        (RECORD, "tokens: list", "tokens: list; packed: list", "the field `packed` is new"),
        (RECORD, "tokens: list", "pass", "the field `tokens` is gone"),
        (CLASS, "exact=True", "exact=True, deadline=None", "in `lookup`, the parameter `deadline` is new"),
        (CLASS, "def lookup", "def _lookup", "the method `lookup` is gone"),
        (CLASS, "def reset", "def commit(self): ...\n        def reset", "the method `commit` is new"),
        (NAME, "self._cache", "self._store", "it is gone"),
        (PATCH, "key, *, exact=True", "exact, *, key", "the parameters are now exact, *, key"),
    ],
)
def test_a_change_is_named(library, entry, old, new, change):
    library(old, new)
    assert entry.changes(LibrarySource()) == [f"{entry.target}: {change}"]


@pytest.mark.parametrize(("old", "new"), [("def lookup", "def find"), ("exact=True", "exact=True, deadline=None")])
def test_a_patch_of_a_changed_target_fails_by_name(library, old, new):
    library(old, new)
    with pytest.raises(DeploymentError, match=rf"cannot patch {TARGET}\.lookup"):
        PATCH.replace(import_module("upstream_library").Manager(), None)


def test_a_patch_wraps_its_target_and_a_temporary_one_ends(library):
    library()
    base = import_module("upstream_library.base").Base
    PATCH.wrap(patched := base(), lambda lookup: lambda key: lookup(key) + 1)
    with PATCH.temporarily(base, lambda _, key: -key):
        assert (patched.lookup(1), base().lookup(1)) == (2, -1)
    assert base().lookup(1) == 1


def test_a_patch_is_left_out_on_a_release_that_does_not_need_it():
    Patch(target="vllm:gone", parameters="", versions="<0.2", why="", until="").replace(owner := ValueError(), 1)
    assert not vars(owner)


def test_bounds_are_compared_as_numbers():
    assert [entries.within(">=0.35<0.100", (0, minor)) for minor in (4, 35, 99, 100)] == [False, True, True, False]
