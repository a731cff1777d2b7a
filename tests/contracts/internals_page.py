"""Draws the tables of docs/internals.md from connectors/upstream. Run this module after you change an entry.

A table stands between `<!-- NAME -->` and `<!-- end -->`, where NAME is a function here that yields its rows.
"""

import re
from pathlib import Path

from ray_epd.configs.vllm_args import SUPPORTED
from ray_epd.connectors.upstream import registry
from ray_epd.connectors.upstream.entries import Patch, PrivateName, within

PAGE = Path(__file__).parents[2] / "docs/internals.md"


def redrawn(page):
    def table(block):
        head, *rows = globals()[block[1]]()
        lines = "".join(f"| {' | '.join(map(str, row))} |\n" for row in (head, ["---"] * len(head), *rows))
        return f"<!-- {block[1]} -->\n{lines}<!-- end -->"

    return re.sub(r"<!-- (?!end)(\w+) -->\n.*?<!-- end -->", table, page, flags=re.DOTALL)


def counts():
    yield "In use on vLLM", *map(_named, SUPPORTED)
    for title, kind in (("Patches", Patch), ("Private names", PrivateName)):
        for whose, of_vllm in (("vLLM", True), ("other libraries", False)):
            found = [entry for entry in _entries(kind) if entry.target.startswith("vllm") == of_vllm]
            yield f"{title} of {whose}", *(len({e.target for e in found if within(e.versions, r)}) for r in SUPPORTED)


def patches():
    yield "We replace", "Why", "vLLM", "It can go when"
    for patch in _entries(Patch):
        yield _target(patch), patch.why, _releases(patch), patch.until


def private_names():
    yield "We use", "Why", "vLLM"
    for name in _entries(PrivateName):
        yield _target(name), name.why, _releases(name)


def _entries(kind):
    return [entry for entry in registry.entries() if isinstance(entry, kind)]


def _target(entry):
    module, _, name = entry.target.partition(":")
    library = module.partition(".")[0]
    return f"`{name}`" if library == "vllm" else f"`{name}` ({library})"


def _releases(entry):
    return ", ".join(_named(r) for r in SUPPORTED if within(entry.versions, r)) if entry.versions else "all"


def _named(release):
    return ".".join(map(str, release))


if __name__ == "__main__":
    PAGE.write_text(redrawn(PAGE.read_text()))
