"""Collects the entries of `patches/` and `contracts/`, and checks the installed libraries against them."""

import pkgutil
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType

from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.vllm_args import installed_vllm
from ray_epd.connectors.upstream import contracts, patches
from ray_epd.connectors.upstream.entries import UpstreamEntry, within
from ray_epd.connectors.upstream.source import LibrarySource

CHANGED = "ray-epd relies on parts of vLLM {} or of another library that have changed:"


def entries(*packages: ModuleType) -> list[UpstreamEntry]:
    """The entries for all releases of vLLM in these packages, by default in both.

    A module may give each entry a name, or hold several in a tuple.
    """
    found: list[UpstreamEntry] = []
    for package in packages or (patches, contracts):
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            for value in vars(import_module(module.name)).values():
                group = value if isinstance(value, tuple) else (value,)
                found += [one for one in group if isinstance(one, UpstreamEntry) and one not in found]
    return found


def changes(expected: Iterable[UpstreamEntry]) -> list[str]:
    """Returns a line for each way in which the installed libraries differ from the entries that apply to them."""
    source = LibrarySource()
    return list(dict.fromkeys(line for entry in expected if within(entry.versions) for line in entry.changes(source)))


def installed_changes() -> list[str]:
    """The `changes` that keep us from running: of the patches always, and on an untested vLLM of the contracts too."""
    return changes(entries(patches) if installed_vllm().is_tested else entries())


def check_libraries(*, allow_untested_vllm: bool) -> None:
    """Raises DeploymentError unless we can run on the installed libraries. Call it as a process starts."""
    vllm = installed_vllm()
    if not (vllm.is_tested or allow_untested_vllm):
        raise DeploymentError(vllm.refusal)
    if found := installed_changes():
        raise DeploymentError("\n  ".join([CHANGED.format(vllm.version), *found]))
