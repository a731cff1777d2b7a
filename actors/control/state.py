"""The fleet's desired and observed state. The owner actor keeps a copy, from which the next fleet takes over."""

import json
import re
import time
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any

from ray_epd.actors.control import scaling
from ray_epd.actors.transport_choice import Choice
from ray_epd.actors.weights.model_files import ModelFiles
from ray_epd.configs import digests
from ray_epd.configs.schema import ROLES, Config, Role
from ray_epd.connectors import messages as m
from ray_epd.connectors.messages.fleet import EventKind

_EVENTS_KEPT = 100
_DEPARTED_KEPT = 32
_HISTORY_KEPT = 120  # an hour


@dataclass
class Weights:
    """One state of the files in a model's folder. Once the files are overwritten, they count as other `Weights`.

    Large files are *sampled*: only pieces of them are hashed, so their modification times matter too.
    """

    name: str  # part of every cache key that workers share; empty for a model on a hub
    files: ModelFiles  # as they were first found
    written: dict[str, str] = field(default_factory=dict)  # `ModelFiles.written`, by node
    # The previous weights' `written`, by node. It is set if their hashes equal ours, so that only the modification
    # times tell them apart.
    written_before: dict[str, str] = field(default_factory=dict)
    failed_at: float = 0.0  # when an update to them failed

    @classmethod
    def of(cls, files: ModelFiles) -> "Weights":
        parts = *files.content, files.is_sampled and files.written
        return cls(digests.digest(*parts) if any(parts) else "", files)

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


@dataclass
class Version:
    """One config of the application, and what has been learnt about it."""

    id: str  # `digests.whole`
    config: Config
    environment: str  # a digest of the `runtime_env` in which Serve built the application
    runtime_env: Mapping[str, Any]
    replicas: dict[Role, int]  # wanted; `epd scale` changes them
    entry: Mapping[str, Any] | None = None  # the application's entry in Serve's config; None if Python deployed it
    choice: Choice | None = None
    dtype: str | None = None
    # The hub's commit for each `revision`; all versions of an application share this dict.
    commits: dict[str, str] = field(default_factory=dict)
    # None until a worker has read the files; versions with the same weights share the object.
    weights: Weights | None = None
    takes_media: bool = True
    front_end: bytes = b""  # vLLM's resolved config, from which a proxy builds its API layer

    @cached_property
    def settings(self) -> dict[Role, str]:
        return {role: digests.settings(self.config, role, self.runtime_env) for role in ROLES}

    @property
    def revision(self) -> str:
        return f"{self.config.model}@{self.config.engine_of('decode').get('revision')}"

    @property
    def weights_name(self) -> str:
        return self.weights.name if self.weights else ""

    @cached_property
    def base(self) -> str:
        return digests.base(self.config)

    @cached_property
    def model(self) -> str:
        return digests.model(self.config)

    @cached_property
    def api(self) -> str:
        return digests.api(self.config, self.environment)

    @cached_property
    def handoff(self) -> str:
        return digests.handoff(self.config, self.runtime_env)

    @cached_property
    def relabels(self) -> bool:
        return scaling.relabels(self.config)

    def uses(self, adapter: m.Adapter) -> bool:
        """Whether its workers must have this LoRA."""
        listed = self.config.api.get("lora_modules"), self.config.engine_of("decode").get("default_mm_loras")
        # A path ends a `name=path`, or is a value in a mapping or in JSON text.
        whole_path = rf'[="]{re.escape(adapter.path)}\\?"'
        is_wanted = not adapter.is_configured or bool(re.search(whole_path, json.dumps(listed, ensure_ascii=False)))
        return bool(adapter.path) and adapter.base == self.base and is_wanted

    def devices(self, role: Role) -> float:
        """How many devices one worker of this role takes."""
        return self.config.devices({role: 1})

    @property
    def pool(self) -> tuple[object, ...]:
        """The settings of the pools. A connector must be replaced when they change."""
        assert self.choice is not None
        transport = self.choice.pools_use_mooncake, self.choice.protocol
        return self.config.transfer.pool_size, transport, digests.code(self.runtime_env)


@dataclass
class Update:
    """A rollout of a version. The application's first start is one too."""

    id: int
    version: Version
    by_serve: bool  # Serve has deployed it; if not, `epd apply` has asked for it
    checked: bool = False
    busy: bool = False  # it is being checked, or its transport is being chosen
    workers_moved: float = 0.0  # when a worker last started, drained or left


class Step(IntEnum):
    """The steps of a worker's start, in order."""

    RESERVE = 0
    START = 1
    CONFIGURE = 2
    LOAD = 3
    PROBE_KV = 4
    PROBE_MEDIA = 5


@dataclass
class Tracked:
    """A worker: what the proxies know of it, and what only the fleet needs."""

    member: m.Member
    devices: float  # how many devices it takes
    since: float  # when its step began, or when its start failed
    step: Step = Step.RESERVE
    step_done: bool = False
    gone: bool = False  # it has died, or has drained
    displaced: list["Tracked"] = field(default_factory=list)  # the workers that were dismissed to make room for it
    enlisted: float = 0.0  # when it was first wanted
    held_back: bool = False  # it has not asked Ray for devices, since `autoscale.max_devices` has not allowed it yet

    @property
    def ready(self) -> bool:
        return self.member.state == "ready" and not self.gone

    @property
    def starting(self) -> bool:
        return self.member.state not in ("ready", "draining", "failed")

    @property
    def tests_its_device(self) -> bool:
        """Whether it is amid a step of its start that runs kernels."""
        return self.starting and self.step >= Step.LOAD and not self.step_done

    @property
    def waits_for_room(self) -> bool:
        return self.starting and self.step == Step.RESERVE and not self.step_done


