"""Subclasses vLLM's worker class in each rank, to load LoRAs from private copies and to check weights for NaN.

vLLM reads an adapter again from its path whenever it has evicted it, inside a step, where any error kills the engine.
So each adapter is first loaded between two steps, and from then on read only from a copy that cannot change.
"""

import math
import tempfile
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import torch
from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path
from vllm.utils.import_utils import resolve_obj_by_qualname

from ray_epd.connectors.messages.plugin_params import AdapterFiles
from ray_epd.connectors.ranks.adapter_copy import CONFIG, AdapterCopy
from ray_epd.connectors.rpc.rank_link import machine
from ray_epd.connectors.upstream.patches.engine import LORA_EQUALITY, LORA_HASH, LORA_LOADER, LORA_MODEL_CLASS

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker
else:
    Worker = object  # the real base is the platform's, or the user's `worker_cls`

_AROUND = "around:"


def install(config: VllmConfig) -> None:
    """Makes each rank subclass the worker class that it would use. `worker_extension_cls` is left to the user."""
    parallel = config.parallel_config
    parallel.worker_cls = f"{__name__}.{_AROUND}{parallel.worker_cls.replace('.', ':')}"


@cache
def __getattr__(name: str) -> type:
    """Builds the subclass on demand.

    vLLM takes a worker class only by its name, so the name that `install` gives it encodes the base class.
    """
    if not name.startswith(_AROUND):
        raise AttributeError(name)
    base = resolve_obj_by_qualname(name.removeprefix(_AROUND).replace(":", "."))
    return type(base.__name__, (_RankMethods, base), {})


class _RankMethods(Worker):  # type: ignore[misc]
    """The methods that our worker calls on all ranks. They return an error as a string, and never raise it.

    If one rank raised, vLLM would leave the other ranks' replies in their queues, and mistake them for the replies to
    the next step.
    """

    _epd_adapters: "_CopyReader | None" = None

    def epd_add_lora(self, files: dict[str, Any], path: str) -> str | None:
        try:
            self._epd_adapters = self._epd_adapters or _CopyReader(self.model_runner.lora_manager, self.vllm_config)
            self._epd_adapters.add(AdapterFiles.load(files), path)
        except Exception as error:  # vLLM refuses an adapter with errors of many types, and with assertions
            return str(error) or repr(error)
        return None

    def epd_remove_lora(self, adapter_id: int) -> None:
        if self._epd_adapters:
            self._epd_adapters.remove(adapter_id)

    def epd_nonfinite_weight(self) -> str | None:
        """Returns the name of a weight matrix that has an inf or a NaN, or None.

        A test request would miss a bad value in a rare token's embedding or in an expert. Quantized models are skipped,
        since their padding may hold anything, and so are Ascend's private formats.
        """
        if self.vllm_config.model_config.quantization:
            return None
        for name, weight in self.get_model().named_parameters():
            is_plain = weight.device.type in ("cpu", "cuda") and weight.layout == torch.strided
            if is_plain and weight.ndim > 1 and weight.element_size() > 1 and not _is_finite(weight):
                return str(name)
        return None


class _CopyReader:
    """Replaces the method with which vLLM's LoRA manager reads an adapter, so that it reads our private copy."""

    def __init__(self, manager: Any, config: VllmConfig) -> None:
        self._manager, self._read = manager, manager._load_adapter
        self._files: dict[int, AdapterFiles] = {}
        self._own_copies: dict[int, AdapterCopy] = {}
        self._is_first_load = False
        LORA_LOADER.replace(manager, self._read_copy)
        LORA_EQUALITY.replace(LoRARequest, _have_one_id)
        LORA_HASH.replace(LoRARequest, lambda one: hash(one.lora_int_id))
        if config.is_mm_encoder_only:
            LORA_MODEL_CLASS.wrap(manager, _EncoderAdapterReader)

    def add(self, files: AdapterFiles, path: str) -> None:
        """Loads the adapter and puts it into a slot, as a step would. If that raises, the adapter is removed."""
        if files.machine != machine():  # the worker's copy is on another node, so this rank makes its own
            copy = AdapterCopy(files.name, Path(get_adapter_absolute_path(path)), is_3d=files.is_3d)
            if copy.files.id != files.id:
                raise ValueError("its files differ between the nodes of this worker")
            self._own_copies[files.id], files = copy, copy.files
        self._files[files.id], self._is_first_load = files, True
        try:
            self._manager.add_adapter(LoRARequest(files.name, files.id, path, is_3d_lora_weight=files.is_3d))
        except Exception:
            self.remove(files.id)
            raise
        finally:
            self._is_first_load = False

    def remove(self, adapter_id: int) -> None:
        self._manager.remove_adapter(adapter_id)
        self._files.pop(adapter_id, None)
        if copy := self._own_copies.pop(adapter_id, None):
            copy.close()

    def _read_copy(self, request: LoRARequest) -> Any:
        files = self._files[request.lora_int_id]
        with tempfile.TemporaryDirectory(prefix="ray-epd-lora-") as folder:
            Path(folder, CONFIG).write_bytes(files.config)
            Path(folder, files.weights_name).symlink_to(files.weights_path)
            try:
                adapter = self._read(msgspec.structs.replace(request, lora_path=folder))
            except ValueError as error:
                raise ValueError(str(error).replace(folder, files.folder)) from None
        if self._is_first_load:
            for layer, weights in adapter.loras.items():
                if not (math.isfinite(weights.scaling) and _is_finite(weights.lora_a) and _is_finite(weights.lora_b)):
                    raise ValueError(f"its weights for {layer} are not finite")
        return adapter


def _have_one_id(one: LoRARequest, other: object) -> bool:
    return isinstance(other, LoRARequest) and bool(one.lora_int_id == other.lora_int_id)


class _AnyModule(set[str]):
    def __contains__(self, _: object) -> bool:
        return True


class _EncoderAdapterReader:
    """Reads an adapter as if the model had every layer that the adapter names."""

    def __init__(self, reader: Any) -> None:
        self._reader = reader

    def from_local_checkpoint(self, folder: str, _expected_modules: set[str], **options: Any) -> Any:
        return self._reader.from_local_checkpoint(folder, _AnyModule(), **options)


def _is_finite(weight: torch.Tensor) -> bool:
    """Whether the tensor has no inf or NaN. Checking only its minimum and maximum needs no extra memory."""
    return not (weight.is_floating_point() and weight.numel()) or all(map(math.isfinite, torch.aminmax(weight.data)))
