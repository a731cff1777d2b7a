"""Loaded into an engine as `worker_extension_cls`. Slows, stalls or spoils its work while a flag file says so."""

import asyncio
import ctypes
import os
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from ray_epd.connectors.device.page_copier import PageCopier
from ray_epd.connectors.layout.copies import TransferError, UnsettledError
from ray_epd.connectors.plugins.ec_plugin import EPDECConnector
from ray_epd.connectors.ranks.kv_reader import KVReader
from ray_epd.connectors.ranks.prefix_rank import PrefixRank

POISON = 4242  # a prompt that starts with this token ends the engine's process,
RAISES = 4243  # with this one makes its step raise,
KILLED = 4244  # and with this one gets it killed as if from outside, as often as the flag `kill` says
BAD_MIN_P = 0.4242  # a sampling option that makes the step raise
ENGINE = {"worker_extension_cls": "tests.support.sabotage.Extension"}


@contextmanager
def sabotage(cluster, how, worker=""):
    """An encoder's sabotage can be confined to one `worker`, if servers are forked."""
    flag = cluster.home / how
    flag.write_text(worker)
    try:
        yield flag
    finally:
        flag.unlink(missing_ok=True)
        (cluster.home / how.replace("stall-", "stalled-")).unlink(missing_ok=True)


def _flag(name):
    return Path(os.environ["RAY_EPD_CLUSTER"], name)


async def _stall(what):
    while _flag(f"stall-{what}").exists():
        _flag(f"stalled-{what}").touch()
        await asyncio.sleep(0.05)


async def _slow_save(rank, message, caller, save=PrefixRank._handle):
    await _stall("save")
    return await save(rank, message, caller)


def _flip_a_bit(address):
    """The lowest of a number, which no logprob shows."""
    ctypes.c_uint8.from_address(address).value ^= 1


def _spoiling_copy(copier, share, pages, after, *, to_pool, copy=PageCopier._copy):
    moved = copy(copier, share, pages, after, to_pool=to_pool)
    if moved.nbytes and _flag("flip-save" if to_pool else "flip-load").exists():
        first = next(iter(share.batches(pages.groups, pages.blocks, pages.offsets, 1 << 20)))
        _flip_a_bit(int(copier._pool.open(pages.path).data_ptr() + first.target[0] if to_pool else first.source[0]))
    return moved


class _Spoiling:
    def __init__(self, transport):
        self._transport, self.name = transport, transport.name

    async def settled(self, copies):
        while _flag("fail").exists():
            await asyncio.sleep(0.1)
        await self._transport.settled(copies)

    async def read(self, endpoint, copies):
        await _stall("transfer")
        if _flag("refuse").exists():
            raise TransferError("sabotaged")
        if not _flag("skip").exists():  # the pages then keep what they had
            await self._transport.read(endpoint, copies)
        await _stall("arrival")
        if _flag("corrupt").exists() or _flag("fail").exists():
            ctypes.memset(int(copies.target[0]), 0x40, min(int(copies.size[0]), 8192))  # within one page of one layer
        if _flag("flip").exists():
            _flip_a_bit(int(copies.target[0]))
        if _flag("fail").exists():
            raise UnsettledError("sabotaged")


def _meant_for_us(how):
    if not _flag(how).exists():
        return False
    return _flag(how).read_text() in " ".join([*psutil.Process().cmdline(), *psutil.Process().parent().cmdline()])


def _spoiling_save(connector, encoder_cache, mm_hash, save=EPDECConnector.save_caches, **options):
    if _flag("share-no-embedding").exists():  # so media travels as pixels, as when the pool has no room
        return
    if connector._vllm_config.is_mm_encoder_only:
        if _meant_for_us("crash-encoder"):
            raise RuntimeError("sabotaged")
        if _meant_for_us("drop-embedding"):
            return
        if _meant_for_us("wrong-embedding"):  # of the right size and scale
            encoder_cache[mm_hash] = encoder_cache[mm_hash].roll(1, dims=-1)
    save(connector, encoder_cache, mm_hash, **options)


class Extension:
    """Nothing but a reason for the engine to import this module."""


def _before_step(worker, step):
    new = step.scheduled_new_reqs
    if any(request.prompt_token_ids[0] == POISON for request in new):
        os._exit(1)
    if any(request.prompt_token_ids[0] == RAISES or request.sampling_params.min_p == BAD_MIN_P for request in new):
        raise ZeroDivisionError("sabotaged")
    if any(request.prompt_token_ids[0] == KILLED for request in new) and _flag("kill").exists():
        kills = int(_flag("kill").read_text())
        _flag("kill").write_text(str(kills - 1))
        if kills > 0:
            psutil.Process().kill()
    holds = any("hold" in (request.sampling_params.extra_args or {}).get("kv_transfer_params", ()) for request in new)
    stage = "encode" if worker.vllm_config.is_mm_encoder_only else "prefill" if holds else "decode"
    if stage == "decode" and any(request.sampling_params.min_tokens for request in new):
        _flag("decodes-min-tokens").write_text(str(os.getpid()))
    while step.total_num_scheduled_tokens and _flag(f"stall-{stage}").exists():
        _flag(f"stalled-{stage}").touch()
        time.sleep(0.05)
    if step.total_num_scheduled_tokens and _flag("slow").exists():
        time.sleep(0.03)


if "RAY_EPD_CLUSTER" in os.environ:
    from vllm.v1.worker.cpu_worker import CPUWorker

    _init, _execute = KVReader.__init__, CPUWorker.execute_model
    KVReader.__init__ = lambda self, layout, transport: _init(self, layout, _Spoiling(transport))
    PageCopier._copy = _spoiling_copy
    PrefixRank._handle = _slow_save
    EPDECConnector.save_caches = _spoiling_save
    CPUWorker.execute_model = lambda self, step: _before_step(self, step) or _execute(self, step)
