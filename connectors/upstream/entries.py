"""The kinds of entries in `patches/` and `contracts/`, and how each is checked against a library's source.

Lists of names are written as text, with spaces between the names. A name that only some releases of vLLM have carries
its bounds, as in "new_logprobs<0.36" or "error>=0.35". An entry's `versions` are such bounds alone.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.vllm_args import Release, installed_vllm
from ray_epd.connectors.upstream.source import LibrarySource, NotFoundError

_BOUND = re.compile(r"(>=|<)(\d+)\.(\d+)")


def within(bounds: str, release: Release | None = None) -> bool:
    """Whether a release of vLLM, by default the installed one, is within all the bounds in this text."""
    return all(
        ((release or installed_vllm().release) >= (int(major), int(minor))) == (sign == ">=")
        for sign, major, minor in _BOUND.findall(bounds)
    )


def names(text: str) -> list[str]:
    """Those names in a list that the installed vLLM should have, without their bounds."""
    return [_BOUND.sub("", word) for word in text.split() if within(word)]


@dataclass(frozen=True, kw_only=True)
class UpstreamEntry:
    target: str  # as `source.py` describes it
    why: str  # what we do with the target, or why we need it
    versions: str = ""

    def changes(self, source: LibrarySource) -> list[str]:
        """Returns a line for each way in which the installed library differs from this entry."""
        try:
            source.require(self.target)
            return [f"{self.target}: {change}" for change in self._changes(source)]
        except NotFoundError as error:
            return [f"{self.target}: {error}"]

    def _changes(self, source: LibrarySource) -> Iterable[str]:
        return ()


@dataclass(frozen=True, kw_only=True)
class PrivateName(UpstreamEntry):
    """A name that we use although it is private, or is state that the library does not document."""


@dataclass(frozen=True, kw_only=True)
class FunctionContract(UpstreamEntry):
    """A function that we stand in for, or whose arguments we pass on one by one."""

    parameters: str

    def _changes(self, source: LibrarySource) -> Iterable[str]:
        return _other_parameters(self.parameters, source.parameters(self.target))


@dataclass(frozen=True, kw_only=True)
class RecordContract(UpstreamEntry):
    """A record that we copy, rebuild, filter or send. A new field is a change, since we might lose or misuse it."""

    fields: Mapping[str, str]  # what we do with some of the fields, and their names; together they are all of them

    def _changes(self, source: LibrarySource) -> Iterable[str]:
        return _other_names("field", names(" ".join(self.fields.values())), source.fields(self.target))


@dataclass(frozen=True, kw_only=True)
class ClassContract(UpstreamEntry):
    """A class that one of ours extends or stands in for."""

    ours: str  # our class, written as a target
    overridden: Mapping[str, str]  # each method that ours has too, and its parameters in the library
    # All other public methods. A new one is a change, since its default may be wrong for us. None for a class of which
    # we change so little that its other methods do not concern us.
    left_alone: str | None = None

    def _changes(self, source: LibrarySource) -> Iterator[str]:
        overridden = {name: parameters for word, parameters in self.overridden.items() for name in names(word)}
        for method, parameters in overridden.items():
            try:
                found = source.parameters(f"{self.target}.{method}")
            except NotFoundError:
                yield f"the method `{method}` is gone"
            else:
                yield from (f"in `{method}`, {change}" for change in _other_parameters(parameters, found))
        if self.left_alone is not None:
            yield from _other_names("method", names(self.left_alone), source.methods(self.target) - set(overridden))


@dataclass(frozen=True, kw_only=True)
class Patch(UpstreamEntry):
    """An attribute of a library's module, class or object that we replace. Only these methods may replace one.

    They do nothing on a release of vLLM that does not need the patch. They raise DeploymentError if the target is
    missing or has other parameters. `owner` is whatever has the attribute: the module, the class, or one instance.
    """

    parameters: str | None  # None if the target is not a function that is written in Python
    until: str  # what would let the patch go

    @property
    def attribute(self) -> str:
        return re.split("[:.]", self.target)[-1]

    def replace(self, owner: object, value: object) -> None:
        self.wrap(owner, lambda _: value)

    def wrap(self, owner: object, around: Callable[[Any], object]) -> None:
        """Replaces the attribute by what `around` makes of its present value."""
        if self._applies_to(owner):
            setattr(owner, self.attribute, around(getattr(owner, self.attribute)))

    @contextmanager
    def temporarily(self, owner: object, value: object) -> Iterator[None]:
        """Replaces an attribute of a class or module, for all threads, until the block ends."""
        if not self._applies_to(owner):
            yield
            return
        original = vars(owner)[self.attribute]  # `getattr` would unwrap a static method
        self.replace(owner, value)
        try:
            yield
        finally:
            self.replace(owner, original)

    def _applies_to(self, owner: object) -> bool:
        if not _is_needed(self):
            return False
        if not hasattr(owner, self.attribute):
            raise DeploymentError(f"cannot patch {self.target}: {owner!r:.100} has no such attribute")
        return True

    def _changes(self, source: LibrarySource) -> Iterable[str]:
        return () if self.parameters is None else _other_parameters(self.parameters, source.parameters(self.target))


@cache
def _is_needed(patch: Patch) -> bool:
    """Checks a patch against the source only once in a process, since some are applied for every request."""
    if not within(patch.versions):
        return False
    if changes := patch.changes(LibrarySource()):
        raise DeploymentError(f"cannot patch {changes[0]}")
    return True


def _other_parameters(expected: str, found: list[str]) -> Iterator[str]:
    if (known := names(expected)) != found:
        yield from list(_other_names("parameter", known, set(found))) or [f"the parameters are now {', '.join(found)}"]


def _other_names(kind: str, known: list[str], found: set[str]) -> Iterator[str]:
    yield from (f"the {kind} `{name}` is new" for name in sorted(found.difference(known)))
    yield from (f"the {kind} `{name}` is gone" for name in known if name not in found)
