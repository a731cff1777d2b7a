"""Loaded into an engine as `worker_extension_cls`. Breaks its handling of embeddings while a flag file says so."""

import os
from pathlib import Path

ENGINE = {"worker_extension_cls": "tests.support.broken_encoder.Extension"}


class Extension:
    """Nothing but a reason for the engine to import this module."""


def _broken(how):
    return Path(os.environ["RAY_EPD_CLUSTER"], how).exists()


if "RAY_EPD_CLUSTER" in os.environ:
    from ray_epd.connectors.plugins.ec_plugin import EPDECConnector

    _save, _load = EPDECConnector.save_caches, EPDECConnector.start_load_caches

    def save_caches(self, encoder_cache, mm_hash, **kwargs):
        if _broken("encoder-dies"):
            raise AttributeError("'int' object has no attribute 'type'")
        if _broken("encoder-overflows"):
            encoder_cache[mm_hash][-1, -1] = float("inf")
        if not _broken("encoder-keeps-it"):
            _save(self, encoder_cache, mm_hash, **kwargs)

    def start_load_caches(self, encoder_cache, **kwargs):
        before = len(encoder_cache)
        _load(self, encoder_cache, **kwargs)
        if len(encoder_cache) > before and _broken("load-dies"):
            raise RuntimeError("the upload failed")

    EPDECConnector.save_caches, EPDECConnector.start_load_caches = save_caches, start_load_caches
