"""What the fleet should be: the versions of the config, and what operators have changed while it runs.

These records are saved, so a change to them must still open the older ones; see `store.py`.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, Self

from msgspec.structs import replace

from ray_epd.actors import placement
from ray_epd.actors.control import scaling
from ray_epd.actors.transport_choice import Choice
from ray_epd.actors.weights.model_files import ModelFiles
from ray_epd.configs import digests
from ray_epd.configs.platform.tenants import key_variables
from ray_epd.configs.schema import ROLES, Config, Role
from ray_epd.connectors import messages as m
from ray_epd.connectors.records import Record

Entry = Mapping[str, Any]  # an application's entry in Serve's config


class Weights(Record, frozen=True, kw_only=True):
    """One state of the files in a model's folder. Once the files are overwritten, they count as other `Weights`.

    Large files are *sampled*: only pieces of them are hashed, so their modification times matter too.
    """

    name: str  # part of every cache key that workers share
    files: ModelFiles  # as they were first found
    written: Mapping[str, str] = {}  # `ModelFiles.written`, by node
    # The previous weights' `written`, by node. It is set if their hashes equal ours, so that only the modification
    # times tell them apart.
    written_before: Mapping[str, str] = {}

    @classmethod
    def of(cls, files: ModelFiles, first_seen: float = 0.0) -> Self:
        """Weights that have no fingerprint, as in object storage, are named by the time `first_seen`.

        They may be overwritten unnoticed, so what a disk cache has from an earlier start must not be used for them.
        """
        parts = *files.content, files.is_sampled and files.written, not files.weights and first_seen
        return cls(name=digests.digest(*parts) if any(parts) else "", files=files)

    def match(self, files: ModelFiles, node: str) -> bool:
        """Whether a node's files are these weights.

        If only samples of the files were hashed, any write makes them other weights, since samples may miss a change.
        """
        was_written_to = self.written.get(node, files.written) != files.written
        return files.content == self.files.content and not (files.is_sampled and was_written_to)

    def is_unproven(self, files: ModelFiles) -> bool:
        """Whether the files were only sampled, and have modification times that no node has reported before.

        They may then be either a new node's own copy of these weights, or a shared folder that has been overwritten.
        """
        return files.is_sampled and files.written not in self.written.values()


class Version(Record, frozen=True, kw_only=True):
    """One config of the application, with all that is pinned for its workers, as in a lock file."""

    id: str  # `digests.whole`
    number: int = 0  # the id of the update that rolls it out
    config: Config
    environment: str  # a digest of the `runtime_env` in which Serve built the application
    runtime_env: Mapping[str, Any]
    replicas: Mapping[Role, int]  # wanted; `epd scale` and the autoscaler change them
    entry: Entry | None = None  # None if Python code deployed the application

    # From `configs/digests.py`. They are saved, since a later release may compute other digests for the same config.
    settings: Mapping[Role, str]
    base: str
    model: str
    api: str
    handoff: str
    embeddings: str
    code: str
    relabels: bool  # see `scaling.relabels`

    # What the config leaves open. The first worker or check that finds a value pins it for the others.
    choice: Choice | None = None
    dtype: str | None = None
    weights: Weights | None = None
    takes_media: bool = True
    front_end: bytes = b""  # vLLM's resolved config, from which a proxy builds its API layer
    is_moe: bool | None = None

    @classmethod
    def of(cls, config: Config, environment: str, runtime_env: Mapping[str, Any]) -> Self:
        """Raises DeploymentError if a worker of this config could never be placed."""
        replicas = {role: config.role(role).replicas for role in ROLES}
        for role in filter(replicas.__getitem__, ROLES):
            placement.place(config, role, placement.resolve_device(config))
        return cls(
            id=digests.whole(config, environment),
            config=config,
            environment=environment,
            runtime_env=runtime_env,
            replicas=replicas,
            settings={role: digests.settings(config, role, runtime_env) for role in ROLES},
            base=digests.base(config),
            model=digests.model(config),
            api=digests.api(config, environment),
            handoff=digests.handoff(config, runtime_env),
            embeddings=digests.embeddings(config),
            code=digests.code(config, runtime_env),
            relabels=scaling.relabels(config),
        )

    def after(self, current: "Version") -> "Version":
        """Returns this version as it would follow `current`, with those of its pins that still apply."""
        version = self._keeping_kv_connector() if current.config.prefill.replicas else self
        if version.model == current.model:
            replicas = {**version.replicas, "encoder": version.replicas["encoder"] * current.takes_media}
            pins = {"dtype": current.dtype, "takes_media": current.takes_media, "weights": current.weights}
            version = replace(version, replicas=replicas, is_moe=current.is_moe, **pins)
        if version.api == current.api:
            version = replace(version, front_end=current.front_end)
        if digests.transport(version.config) == digests.transport(current.config):
            version = replace(version, choice=current.choice)
        return version._keeping_settings(current)

    def _keeping_settings(self, current: "Version") -> "Version":
        """A variable that holds a tenant's key in only one of the two versions must not restart any worker."""
        keys = [name for version in (self, current) for name in key_variables(version.config.tenants)]

        def is_same(role: Role) -> bool:
            return len({digests.settings(one.config, role, one.runtime_env, keys) for one in (self, current)}) == 1

        return replace(self, settings={role: (current if is_same(role) else self).settings[role] for role in ROLES})

    def _keeping_kv_connector(self) -> "Version":
        """If the config has no prefill worker, the result's still lists one, though none is wanted.

        Decode thus keeps its KV connector, and need not restart.
        """
        config = self.config
        if config.prefill.replicas:
            return self
        kept: dict[str, Any] = {"prefill": config.prefill.model_copy(update={"replicas": 1})}
        if scales := config.autoscale:
            most = scales.max_replicas.model_copy(update={"prefill": 0})
            kept["autoscale"] = scales.model_copy(update={"max_replicas": most})
        version = Version.of(config.model_copy(update=kept), self.environment, self.runtime_env)
        return replace(version, id=self.id, replicas=self.replicas, entry=self.entry)

    def unpinned(self) -> Self:
        return replace(self, choice=None, dtype=None, weights=None, takes_media=True, front_end=b"", is_moe=None)

    @property
    def revision(self) -> str:
        return f"{self.config.model}@{self.config.engine_of('decode').get('revision')}"

    @property
    def weights_name(self) -> str:
        return self.weights.name if self.weights else ""

    @property
    def pool(self) -> str:
        """The settings of the pools. A connector must be replaced when they change."""
        assert self.choice is not None
        choice, disk = self.choice, f" {digests.digest(self.config.disk_cache)}" * bool(self.config.disk_cache)
        return f"{self.config.transfer.pool_size} {choice.pools_use_mooncake} {choice.protocol} {self.code}{disk}"

    def devices(self, role: Role) -> float:
        """How many devices one replica of this role takes."""
        return self.config.devices({role: 1})

    def gang_size(self, role: Role) -> int:
        """How many workers of this role are started and stopped as one."""
        return placement.gang_size(self.config, role, is_moe=self.is_moe)

    def parts(self, role: Role) -> int:
        """How many `TrackedWorker`s a replica has: one, unless its data-parallel ranks are independent."""
        return self.config.parallel_size(role, "data") // self.gang_size(role)

    @property
    def wanted(self) -> dict[Role, int]:
        """How many `TrackedWorker`s each role should have."""
        return {role: count * self.parts(role) for role, count in self.replicas.items()}

    def placement_of(self, role: Role) -> placement.Placement:
        return placement.place(self.config, role, placement.resolve_device(self.config), self.gang_size(role))

    def restarts(self, current: "Version") -> list[Role]:
        """The roles whose workers have other settings in this version than in `current`."""
        return [role for role in ROLES if self.replicas[role] and self.settings[role] != current.settings[role]]

    def uses(self, adapter: m.Adapter) -> bool:
        """Whether its workers must have this LoRA."""
        listed = self.config.api.get("lora_modules"), self.config.engine_of("decode").get("default_mm_loras")
        # A path ends a `name=path`, or is a value in a mapping or in JSON text.
        whole_path = rf'[="]{re.escape(adapter.path)}\\?"'
        is_wanted = not adapter.is_configured or bool(re.search(whole_path, json.dumps(listed, ensure_ascii=False)))
        return bool(adapter.path) and adapter.base == self.base and is_wanted


class FleetSpec(Record, frozen=True, kw_only=True):
    current: Version | None = None  # the last good version; None until the first start has succeeded
    target: Version | None = None  # the version that an update is rolling out
    previous: Version | None = None  # the one that served before `current`, for `epd rollback`
    abandoned: tuple[Version, ...] = ()  # of updates that have failed, while their proxies may still serve
    deploy: str = ""  # names the last `serve deploy` that the spec accounts for; see `serve_sync.py`
    commits: Mapping[str, str] = {}  # the hub's commit for each `Version.revision`, pinned for all versions
    adapters: Mapping[str, m.Adapter] = {}  # the LoRAs by name; see `transitions/adapters.py`
    autoscale_resumes: float = 0.0  # when the autoscaler's pause after `epd scale` ends
