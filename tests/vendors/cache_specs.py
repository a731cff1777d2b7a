"""Finds the classes of cache specs in a library's source, since most cannot be imported without their kernels."""

import re
from importlib.util import find_spec
from pathlib import Path

from ray_epd.connectors.layout.cache_specs import KNOWN_SPECS

_CLASS = re.compile(r"^class (\w+)\(([^)]*)\)", re.M)
_NO_LAYER_HAS = {"UniformTypeKVCacheSpecs", "MultiComponentSpec", "AscendPackedAttentionSpec", "QSAMXSpec"}
_REFUSED = {
    *("CircularBufferSpec", "AscendCircularBufferSpec", "AscendIndexerKPoolTailSpec"),
    *("CrossAttentionSpec", "EncoderOnlyAttentionSpec"),
    *("HiSparseHotSpec", "HiSparseResidentSpec", "HiSparsePageSpec", "HiSparseHotPageSpec"),
    "AscendStoreHiSparseResidentSpec",
}


def undecided(*libraries):
    """The subclasses of KVCacheSpec of which we have not decided whether their pages can be moved."""
    files = (file for library in libraries for file in Path(find_spec(library).origin).parent.rglob("*.py"))
    classes = [(name, set(re.findall(r"\w+", bases))) for f in files for name, bases in _CLASS.findall(f.read_text())]
    found = {"KVCacheSpec"}
    while more := {name for name, bases in classes if bases & found} - found:
        found |= more
    assert "MambaSpec" in found
    return found - {"KVCacheSpec"} - KNOWN_SPECS - _NO_LAYER_HAS - _REFUSED
