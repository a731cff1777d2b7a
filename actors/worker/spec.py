"""The records that the fleet and a worker's actor exchange while the worker starts."""

from dataclasses import dataclass

from ray_epd.configs.schema import Config, Device, Role
from ray_epd.connectors.layout.prefix_keys import CacheSpec
from ray_epd.connectors.messages import Address, Frames, Shape
from ray_epd.connectors.messages.engine_limits import EngineLimits, Item


@dataclass(frozen=True)
class WorkerSpec:
    id: str
    role: Role
    index: int  # unique among the workers that live at the same time; added to the engine's seed
    config: Config
    device: Device
    threads: int  # for each rank; used only on a CPU


@dataclass(frozen=True)
class Whereabouts:
    node: str
    pid: int  # the actor's
    devices: tuple[str, ...]


@dataclass(frozen=True)
class Started:
    """What is known of a worker once its engine has loaded."""

    address: Address  # where it takes jobs
    kv_tokens: int  # the size of its KV cache
    cache: CacheSpec | None  # None if it shares no prefixes
    tasks: tuple[str, ...]  # vLLM's supported tasks
    max_model_len: int  # the longest sequence that the engine found room for
    takes_media: bool
    limits: EngineLimits


@dataclass(frozen=True)
class MediaSample:
    """What an encoder made of the probe's picture, for the workers with a language model to load."""

    request: Frames  # a prompt with the picture's placeholder tokens, and no pixels
    tokens: int  # the length of that prompt
    item: Item
    shape: Shape
    embedding: bytes
