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

ENGINE_DIED = "its engine has died"  # in the error of a test that a worker has outlived


@dataclass(frozen=True)
class WorkerSpec:
    id: str
    role: Role
    index: int  # unique among the workers that live at the same time; added to the engine's seed
    config: Config
    device: Device
    threads: int  # for each rank; used only on a CPU
    cores: int = 1  # that it may take while no other worker on its machine has work
    unset: tuple[str, ...] = ()  # variables that it inherits from an earlier version of the application
    commit: str | None = None  # of a model on a hub, once another worker has resolved its revision
    checks_adapters: bool = True  # false once the config has passed: a LoRA that vanishes must not stop new workers

    def without_secrets(self, error: str) -> str:
        """For an error that leaves the worker, since the status shows it to whoever has the read-only key."""
        return redact.text(error, self.config.model_dump(mode="json"), dict(os.environ))

    @property
    def pinned_config(self) -> Config:
        """The config with `revision` set to `commit`, since a branch may move while the application runs."""
        engine = self.config.engine_of(self.role)
        if self.commit is None or engine.get("hf_config_path"):  # vLLM would look for the commit in that repository too
            return self.config
        pins = {"revision": self.commit}
        if engine.get("tokenizer", self.config.model) != self.config.model:  # it too defaults to `revision`
            pins["tokenizer_revision"] = engine.get("tokenizer_revision") or engine.get("revision") or "main"
        own = self.config.role(self.role)
        return self.config.model_copy(update={self.role: own.model_copy(update={"engine": own.engine | pins})})


@dataclass(frozen=True)
class Whereabouts:
    node: str
    pid: int  # the actor's
    devices: tuple[str, ...]


@dataclass(frozen=True)
class Configured:
    """What vLLM has made of a worker's config."""

    dtype: str
    front_end: bytes  # all of it, for a proxy on a node that may have no accelerator to resolve it against
    commit: str | None = None  # of a model on a hub
    files: ModelFiles = field(default_factory=ModelFiles)


class Started(Record, frozen=True, kw_only=True):
    """What is known of a worker once its engine has loaded. Each field becomes the one of its name in `Member`."""

    address: Address  # where it takes jobs
    kv_tokens: int  # the size of its KV cache
    cache: CacheSpec | None  # None if it shares no prefixes
    tasks: tuple[str, ...]  # vLLM's supported tasks
    takes_media: bool
    limits: EngineLimits
    sharing: Sharing | None = None


@dataclass(frozen=True)
class MediaSample:
    """What an encoder made of the probe's image, for the workers with a language model to load."""

    request: Frames  # a prompt with the image's placeholder tokens, and no pixels
    tokens: int  # the length of that prompt
    item: Item
    shape: Shape
    embedding: bytes
