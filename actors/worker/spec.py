"""What a worker is told as it starts, and what it answers."""

from dataclasses import dataclass

from ray_epd.configs.schema import Config, Device, Role
from ray_epd.connectors.layout.prefix_keys import CacheSpec
from ray_epd.connectors.messages import Address, Frames, Shape
from ray_epd.connectors.messages.engine_limits import EngineLimits, Item

START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"


@dataclass(frozen=True)
class WorkerSpec:
    id: str
    role: Role
    index: int  # unique among the workers that live at the same time
    config: Config
    device: Device
    threads: int


@dataclass(frozen=True)
class Whereabouts:
    node: str
    pid: int
    devices: tuple[str, ...]


@dataclass(frozen=True)
class Started:
    address: Address  # where it takes jobs
    kv_tokens: int  # the size of its cache
    cache: CacheSpec | None
    tasks: tuple[str, ...]
    max_model_len: int  # the longest sequence that the engine found room for
    takes_media: bool
    limits: EngineLimits


@dataclass(frozen=True)
class MediaSample:
    """What an encoder made of the probe's picture, for the workers with a language model to load."""

    request: Frames  # a prompt with the picture's place, and no pixels
    tokens: int
    item: Item
    shape: Shape
    embedding: bytes
