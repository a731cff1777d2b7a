"""The store that vLLM's offloading scheduler sees. It knows only what the worker has leased for each request."""

import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_events import BlockRemoved, BlockStored
from vllm.v1.kv_offload import base as offload
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import Request

from ray_epd.connectors import messages as m
from ray_epd.connectors.layout.prefix_keys import BRIEF_DIGITS, CacheSpec, Group, Hashing
from ray_epd.connectors.messages.plugin_params import PrefixParams, Settings
from ray_epd.connectors.rpc.rank_link import RankLink
from ray_epd.connectors.rpc.wire import Caller, UnknownMessageError
from ray_epd.connectors.upstream import vllm_version


@dataclass
class PageListSpec(offload.LoadStoreSpec):
    """What the ranks are told about a load or a save, in addition to its blocks."""

    groups: list[int]  # each page's cache group
    ends: list[int] = field(default_factory=list)  # saves only: the token at which each page ends
    path: str = ""  # loads only: the path that opens the pool
    offsets: list[int] = field(default_factory=list)  # loads only: each page's offset in the pool
    tokens: int = 0  # loads only: the number of tokens loaded
    compare_bytes: bool = False  # loads only: whether to check the copy against its source


@dataclass
class Open:
    """A request that the scheduler has, and what the prefix plugin notes about it."""

    request: Request
    params: PrefixParams
    loads: int = 0  # how many of its tokens are loaded from the pool
    saved_at: float = field(default_factory=time.monotonic)


class Spec(offload.OffloadingSpec):
    """vLLM loads this class by name, and gets the store from it."""

    @classmethod
    def get_extra_config_keys(cls, extra_config: Mapping[str, Any]) -> frozenset[str]:
        """Adds our settings, since vLLM 0.36 and later refuse any other key in the plugin's extra config."""
        return frozenset((*super().get_extra_config_keys(extra_config), *Settings.__struct_fields__))

    def get_manager(self) -> "Store":
        return Store()

    def get_worker(self, kv_caches: object) -> None:
        raise NotImplementedError("the connector has ranks of its own")