@dataclass
class TrackedPool:
    """A node's connector."""

    id: str
    settings: tuple[object, ...]  # `Version.pool`
    since: float  # when its node last had a worker, or when its start failed
    info: m.ConnectorInfo | None = None  # once it has started
    failed: bool = False
    gone: bool = False


@dataclass
class TrackedProxy:
    report: m.ProxyReport
    heard: float


@dataclass(frozen=True)
class Survey:
    """What Ray says of the cluster."""

    nodes: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # each live node's resources
    draining: frozenset[str] = frozenset()  # nodes that Ray is draining
    # Why Serve could not build its latest config; Serve does not notify the fleet of that.
    build_error: str | None = None


@dataclass
class Roster:
    """All of the control plane's state.

    Times are measured by `now`, which counts the supervisor's ticks. So nothing expires while the fleet is stalled.
    """

    now: float = 0.0

    # Wanted
    current: Version | None = None  # None until the first start has succeeded
    update: Update | None = None
    adapters: dict[str, m.Adapter] = field(default_factory=dict)  # by name; see `changes.set_adapter`
    autoscale_resumes: float = 0.0  # when the autoscaler's pause after `epd scale` ends

    # Observed
    workers: dict[str, Tracked] = field(default_factory=dict)  # oldest first
    pools: dict[str, TrackedPool] = field(default_factory=dict)  # by node
    proxies: dict[str, TrackedProxy] = field(default_factory=dict)
    survey: Survey = Survey()
    declared: str = ""  # the id of the version that Serve has, or has been asked for
    declared_before: frozenset[str] = frozenset()  # ids that Serve may still run, until it accepts `declared`
    room_freed: float = 0.0  # when a worker last left
    start_seconds: dict[Role, float] = field(default_factory=dict)  # how long each role's last worker took to start

    # What has gone wrong
    failed_starts: Counter[Role] = field(default_factory=Counter)  # consecutive failures
    troubles: dict[str, str] = field(default_factory=dict)  # the last error of a role or node, until it recovers
    outcome: m.UpdateStatus | None = None  # of the last update that has ended
    serve_has_failed: bool = False  # `declared` is a version that failed, and `serve status` is left to show that
    proxy_lost: bool = False  # a serving proxy has died since the last update began
    failed_weights: Weights | None = None  # the most recent new weights whose update has failed

    # For operators
    updates: int = 0
    events: deque[m.FleetEvent] = field(default_factory=lambda: deque(maxlen=_EVENTS_KEPT))
    event_counts: Counter[tuple[EventKind, bool]] = field(default_factory=Counter)
    departed: deque[m.Member] = field(default_factory=lambda: deque(maxlen=_DEPARTED_KEPT))
    history: deque[m.HistoryPoint] = field(default_factory=lambda: deque(maxlen=_HISTORY_KEPT))

    @property
    def goal(self) -> Version | None:
        """The version that workers should have.

        An update's version becomes the goal only once it has been checked. If it needs new proxies, it must also have
        been deployed to Serve, since that replaces the fleet too.
        """
        update = self.update
        if update and update.checked and (self.declared == update.version.id or not self.needs_new_proxies):
            return update.version
        return self.current

    @property
    def needs_new_proxies(self) -> bool:
        update, current = self.update, self.current
        return update is not None and (update.by_serve or current is None or update.version.api != current.api)

    @property
    def versions(self) -> list[Version]:
        return [version for version in (self.current, self.update and self.update.version) if version]

    @property
    def expected(self) -> frozenset[str]:
        """The ids of the versions that Serve may be running as far as we know. Any other is an operator's deploy."""
        return self.declared_before | {self.declared}

    @property
    def serving_proxies(self) -> list[m.ProxyReport]:
        return [proxy.report for proxy in self.proxies.values() if proxy.report.phase == "serving"]

    @property
    def last_event(self) -> int:
        return self.events[-1].id if self.events else 0

    def mps_neighbours(self, member: m.Member) -> list[Tracked]:
        """Returns the other workers that use this worker's GPU under MPS.

        A worker that is still loading has not reported how it shares the GPU, and counts if `member` uses MPS.
        """
        place = member.node, member.devices
        beside = [w for w in self.workers.values() if (w.member.node, w.member.devices) == place and not w.gone]
        under_mps = [w for w in beside if w.member.sharing == "mps" or (member.sharing == "mps" and w.tests_its_device)]
        return [w for w in under_mps if w.member.id != member.id]

    def generators(self, model: str) -> list[Tracked]:
        """The ready workers that can answer a proxy of this model. Prefill too can run a whole request."""
        return [w for w in self.workers.values() if w.ready and w.member.role != "encoder" and w.member.model == model]

    def record(self, kind: EventKind, message: str, worker: str | None = None, *, failure: bool = False) -> None:
        self.event_counts[kind, failure] += 1
        self.events.append(
            m.FleetEvent(
                id=self.last_event + 1, time=time.time(), kind=kind, message=message, worker=worker, failure=failure
            )
        )
