"""What a worker tells the plugins in its engine. vLLM carries these as plain dicts, so both ends convert here."""

from typing import Any, Self

import msgspec

from ray_epd.connectors.layout.layout import Tables
from ray_epd.connectors.messages import Address, ReadableKV

REPLAY = "epd_replay"  # in a request's extra_args: the length of its prompt, and the tokens to generate first


class _Params(msgspec.Struct, frozen=True, omit_defaults=True):
    def dump(self) -> dict[str, Any]:
        plain: dict[str, Any] = msgspec.to_builtins(self, builtin_types=(bytes,))
        return plain

    @classmethod
    def load(cls, plain: dict[str, Any] | None) -> Self:
        return msgspec.convert(plain or {}, cls, builtin_types=(bytes,))


class Settings(_Params, frozen=True):
    worker: Address
    backend: str
    protocol: str
    mode: str
    buffer_size: int


class KVParams(_Params, frozen=True):
    hold: bool = False  # keep the pages when the request finishes
    source: ReadableKV | None = None  # load these pages instead of computing them
    release: str | None = None  # not a request at all: let go of this job's pages


class PrefixParams(_Params, frozen=True):
    """Shares `kv_transfer_params` with KVParams."""

    attempt: str = ""
    boundary: int = 0
    pool: str = ""  # the path that opens it
    pages: dict[str, int] = {}  # the offset of each page that is leased


class KVResult(_Params, frozen=True):
    tables: Tables
    preemptions: int


class ECParams(_Params, frozen=True):
    embeddings: dict[str, int] = {}  # the size of each that the worker has leased
    exports: tuple[str, ...] = ()  # the items that the worker will collect, or tell the rank to forget
