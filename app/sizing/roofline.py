"""Estimates a worker's step-time model from what the model moves and multiplies, and what the device can. Pure.

The step-time model is linear, and a few costs are not: more streams wake more experts, and a window ends. Those are
taken at the `Usual` sizes of the load.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from ray_epd.app.planning.blueprint import Launches, Workers
from ray_epd.app.sizing.accelerators import Accelerator
from ray_epd.app.sizing.architecture import Architecture
from ray_epd.app.sizing.precision import Precision
from ray_epd.configs.schema import Config, Role
from ray_epd.configs.vllm_spelling import without_unit
from ray_epd.connectors.messages import Speeds

# Fitted to measurements on GPUs; see docs/sizing.md.
MEMORY_SHARE = 0.88  # of the peak bandwidth, that a kernel gets
FLOPS_SHARE = 0.8
PEER_SHARE = 0.85
LAYER_S = 65e-6  # for starting one layer's kernels
ALL_REDUCE_S = 1e-6  # for each doubling of its ranks, however small it is
STREAM_S = 27e-6  # for sampling and book-keeping
ACTIVATION_PASSES = 25  # times in a layer that each rank reads or writes a token's activations

# What the host takes to launch a step's kernels. These are assumed.
GRAPH_LAUNCH_S = 0.5e-3
GRAPH_TOKENS = 512  # vLLM captures CUDA graphs for steps up to this size
LAYER_LAUNCH_S = 0.5e-3  # in a larger step, and in a vision tower, which has no graphs

NETWORK_BYTES_PER_S = 40e9
_HOST_SHARE = 0.8
_GIB = 1 << 30
RESERVED_BYTES = 3 * _GIB  # for activations, graphs and the collectives' buffers
MEMORY_UTILIZATION = 0.92  # vLLM's default
_STATE_BYTES = 4


class Usual(NamedTuple):
    prompt: float  # tokens
    sequence: float  # tokens, in the middle of an answer
    picture: float  # embeddings
    streams: float = 1  # on one worker


@dataclass(frozen=True)
class Roofline:
    model: Architecture
    bits: Precision
    device: Accelerator
    config: Config
    role: Role
    usual: Usual

    def workers(self) -> Workers:
        """`kv_tokens` is below 1 if the weights do not fit."""
        engine, device, config = self._engine, self.device, self.config
        is_large = device.memory_gib >= 70 and not device.name.startswith("A100")  # as vLLM chooses its defaults
        batch = 16384 if device.memory_gib >= 160 else 8192 if is_large else 2048
        is_full_length = engine.get("max_model_len") in (-1, "-1", "auto")
        return Workers(
            config.role(self.role).replicas,
            self._speeds(),
            kv_tokens=self._kv_tokens(),
            batch_tokens=self._number("max_num_batched_tokens", batch),
            streams=self._number("max_num_seqs", 1024 if is_large else 256) * self._parallel("data"),
            devices=config.devices({self.role: 1}),
            longest=self.model.longest if is_full_length else self._number("max_model_len", self.model.longest),
            launches=self._launches(),
        )

    @property
    def token_bytes(self) -> float:
        """Of KV in all ranks, for an average token."""
        return self.model.attended(self.usual.sequence) * self.model.kv_values * self.bits.kv / 8

    @property
    def _engine(self) -> Mapping[str, Any]:
        return self.config.engine_of(self.role)

    def _number(self, argument: str, default: int) -> int:
        if not (given := self._engine.get(argument)):
            return default
        with suppress(TypeError, ValueError, OverflowError):
            if (number := int(float(without_unit(given)))) > 0:
                return number
        raise ValueError(f"`{argument}` must be a whole number above 0, such as 1500 or 1.5k, and is {given!r}")

    def _parallel(self, kind: str) -> int:
        return self.config.parallel_size(self.role, kind)

    @property
    def _lanes(self) -> int:
        """The batches that a worker has under way side by side."""
        return self.config.ranks(self.role) // self._parallel("tensor")

    @property
    def _rank_token_bytes(self) -> float:
        """Ranks beyond the number of KV heads hold copies."""
        return self.token_bytes / min(self._parallel("tensor"), self.model.kv_heads)

    @property
    def _host_bytes_per_s(self) -> float:
        """Between host memory and one device."""
        return _HOST_SHARE * self.device.host_gb_per_s * 1e9

    def _speeds(self) -> Speeds:
        model, bits, usual, lanes, ranks = self.model, self.bits, self.usual, self._lanes, self._parallel("tensor")
        read = 1 / (MEMORY_SHARE * self.device.memory_gb_per_s * 1e9)  # seconds for a byte
        experts = read * model.expert_weights * bits.weights / 8 / ranks / self._parallel("data")
        asleep = (1 - model.expert_share) ** usual.streams  # the share of the experts that no stream needs
        woken = asleep * model.expert_share  # by one more stream
        weights = read * (model.shared_weights * bits.weights + model.head_weights * bits.plain) / 8 / ranks
        overhead = model.layers * (LAYER_S + 2 * ALL_REDUCE_S * (ranks - 1).bit_length())
        active = model.shared_weights + model.expert_share * model.expert_weights
        token = self._multiply(2 * active, bits.products) + self._activations(model.layers, model.width)
        state = 2 * read * _STATE_BYTES * model.state_values / ranks
        stream = token + self._multiply(2 * model.head_weights, bits.plain) + experts * woken + state + STREAM_S
        link = NETWORK_BYTES_PER_S * ranks
        return Speeds(
            step=weights + experts * max(0.0, 1 - asleep - woken * usual.streams) + overhead,
            stream=stream / lanes,
            context=read * self._rank_token_bytes / lanes,
            token=(token + experts * asleep / max(256, usual.prompt)) / lanes,
            pair=self._multiply(model.attended(usual.prompt / 2) * model.pair_flops, bits.plain) / lanes,
            embedding=self._embedding() / self._parallel("data"),
            copy=1 / (self._host_bytes_per_s * ranks),
            link=1 / link,
        )

    def _launches(self) -> Launches:
        layers, tower = self.model.layers / self._parallel("pipeline"), self.model.tower
        return Launches(
            GRAPH_TOKENS, GRAPH_LAUNCH_S, layers * LAYER_LAUNCH_S, LAYER_LAUNCH_S * tower.layers if tower else 0
        )

    def _multiply(self, flops: float, bits: int) -> float:
        """A device that lacks such narrow numbers widens them to 16 bits."""
        table = self.device.tflops
        tflops = table.get(bits, table[16] / (2 if bits > 16 else 1))
        return flops / (FLOPS_SHARE * tflops * 1e12 * self._parallel("tensor"))

    def _activations(self, layers: int, width: int) -> float:
        """The seconds for one token's norms, sums and all-reduces, which more ranks do not shorten."""
        nbytes, ranks = layers * width * self.bits.plain / 8, self._parallel("tensor")
        sent = 2 * nbytes * 2 * (ranks - 1) / ranks  # two all-reduces, each once around the ring and back
        local = ACTIVATION_PASSES * nbytes / (MEMORY_SHARE * self.device.memory_gb_per_s * 1e9)
        return local + sent / (PEER_SHARE * self.device.peer_gb_per_s * 1e9)

    def _embedding(self) -> float:
        if (tower := self.model.tower) is None:
            return Speeds().embedding
        picture = max(1.0, self.usual.picture)
        pairs = min(tower.tile_patches, tower.patches * picture) * tower.global_layers
        patch = self._multiply(2 * tower.patch_weights + 4 * tower.width * pairs, self.bits.plain)
        # A tower's heads are small, so its softmax takes nearly as long as its attention's products.
        patch += pairs * tower.heads / (self.device.tera_exps * 1e12 * self._parallel("tensor"))
        patch += tower.pixel_values * self.bits.plain / 8 / self._host_bytes_per_s
        patch += self._activations(tower.layers, tower.width)
        merger = self._multiply(2 * tower.merger_weights, self.bits.plain)
        return tower.patches * patch + merger + tower.layers * LAYER_S / picture

    def _kv_tokens(self) -> int:
        model, bits, engine, own = self.model, self.bits, self._engine, self.config.role(self.role)
        share = float(engine.get("gpu_memory_utilization") or MEMORY_UTILIZATION)
        share *= 1 if "gpu_memory_utilization" in own.engine else own.device_fraction
        plain = model.tower.weights if model.tower else 0.0
        layers = 0.0
        if self.role != "encoder":
            plain += model.head_weights + model.embedding_weights
            layers = model.shared_weights + model.expert_weights / self._parallel("data")
        ranks, stages = self._parallel("tensor"), self._parallel("pipeline")
        weights = (plain * bits.plain + layers * bits.weights) / 8 / ranks / stages
        free = share * self.device.memory_gib * _GIB - weights - RESERVED_BYTES
        if free > 0:
            free = self._number("kv_cache_memory_bytes", int(free))
        state = _STATE_BYTES * model.state_values / ranks / self.usual.sequence
        return int(free * self._lanes // (self._rank_token_bytes + state))