class Store(offload.OffloadingManager):
    def start(self, worker: m.Address, config: VllmConfig, offloading: Any) -> None:
        """Connects to the worker and tells it how this engine caches. Call before any other method."""
        self.requests: dict[str, Open] = {}
        self._interval = offloading.retention_interval
        self._intact: set[str] = set()  # the saves that await confirmation and have had no block reused
        self._groups = {
            group.group_idx: Group(group.group_idx, group.tokens_per_block, group.sliding_window_size_in_chunks)
            for group in offloading.kv_group_configs
        }
        # A platform turns prefix caching off if its kernels cannot resume from a prefix. Auxiliary outputs (routed
        # experts) do not leave their engine, so an engine that returns them does not use the pool either.
        caches = config.cache_config.enable_prefix_caching and not config.aux_output_config.enabled
        algorithm = config.cache_config.prefix_caching_hash_algo
        hashing = Hashing(offloading.tokens_per_hash, algorithm, vllm_version.hash_lookahead_tokens(config))
        self.spec = CacheSpec(hashing, tuple(self._groups.values()), pooled=caches)
        self._worker = RankLink(worker, self._confirm)
        self._worker.introduce(m.CacheShape(self.spec))

    def on_new_request(self, req_context: Any) -> Any:
        return offload.RequestOffloadingContext()

    def lookup(self, key: bytes, req_context: Any) -> Any:
        return offload.LookupResult.HIT if self._is_leased(key, req_context) else offload.LookupResult.MISS

    def commit_hits(self, keys: Collection[bytes], req_context: Any) -> dict[bytes, CacheHitSource] | None:
        """Tells vLLM 0.36 and later that it may load these pages. None makes it compute them instead.

        There is nothing to pin or release here, since the worker's lease keeps the pages in the pool.
        """
        if keys and all(self._is_leased(key, req_context) for key in keys):
            return dict.fromkeys(keys, CacheHitSource.EXTERNAL_UNSPECIFIED)  # the source that earlier releases report
        return None

    def prepare_load(self, keys: Collection[bytes], req_context: Any) -> PageListSpec:
        state = self.requests[req_context.req_id]
        offsets = [state.params.pages[_name(key)] for key in keys]
        groups = list(map(offload.get_offload_group_idx, keys))
        return PageListSpec(groups, [], state.params.pool, offsets, state.loads, state.params.compare_bytes)

    def prepare_store(
        self, keys: Collection[bytes], req_context: Any, *, trigger: object = None, drain: bool = False
    ) -> Any:
        """Accepts every whole block for saving, whatever the occasion. The pool later skips the pages that it has.

        It never asks vLLM to try again, so a request's last save comes in the step that reports the request's end.
        """
        places = {key: (offload.get_offload_group_idx(key), req_context.get_offload_key_position(key)) for key in keys}
        whole = {key: (group, end) for key, (group, end) in places.items() if end % self._groups[group].block == 0}
        pages = PageListSpec([group for group, _ in whole.values()], [end for _, end in whole.values()])
        return offload.PrepareStoreOutput(list(whole), pages, [])

    def on_step_end(self, context: object) -> Any:
        """Tells vLLM 0.36 and later that we have no work, events or statistics. The worker completes our saves."""
        return offload.StepResult()

    def announce(self, step: Any) -> None:
        """Tells the worker of a step's new saves, and invalidates the earlier saves whose blocks the step reuses.

        vLLM lists the latter as `jobs_to_flush`. Call this before the step can run, or an invalid save could still be
        confirmed.
        """
        saves = [
            self._save(str(save), self.requests[job.req_id], job.dst_spec) for save, job in step.store_jobs.items()
        ]
        self._intact.update(save.id for save in saves)
        self._intact.difference_update(map(str, step.jobs_to_flush or ()))
        for save in reversed(saves):  # vLLM lists recurrent states first, but the pool needs their parent pages first
            self._tell(save)

    def report(self, events: Iterable[Any]) -> None:
        """Passes vLLM's cache events on to the worker, so that proxies can route by what this engine has cached."""
        changes: dict[type, list[str]] = {BlockStored: [], BlockRemoved: []}
        for event in events:
            if type(event) not in changes:
                continue
            for digest in event.block_hashes:
                short = digest.hex()[-BRIEF_DIGITS:] if isinstance(digest, bytes) else f"{digest:0{BRIEF_DIGITS}x}"
                changes[type(event)].append(f"{event.group_idx}/{short}")
        if any(changes.values()):
            self._tell(m.CacheChanged(changes[BlockStored], changes[BlockRemoved]))

    def _is_leased(self, key: bytes, req_context: Any) -> bool:
        return _name(key) in self.requests[req_context.req_id].params.pages

    def _save(self, save: str, state: Open, pages: PageListSpec) -> m.Save:
        """Describes a save to the worker.

        In a sparse group, each page supersedes the page one window before it, if that page is in the request's output
        and not in its prompt. The older page stays if its window spans a multiple of vLLM's retention interval, or if
        no interval is set.
        """

        def digest(tokens: int) -> str:
            return bytes(state.request.block_hashes[tokens // self.spec.hashing.unit - 1]).hex()

        prompt, saved, superseded = state.request.num_prompt_tokens, [], []
        for group, end in zip(map(self._groups.__getitem__, pages.groups), pages.ends, strict=True):
            saved.append(self.spec.page(group, end, prompt, digest))
            span = (group.window or 0) * group.block  # in tokens; 0 for a dense group
            retained = self._interval is None or (self._interval and -(end - span) % self._interval < span)
            if span and end - span > prompt and not retained:
                superseded.append(f"{group.index}/{digest(end - span)}")
        return m.Save(
            id=save,
            attempt=state.params.attempt,
            pages=saved,
            supersedes=superseded,
            compare_bytes=state.params.compare_bytes,
        )

    def _tell(self, message: m.Message) -> None:
        self._worker.start(self._worker.link.call(message, timeout=None))

    async def _confirm(self, message: m.Message, _: Caller) -> m.Message | None:
        """Confirms a save if none of its blocks was reused. The worker asks once the ranks have copied the save."""
        if not isinstance(message, m.ConfirmSave):
            raise UnknownMessageError(message)
        if message.save not in self._intact:
            return None
        self._intact.remove(message.save)
        return m.Confirmed()


def _name(key: bytes) -> str:
    """Turns vLLM's key of a page into ours, without the namespace."""
    return f"{offload.get_offload_group_idx(key)}/{offload.get_offload_block_hash(key).hex()}"
