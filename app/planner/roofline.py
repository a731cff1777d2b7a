"""Estimates a worker's step-time model from the model's bytes and FLOPs and the device's peak rates. Pure.

The step-time model is linear, but a few costs are not: more streams activate more experts, and a sliding window caps
attention. Those costs are evaluated at the load's `TypicalSizes`.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import ceil, inf
from typing import Any, NamedTuple

from ray_epd.actors import placement
from ray_epd.app.planner.accelerators import Accelerator
from ray_epd.app.planner.checkpoint.architecture import Architecture
from ray_epd.app.planner.checkpoint.precision import Precision
from ray_epd.app.planner.simulator.simulation_config import Launches, SimulationConfig, Workers
from ray_epd.configs.schema import Config, Role
from ray_epd.configs.vllm_spelling import without_unit
from ray_epd.connectors.messages import Speeds

# Fitted to measurements on GPUs; see docs/sizing.md.
MEMORY_SHARE = 0.88  # the share of the peak memory bandwidth that a kernel reaches
FLOPS_SHARE = 0.8
PEER_SHARE = 0.85
LAYER_S = 65e-6  # for starting one layer's kernels
ALL_REDUCE_S = 1e-6  # an all-reduce's fixed latency, for each doubling of its ranks
STREAM_S = 27e-6  # for sampling and book-keeping
ACTIVATION_PASSES = 25  # how often each rank reads or writes a token's activations in one layer

# The CPU time that it takes to launch a step's kernels. These values are assumed, not fitted.
GRAPH_LAUNCH_S = 0.5e-3
GRAPH_TOKENS = 512  # vLLM captures CUDA graphs for steps up to this size
LAYER_LAUNCH_S = 0.5e-3  # per layer without a CUDA graph, as in a step above `GRAPH_TOKENS` or in a vision tower

NETWORK_BYTES_PER_S = 40e9  # of each device's own network card
DEVICES_PER_NODE = SimulationConfig.devices_per_node
ALL_TO_ALL_S = 25e-6  # the assumed fixed latency of sending tokens to their experts, or back
_GATHERING_BACKEND, _BY_NODE_BACKEND = "allgather_reducescatter", "deepep_high_throughput"
_HOST_SHARE = 0.8
_GIB = 1 << 30
RESERVED_BYTES = 3 * _GIB  # for activations, graphs and the collectives' buffers
MEMORY_UTILIZATION = 0.92  # vLLM's default
_STATE_BYTES = 4
_BLOCK_TOKENS, _ASCEND_BLOCK_TOKENS = 64, 128  # the default `block_size`


class TypicalSizes(NamedTuple):
    prompt: float  # tokens
    sequence: float  # tokens, in the middle of an answer
    image: float  # the tokens (embeddings) of one image
    streams: float = 1  # how many requests one replica decodes at once
    images: float = 1  # the number of images in a request that has any


@dataclass(frozen=True)
class Roofline:
    model: Architecture
    bits: Precision
    device: Accelerator
    config: Config
    role: Role
    usual: TypicalSizes

    def workers(self) -> Workers:
        """Returns the role's estimated speeds and limits. `kv_tokens` is below 1 if the weights do not fit."""
        engine, device, config = self._engine, self.device, self.config
        is_large = device.memory_gib >= 70 and not device.name.startswith("A100")  # as vLLM chooses its defaults
        batch = 16384 if device.memory_gib >= 160 else 8192 if is_large else 2048
        is_full_length = engine.get("max_model_len") in (-1, "-1", "auto")
        longest = self.model.longest if is_full_length else self._number("max_model_len", self.model.longest)
        cuts_prompts = engine.get("enable_chunked_prefill") is not False
        batch = self._number("max_num_batched_tokens", batch if cuts_prompts else max(batch, longest))
        return Workers(
            config.role(self.role).replicas,
            self._speeds(),
            kv_tokens=self._kv_tokens(),
            batch_tokens=batch,
            streams=self._number("max_num_seqs", 1024 if is_large else 256),
            devices=config.devices({self.role: 1}),
            longest=longest if cuts_prompts else min(longest, batch),
            launches=self._launches(),
            per_replica=self._parallel("data"),
            cuts_prompts=cuts_prompts,
            is_gang=self._gang > 1,
            shared_token=self._shared_token(),
        )

    @property
    def token_bytes(self) -> float:
        """The bytes of KV for an average token, over all ranks."""
        return self.model.kv_bytes(self.bits.kv, self.usual.sequence)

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
        """How many batches a worker runs at once, through pipeline parallelism."""
        return self.config.engine_ranks(self.role) // self._parallel("tensor")

    @property
    def _gang(self) -> int:
        """How many workers share the experts."""
        return placement.gang_size(self.config, self.role, is_moe=bool(self.model.expert_share))

    @property
    def _kv_ranks(self) -> int:
        """The number of ranks that a token's KV is sharded across. Further ranks hold copies."""
        return min(self._parallel("tensor"), self.model.kv_heads * self._parallel("decode_context"))

    @property
    def _tower_ranks(self) -> int:
        """The number of ranks that the vision tower's weights are sharded across."""
        return 1 if self._engine.get("mm_encoder_tp_mode") == "data" else self._parallel("tensor")

    @property
    def _rank_layer_bytes(self) -> float:
        """The bytes of the language model's layer weights on one rank."""
        nbytes = self.bits.weight_bytes["shared"] + self.bits.weight_bytes["experts"] / self._gang
        return nbytes / self._parallel("tensor") / self._parallel("pipeline")

    @property
    def _offloaded_share(self) -> float:
        """The share of a rank's layer weights that `cpu_offload_gb` keeps in host memory."""
        return min(1.0, float(self._engine.get("cpu_offload_gb") or 0) * _GIB / self._rank_layer_bytes)

    @property
    def _host_bytes_per_s(self) -> float:
        """The bandwidth between host memory and one device."""
        return _HOST_SHARE * self.device.host_gb_per_s * 1e9

    def _speeds(self) -> Speeds:
        model, bits, usual, lanes, ranks = self.model, self.bits, self.usual, self._lanes, self._parallel("tensor")
        read = 1 / (MEMORY_SHARE * self.device.memory_gb_per_s * 1e9)  # seconds for a byte
        read_weight = read + self._offloaded_share * (1 / self._host_bytes_per_s - read)
        experts = read_weight * bits.weight_bytes["experts"] / ranks / self._gang
        inactive = (1 - model.expert_share) ** usual.streams  # the share of the experts that no stream needs
        # The share that one more stream activates. In a gang that falls on all ranks alike, so it counts as fixed.
        activated = inactive * model.expert_share if self._gang == 1 else 0.0
        head = model.vocabulary * model.width  # the LM head's parameters, which may be tied to the embedding
        head_bytes = bits.weight_bytes["head"] or head * bits.plain / 8
        weights = (read_weight * bits.weight_bytes["shared"] + read * head_bytes) / ranks
        overhead = model.layers * (
            LAYER_S + 2 * ALL_REDUCE_S * (ranks - 1).bit_length() + 2 * ALL_TO_ALL_S * (self._gang > 1)
        )
        token = self._products() + self._activations(model.layers, model.width, ranks) + self._all_to_all()
        state = 2 * read * _STATE_BYTES * model.state_values / ranks
        stream = token + self._multiply(2 * head, bits.plain) / ranks + experts * activated + state + STREAM_S
        link = NETWORK_BYTES_PER_S * ranks
        return Speeds(
            step=weights + experts * max(0.0, 1 - inactive - activated * usual.streams) + overhead,
            stream=stream / lanes,
            context=read * model.read_bytes(bits.kv, usual.sequence) / self._kv_ranks / lanes,
            token=(token + experts * inactive / max(256, usual.prompt)) / lanes,
            pair=self._multiply(model.pair_flops(usual.prompt / 2), bits.plain) / ranks / lanes,
            embedding=self._embedding(),
            copy=1 / (self._host_bytes_per_s * ranks),
            link=1 / link,
        )

    def _products(self) -> float:
        """The seconds for one token's matrix products."""
        seconds = sum(self._multiply(2 * values, narrow) for narrow, values in self.bits.products.items())
        return seconds / self._parallel("tensor")

    @property
    def _gathers_all_tokens(self) -> bool:
        """Whether each rank of the gang gets every token, as by default, and not only those for its own experts."""
        backend = self._engine.get("all2all_backend") or _GATHERING_BACKEND
        has_own_kernels = self.device.name.startswith("Ascend")
        return not self._engine.get("enable_expert_parallel") or (backend == _GATHERING_BACKEND and not has_own_kernels)

    def _all_to_all(self) -> float:
        """The seconds for sending one token to its experts and back, in all layers, while every rank does the same."""
        if self._gang == 1:
            return 0.0
        model, bits, tensor = self.model, self.bits, self._parallel("tensor")
        nodes, peer = ceil(self._gang * tensor / DEVICES_PER_NODE), PEER_SHARE * self.device.peer_gb_per_s * 1e9
        nbytes = model.layers * model.width * (min(bits.products) + bits.plain) / 8  # it may go out quantised
        if self._gathers_all_tokens:  # a ring, which uses all network cards of a node
            return (self._gang - 1) * nbytes / min(peer, DEVICES_PER_NODE * NETWORK_BYTES_PER_S if nodes > 1 else inf)
        # Kernels for throughput send a token to each node only once.
        copies = min(model.active_experts, nodes if self._engine.get("all2all_backend") == _BY_NODE_BACKEND else inf)
        return nbytes / tensor * max(model.active_experts / peer, copies * (1 - 1 / nodes) / NETWORK_BYTES_PER_S)

    def _shared_token(self) -> float:
        if self._gang == 1:
            return 0.0
        in_experts = self.model.expert_share * self.model.values["experts"] / sum(self.bits.products.values())
        return (min(1.0, in_experts) * self._products() + self._gathers_all_tokens * self._all_to_all()) / self._lanes

    def _launches(self) -> Launches:
        layers, tower = self.model.layers / self._parallel("pipeline"), self.model.tower
        graph_tokens = 0 if self._engine.get("enforce_eager") else GRAPH_TOKENS
        return Launches(
            graph_tokens, GRAPH_LAUNCH_S, layers * LAYER_LAUNCH_S, LAYER_LAUNCH_S * tower.layers if tower else 0
        )

    def _multiply(self, flops: float, bits: int) -> float:
        """Returns the seconds that `flops` take on one device, with operands of `bits` bits.

        A precision that the device's table lacks runs at the 16-bit rate, or at half of it if it is wider than 16 bits.
        """
        table = self.device.tflops
        tflops = table.get(bits, table[16] / (2 if bits > 16 else 1))
        return flops / (FLOPS_SHARE * tflops * 1e12)

    def _activations(self, layers: int, width: int, ranks: int) -> float:
        """The seconds for one token's norms, sums and all-reduces, which more ranks do not shorten."""
        nbytes = layers * width * self.bits.plain / 8
        sent = 2 * nbytes * 2 * (ranks - 1) / ranks  # two all-reduces, each once around the ring and back
        local = ACTIVATION_PASSES * nbytes / (MEMORY_SHARE * self.device.memory_gb_per_s * 1e9)
        return local + sent / (PEER_SHARE * self.device.peer_gb_per_s * 1e9)

    def _embedding(self) -> float:
        if (tower := self.model.tower) is None:
            return Speeds().embedding
        image, values, ranks = max(1.0, self.usual.image), self.model.values, self._tower_ranks
        pairs = min(tower.tile_patches, tower.patches * image) * tower.global_layers
        patch = self._multiply(2 * values["patches"] + 4 * tower.width * pairs, self.bits.plain) / ranks
        # A vision tower's attention heads are narrow, so softmax takes nearly as long as attention's matmuls.
        patch += pairs * tower.heads / (self.device.tera_exps * 1e12 * ranks)
        patch += tower.pixel_values * self.bits.plain / 8 / self._host_bytes_per_s
        patch += self._activations(tower.layers, tower.width, ranks)
        merger = self._multiply(2 * values["merger"], self.bits.plain) / ranks
        # Copies of the tower on several ranks run in parallel, but each copy encodes whole images.
        towers = min(self._parallel("tensor") / ranks, self.usual.images)
        return (tower.patches * patch + merger) / towers + tower.layers * LAYER_S / image

    def _kv_tokens(self) -> int:
        model, bits, engine, own = self.model, self.bits, self._engine, self.config.role(self.role)
        share = float(engine.get("gpu_memory_utilization") or MEMORY_UTILIZATION)
        share *= 1 if "gpu_memory_utilization" in own.engine else own.device_fraction
        nbytes, ranks = bits.weight_bytes, self._parallel("tensor")
        weights = (nbytes["patches"] + nbytes["merger"] + nbytes["idle"]) / self._tower_ranks
        weights *= not engine.get("language_model_only")
        if self.role != "encoder":
            weights += (nbytes["head"] + nbytes["embedding"]) / ranks / self._parallel("pipeline")
            weights += (1 - self._offloaded_share) * self._rank_layer_bytes
        free = share * self.device.memory_gib * _GIB - weights - RESERVED_BYTES
        if free > 0 and (blocks := self._number("num_gpu_blocks_override", 0)):
            is_ascend = self.device.name.startswith("Ascend")
            tokens = blocks * self._number("block_size", _ASCEND_BLOCK_TOKENS if is_ascend else _BLOCK_TOKENS)
            return tokens * self._parallel("decode_context")
        if free > 0:
            free = self._number("kv_cache_memory_bytes", int(free))
        state = _STATE_BYTES * model.state_values / ranks / self.usual.sequence
        return int(free * self._lanes // (self.token_bytes / self._kv_ranks + state))
