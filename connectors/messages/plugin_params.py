"""What a worker tells the plugins in its engine. vLLM carries these as plain dicts, so both ends convert here."""

from typing import Any, Self

import msgspec

from ray_epd.connectors.layout.layout import Tables
from ray_epd.connectors.messages import Address, ReadableKV

REPLAY = "epd_replay"  # the key in extra_args for a retry's prompt length and the tokens that it must generate again
GANG_GAP = "epd_gang_gap"  # the key in extra_args for `Job.gang_gap`


class _Params(msgspec.Struct, frozen=True, omit_defaults=True):
    def dump(self) -> dict[str, Any]:
        plain: dict[str, Any] = msgspec.to_builtins(self, builtin_types=(bytes,))
        return plain

    @classmethod
    def load(cls, plain: dict[str, Any] | None) -> Self:
        return msgspec.convert(plain or {}, cls, builtin_types=(bytes,))


class Settings(_Params, frozen=True):
    """Given once, in the extra config of each of an engine's plugins."""

    worker: Address  # the server that the plugins dial
    backend: str  # this and the rest are the config's `transfer` keys, with `auto` resolved
    protocol: str
    mode: str
    buffer_size: int
    # The share of its device's memory that an encoder may take; 0 unless it shares the device.
    memory_share: float = 0.0


class Timing(_Params, frozen=True):
    """The settings of `scheduler_plugin.py`."""

    worker: Address
    neighbours: str = ""  # the file shared with the engines on the same device or cores, if any
    may_pace: bool = False
    most_threads: int = 0  # the CPU threads that the engine may use while its neighbours are idle; 0 for no change


class AdapterFiles(_Params, frozen=True, kw_only=True):
    """Tells `rank_plugin.py` where a worker's private copy of a LoRA is."""

    id: int  # a hash of the name and the files
    name: str
    folder: str  # the folder that it was copied from
    is_3d: bool
    config: bytes  # adapter_config.json
    weights_name: str
    weights_path: str  # the path of the copied weights file, valid only for processes on this `machine`
    machine: str


class KVParams(_Params, frozen=True):
    """For the hand-off's plugin, in a request's `kv_transfer_params`."""

    hold: bool = False  # keep the pages when the request finishes
    source: ReadableKV | None = None  # load these pages instead of computing them
    release: str | None = None  # a job whose held pages to free; the request exists only to carry this


class PrefixParams(_Params, frozen=True):
    """For the prefix cache's plugin, in the same `kv_transfer_params` as KVParams."""

    attempt: str = ""  # the pool counts all that one attempt does with a page as one use
    boundary: int = 0  # the token at which other prompts diverge from this one; a hybrid model saves its state there
    pool: str = ""  # the path that opens the node's pool
    pages: dict[str, int] = {}  # the offset in the pool of each page that the worker has leased, by key
    compare_bytes: bool = False  # see `Job`


class KVResult(_Params, frozen=True):
    """The plugin's answer to `hold`, in the `kv_transfer_params` of the request's last output."""

    tables: Tables  # the pages that are held
    preemptions: int  # how often the request was preempted


class ECParams(_Params, frozen=True):
    """For the embeddings' plugin, in a request's `ec_transfer_params`. Items go by the engine's names for them."""

    embeddings: dict[str, int] = {}  # the bytes of each embedding that the worker has leased
    exports: tuple[str, ...] = ()  # the items that the worker will collect, or tell the rank to forget
    left_out: tuple[str, ...] = ()  # items with neither pixels nor an embedding, so their KV must be cached
