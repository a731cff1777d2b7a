"""The records that the fleet and a worker's actor exchange while the worker starts."""

import os
from dataclasses import dataclass, field

from ray_epd.actors.weights.model_files import ModelFiles
from ray_epd.configs import redact
from ray_epd.configs.schema import Config, Device, Role
from ray_epd.connectors.layout.prefix_keys import CacheSpec
from ray_epd.connectors.messages import Address, Frames, Shape
from ray_epd.connectors.messages.engine_limits import EngineLimits, Item
from ray_epd.connectors.messages.fleet import Sharing
from ray_epd.connectors.records import Record

ENGINE_DIED = "its engine has died"  # part of the error when the engine dies during a start-up probe
LOST_A_RANK = "its engine has lost another rank of its gang"  # as a cause of death


@dataclass(frozen=True)
class WorkerSpec:
    id: str
    role: Role
    index: int  # unique among the workers that live at the same time; added to the engine's seed
    config: Config
    device: Device
    threads: int  # for each rank; used only on a CPU
    cores: int = 1  # the cores that it may use while no other worker on its machine has work
    # Environment variables to remove, which it inherits from an earlier version of the application.
    unset: tuple[str, ...] = ()
    commit: str | None = None  # the commit of a model on a hub, once another worker has resolved its revision
    # False once the config has been accepted, so that a LoRA whose files vanish does not stop new workers.
    checks_adapters: bool = True
    rank: int = 0  # in its gang

    def without_secrets(self, error: str) -> str:
        """Redacts an error before it leaves the worker, since the status shows it to anyone with the read-only key."""
        keys = {"keys": self.config.all_keys()}  # a tenant's variable may have any name
        return redact.text(error, self.config.model_dump(mode="json"), dict(os.environ), keys)

    @property
    def pinned_config(self) -> Config:
        """The config with `revision` set to `commit`, since a branch may move while the application runs."""
        engine = self.config.engine_of(self.role)
        if self.commit is None or engine.get("hf_config_path"):  # vLLM would look for the commit in that repository too
            return self.config
        pins = {"revision": self.commit}
        # A tokenizer from another repository must not inherit the model's commit as its revision.
        if engine.get("tokenizer", self.config.model) != self.config.model:
            pins["tokenizer_revision"] = engine.get("tokenizer_revision") or engine.get("revision") or "main"
        own = self.config.role(self.role)
        return self.config.model_copy(update={self.role: own.model_copy(update={"engine": own.engine | pins})})


@dataclass(frozen=True)
class Whereabouts:
    node: str
    pid: int  # the actor's
    devices: tuple[str, ...]
    rendezvous: tuple[str, int] | None = None  # a host and port that rank 0 of a gang keeps free for the others to dial


@dataclass(frozen=True)
class Configured:
    """What vLLM has made of a worker's config."""

    dtype: str
    # The pickled arguments and config of vLLM, for the proxies. A proxy's node may have no accelerator to build them
    # on.
    front_end: bytes
    commit: str | None = None  # of a model on a hub
    files: ModelFiles = field(default_factory=ModelFiles)
    is_moe: bool = False


class Started(Record, frozen=True, kw_only=True):
    """What is known of a worker once its engine has loaded. Each field is copied to the same field of `Member`."""

    address: Address  # where it takes jobs
    kv_tokens: int  # the size of its KV cache
    cache: CacheSpec | None  # None if it shares no prefixes
    tasks: tuple[str, ...]  # vLLM's supported tasks
    takes_media: bool
    limits: EngineLimits
    sharing: Sharing | None = None


@dataclass(frozen=True)
class MediaSample:
    """An encoder's embedding of the test image. Workers with a language model must show that they can load it."""

    request: Frames  # a prompt with the image's placeholder tokens, and no pixels
    tokens: int  # the length of that prompt
    item: Item
    shape: Shape
    embedding: bytes
