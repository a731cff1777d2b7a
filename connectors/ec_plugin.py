"""vLLM's encoder-cache connector: embeddings leave for the node's pool, and come back from it."""

import asyncio
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import parallel_state
from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorBase, ECConnectorMetadata, ECConnectorRole
from vllm.v1.request import Request

from ray_epd.connectors import messages as m
from ray_epd.connectors.device import mark
from ray_epd.connectors.plugin_params import ECParams, Settings
from ray_epd.connectors.rank_link import RankLink
from ray_epd.connectors.wire import Caller


@dataclass
class _Step(ECConnectorMetadata):
    loads: dict[str, m.Extent] = field(default_factory=dict)
    exports: set[str] = field(default_factory=set)


class EPDECConnector(ECConnectorBase):
    """The worker leases every embedding on this node before it adds a request, so a load cannot miss or wait."""

    def __init__(self, vllm_config: VllmConfig, role: ECConnectorRole) -> None:
        super().__init__(vllm_config, role)
        self._params: dict[str, ECParams] = {}
        self._scheduling: dict[str, m.Extent] = {}
        self._step = _Step()
        self._computed: dict[str, tuple[torch.Tensor, torch.Event | None]] = {}
        self._worker: RankLink | None = None
        if role is ECConnectorRole.WORKER and parallel_state.get_pp_group().is_first_rank:
            self._device = parallel_state.get_tp_group().device
            if parallel_state.get_tp_group().is_first_rank:
                settings = Settings.load(vllm_config.ec_transfer_config.ec_connector_extra_config)
                self._worker = RankLink(settings.worker, self._handle)
                self._worker.introduce(m.Exporter())

    @property
    def is_producer(self) -> bool:
        """Any worker may be handed pixels. Saying so in the config would cost each a trial encode at start-up."""
        return True

    # The scheduler's half

    def ensure_cache_available(self, request: Request, num_computed_tokens: int) -> bool:
        if request.request_id not in self._params:
            self._params[request.request_id] = ECParams.load(request.ec_transfer_params)
        self._scheduling = self._params[request.request_id].embeddings  # for has_cache_item, which names no request
        return True

    def has_cache_item(self, identifier: str) -> bool:
        return identifier in self._scheduling

    def update_state_after_alloc(self, request: Request, index: int) -> None:
        identifier = request.mm_features[index].identifier
        params = self._params[request.request_id]
        if identifier in params.embeddings:
            self._step.loads[identifier] = params.embeddings[identifier]
        elif identifier in params.exports:
            self._step.exports.add(identifier)

    def build_connector_meta(self, scheduler_output: object) -> _Step:
        step, self._step = self._step, _Step()
        return step

    def request_finished(self, request: Request) -> tuple[bool, None]:
        self._params.pop(request.request_id, None)
        return False, None

    # Each rank's half

    def start_load_caches(self, encoder_cache: dict[str, torch.Tensor], **kwargs: Any) -> None:
        for identifier, extent in self._get_connector_metadata().loads.items():
            if identifier not in encoder_cache:
                encoder_cache[identifier] = _read(extent).to(self._device)

    def save_caches(self, encoder_cache: dict[str, torch.Tensor], mm_hash: str, **kwargs: Any) -> None:
        if self._worker is not None and mm_hash in self._get_connector_metadata().exports:
            self._computed[mm_hash] = (encoder_cache[mm_hash], mark(self._device))

    async def _handle(self, message: m.Message, caller: Caller) -> m.Message | None:
        match message:
            case m.Inspect(name=name) if name in self._computed:
                tensor = self._computed[name][0]
                return m.Shape(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), tensor.nbytes)
            case m.Export(name=name, to=extent) if name in self._computed:
                await asyncio.to_thread(_write, *self._computed[name], extent)
                return extent
            case m.Forget(names=names):
                for name in names:
                    self._computed.pop(name, None)
        return None


def _read(extent: m.Extent) -> torch.Tensor:
    raw = torch.empty(extent.shape.nbytes, dtype=torch.uint8)
    if extent.data is not None:
        raw.numpy().data[:] = extent.data
    else:
        with Path(extent.path).open("rb") as pool:
            pool.seek(extent.offset)
            pool.readinto(raw.numpy().data)
    return raw.view(getattr(torch, extent.shape.dtype)).view(extent.shape.dims)


def _write(tensor: torch.Tensor, computed: torch.Event | None, extent: m.Extent) -> None:
    if computed is not None:
        computed.synchronize()
    with Path(extent.path).open("r+b") as pool:
        pool.seek(extent.offset)
        pool.write(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
