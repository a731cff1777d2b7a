"""A model as the roofline needs it: its matrices by their use, and its caches."""

from collections import Counter
from dataclasses import dataclass
from math import inf

from ray_epd.app.planner.checkpoint import caches, counted, headers, layers, meta_device, tower
from ray_epd.app.planner.checkpoint.caches import LayerCache
from ray_epd.app.planner.checkpoint.model_config import Checkpoint, ModelSection
from ray_epd.app.planner.checkpoint.tensors import Matrices, Use, is_loaded, use_of
from ray_epd.app.planner.checkpoint.tower import Tower


@dataclass(frozen=True)
class Architecture:
    source: str  # where the shapes were read from, for a report
    matrices: Matrices
    values: Counter[Use]  # the matrices' parameters, by use
    layers: int
    width: int
    vocabulary: int
    heads: int
    kv_heads: int  # a cache can be divided among no more ranks than this
    expert_share: float  # the share of the routed experts that one token activates
    active_experts: int  # their number
    caches: Counter[LayerCache]
    state_values: int  # the size of one sequence's state, summed over all recurrent layers
    longest: int
    is_latent: bool  # its attention is MLA
    tower: Tower | None

    @property
    def has_plain_attention(self) -> bool:
        """Whether every layer keeps each token's keys and values, and attends to all of them."""
        is_whole = all(min(cache.window, cache.reach) == inf for cache in self.caches)
        return is_whole and not (self.is_latent or self.state_values)

    def kv_bytes(self, bits: float, length: float) -> float:
        """Returns the bytes of KV stored for an average token, in a sequence of this length."""
        return sum(n * c.values * (c.bits or bits) / 8 * min(1, c.window / length) for c, n in self.caches.items())

    def read_bytes(self, bits: float, length: float) -> float:
        """Returns the bytes of KV that a decode step reads for an average token, in a sequence of this length."""
        return sum(n * c.values * (c.bits or bits) / 8 * _attended(c, length) for c, n in self.caches.items())

    def pair_flops(self, length: float) -> float:
        """Returns the attention FLOPs between the last of `length` tokens and an average earlier one."""
        return sum(n * cache.pair_flops * _attended(cache, length) for cache, n in self.caches.items())


def _attended(cache: LayerCache, length: float) -> float:
    return min(1, cache.window / length, cache.reach / length)


def read(files: Checkpoint) -> Architecture:
    """Reads the weights' shapes from the most reliable source that has them. Raises ValueError if all sources fail."""
    whole, problems = files.whole, []
    for attempt in (_from_headers, _from_transformers, _from_keys):
        try:
            if found := attempt(files):
                return found
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            problems.append(str(error) if isinstance(error, ValueError) else f"a value has the wrong form ({error})")
    kind = whole.own("model_type")
    hint = f". With the weights' files, or with torch and a transformers that has '{kind}', more models can be read"
    raise ValueError("; ".join(dict.fromkeys(problems)) + hint * bool(kind and len(problems) == 1))


def _from_headers(files: Checkpoint) -> Architecture | None:
    matrices = headers.read(files)
    return _of(files.whole, matrices, "the headers of its safetensors files") if matrices else None


def _from_transformers(files: Checkpoint) -> Architecture | None:
    if not (built := meta_device.build(files.whole)):
        return None
    found = _of(files.whole, built[0], "transformers' own model")
    _refuse([key for key in files.whole.text.unread_sizes() if key not in built[1]])
    return found


def _from_keys(files: Checkpoint) -> Architecture:
    found = _of(files.whole, counted.count(files.whole), "the keys of its config.json")
    _refuse(files.whole.text.unread_sizes())
    return found


def _refuse(keys: list[str]) -> None:
    if keys:
        raise ValueError(f"what `{'`, `'.join(keys)}` does to the model's size is not known")


def _of(whole: ModelSection, matrices: Matrices, source: str) -> Architecture:
    text, geometry = whole.text, tower.of(whole)
    depth, experts = len(layers.kinds(text)), layers.experts(text)
    stated = (text.own("tie_word_embeddings"), whole.own("tie_word_embeddings"), text.get("tie_word_embeddings"))
    is_tied = next((one for one in stated if one is not None), False)
    matrices = {
        name: matrix
        for name, matrix in matrices.items()
        if is_loaded(name, depth) and not (is_tied and use_of(name) == "head")
    }
    values: Counter[Use] = Counter()
    for name, matrix in matrices.items():
        values[use_of(name)] += matrix.values
    if bool(experts) != bool(values["experts"]):
        raise ValueError("`num_experts` does not fit its weights; give it in `engine.hf_overrides`")
    if geometry and not values["patches"]:
        raise ValueError("the tower that `vision_config` describes was not found among its weights")
    found, recurrent = caches.of(text, matrices)
    is_latent = bool(text.get("kv_lora_rank"))
    kv_heads = layers.kv_heads(text)
    return Architecture(
        source=source,
        matrices=matrices,
        values=values,
        layers=depth,
        width=layers.width(text),
        vocabulary=text.size("vocab_size"),
        heads=layers.heads(text),
        kv_heads=1 if is_latent else kv_heads,
        expert_share=layers.active_experts(text) / experts if experts else 0.0,
        active_experts=layers.active_experts(text) if experts else 0,
        caches=found,
        state_values=recurrent * layers.state_values(text) if recurrent else 0,
        longest=text.get("max_position_embeddings", "model_max_length", "n_positions", default=1 << 30),
        is_latent=is_latent,
        tower=geometry,
    )
