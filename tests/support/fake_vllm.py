"""A folder that passes for an installed vLLM of any version, to code that only reads vLLM's source."""

import sys
from contextlib import contextmanager
from importlib import invalidate_caches

import pytest

from ray_epd.configs import vllm_args

ENGINE_ARGUMENTS = "class EngineArgs:\n    dtype: str\n    max_model_len: int\n"


@contextmanager
def fake_vllm(parent, version):
    """Yields the package's folder, which must not be imported. With no version, it is a checkout that was not built."""
    (package := parent / str(version) / "vllm").joinpath("engine").mkdir(parents=True, exist_ok=True)
    (package / "__init__.py").write_text("raise ImportError('the fake vLLM was imported')\n")
    (package / "engine/arg_utils.py").write_text(ENGINE_ARGUMENTS)
    if version:
        (package / "_version.py").write_text(f"version: str\n\n__version__ = version = {version!r}\n")
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.delitem(sys.modules, "vllm", raising=False)
            patch.setattr(sys, "path", [str(package.parent), *sys.path])
            _forget()
            yield package
    finally:
        _forget()


def _forget():
    invalidate_caches()
    for cached in (vllm_args.installed_vllm, vllm_args.spellings, vllm_args._fields):
        cached.cache_clear()
