"""Carries out the check of an update and the steps of a worker's start, and writes what they find into the roster."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from msgspec.structs import asdict, replace

from ray_epd.actors import placement
from ray_epd.actors.control import changes, liveness, rollout, weights
from ray_epd.actors.control.launcher import Launcher
from ray_epd.actors.control.scaling import PARTNER
from ray_epd.actors.control.state import Roster, Step, Tracked, Version
from ray_epd.actors.weights.model_files import ModelFiles
from ray_epd.actors.worker.spec import ENGINE_DIED, Configured, MediaSample
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import ROLES, Role
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import NO_REPLY

logger = logging.getLogger(__name__)

# Error texts that mean that an engine has crashed. The second is vLLM's: a worker passes it on only if its engine ended
# while loading, with no exception in its log.
_CRASHED = ENGINE_DIED, "Failed core proc(s)"
_STAT_WAIT_S = 3.0  # the timeout for a worker to read the modification times of its model's files

# A worker's `state` and `step` in the status
_SHOWN = {
    Step.RESERVE: ("placing", "waiting for Ray to find room"),
    Step.START: ("placing", "starting its process"),
    Step.CONFIGURE: ("configuring", "importing vLLM and checking its config"),
    Step.LOAD: ("loading", "fetching and loading weights, and warming up"),
    Step.PROBE_KV: ("probing", "testing a hand-off of KV"),
    Step.PROBE_MEDIA: ("probing", "running a test image, which may compile kernels"),
}


class StartTimeoutError(DeploymentError):
    """Part of a start has outlasted `start_timeout_s`, and may still be running."""


def ended_amid_kernels(error: DeploymentError) -> bool:
    """Whether the engine crashed or hung, and so may have left kernels running on its device.

    An engine that failed on its config or ran out of memory runs no kernels.
    """
    has_crashed = any(words in str(error) for words in _CRASHED) and "out of memory" not in str(error)
    return has_crashed or isinstance(error, StartTimeoutError) or NO_REPLY in str(error)


class Startup:
    """Runs the steps of workers' starts and the checks of updates. A failure raises DeploymentError."""

    def __init__(self, roster: Roster, launcher: Launcher) -> None:
        self._roster, self._launcher = roster, launcher
        self._samples: dict[tuple[str, str], MediaSample] = {}  # an encoder's test output, by model and weights

    def begin(self, worker: Tracked, step: Step) -> None:
        state, doing = _SHOWN[step]
        worker.step, worker.step_done, worker.since = step, False, self._roster.now
        worker.member = replace(worker.member, state=state, step=doing, since=time.time())

    async def take_step(self, worker: Tracked, version: Version) -> None:
        member = worker.member
        if worker.step == Step.RESERVE:  # the reconciler says how long this may take
            await self._launcher.reserve(member.id, member.role, version)
            if self._roster.current is None:  # workers are placed one at a time, so the others' wait begins anew
                self._roster.room_freed = self._roster.now
            for other in self._roster.workers.values():  # this worker may have taken devices freed for another
                other.displaced.clear()
        else:
            async with _limit(member.id, version):
                await self._limited_step(worker, version)
        worker.step_done = True
        worker.member = replace(worker.member, step="waiting for the other workers", since=time.time())

    async def _limited_step(self, worker: Tracked, version: Version) -> None:
        launcher, member = self._launcher, worker.member
        match worker.step:
            case Step.START:
                found = await launcher.locate(member.id)
                worker.member = replace(member, node=found.node, pid=found.pid, devices=found.devices)
            case Step.CONFIGURE:
                assert version.choice is not None
                configured = await launcher.configure(member.id, version.choice)
                _learn(version, member.role, member.id, configured)
                if configured:
                    await self._identify_weights(worker, configured.files)
            case Step.LOAD:
                worker.member = replace(member, **asdict(await launcher.load(member.id, member.weights)))
                version.takes_media = worker.member.takes_media
            case Step.PROBE_KV:
                if member.role != "encoder":
                    await self._probe_kv(worker, version)
                await self._add_adapters(worker, version)
            case Step.PROBE_MEDIA if member.takes_media:
                # An encoder encodes a test item, and the other roles load its result, the sample. If there is no sample
                # yet, they encode an item themselves.
                sample = None if member.role == "encoder" else self._samples.get((member.model, member.weights))
                if made := await launcher.probe_media(member.id, sample):
                    self._samples = {(member.model, member.weights): made}

    async def _identify_weights(self, worker: Tracked, files: ModelFiles) -> None:
        """Records which weights the worker has found.

        They are compared with the goal's, and not with those of the worker's own version. While this worker read the
        files, another may already have begun an update to them.
        """
        rewritten = await self._is_rewritten(files)
        if (goal := self._roster.goal) and not rollout.outdated(worker, goal):
            try:
                name = weights.identify(self._roster, goal, files, str(worker.member.node), rewritten=rewritten)
            except DeploymentError as error:
                raise DeploymentError(f"{worker.member.id}: {error}") from None
            worker.member = replace(worker.member, weights=name, files=files.for_proxies)

    async def _is_rewritten(self, files: ModelFiles) -> bool:
        """Whether the model's folder has been overwritten, for a checkpoint too large to be hashed in full.

        Unknown modification times may only mean that a new node has its own copy. So the serving workers are asked
        whether their files have changed.
        """
        known = self._roster.current and self._roster.current.weights
        return bool(known and known.is_unproven(files)) and await files_were_rewritten(self._roster, self._launcher)

    async def _probe_kv(self, worker: Tracked, version: Version) -> None:
        """Tests a KV hand-off with one peer for each distinct set of settings.

        A failure with an outdated peer does not fail the start. The worker is just never paired with such peers.
        """
        tested: set[str] = set()  # settings
        dead: set[str] = set()
        while peer := self._next_peer(worker.member, tested, dead):
            member = worker.member
            prefill, decode = (member, peer.member) if member.role == "prefill" else (peer.member, member)
            try:
                await self._launcher.probe_kv(prefill, decode)
            except DeploymentError as error:
                address = peer.member.address  # it has none if its own start has failed meanwhile
                if not (address and await liveness.answers(address)) or peer.member.id not in self._roster.workers:
                    dead.add(peer.member.id)
                    continue
                if not rollout.outdated(peer, version):
                    raise
                logger.warning("%s will not be paired with workers like %s: %s", member.id, peer.member.id, error)
                worker.member = replace(member, unfit=(*member.unfit, peer.member.settings))
            tested.add(peer.member.settings)

    def _next_peer(self, member: m.Member, tested: set[str], dead: set[str]) -> Tracked | None:
        for peer in self._roster.workers.values():
            other = peer.member
            loaded = other.state in ("probing", "ready") and not peer.gone and other.id not in dead
            fits = other.role == PARTNER[member.role] and other.shares_kv_with(member)
            if loaded and fits and other.settings not in tested:
                return peer
        return None

    async def _add_adapters(self, worker: Tracked, version: Version) -> None:
        """Loads the LoRAs that the proxies list.

        A LoRA that can no longer be loaded fails an update. Outside an update it is unloaded instead, since otherwise
        no worker could ever start again.
        """
        roster, member = self._roster, worker.member
        for adapter in list(filter(version.uses, roster.adapters.values())):
            try:
                found = await self._launcher.add_adapter(member.id, replace(adapter, id=0))
            except DeploymentError as error:
                assert member.address is not None
                if version is not roster.current or not await liveness.answers(member.address):
                    raise
                if roster.adapters.get(adapter.name) == adapter:
                    changes.unload_adapter(roster, adapter, hide=adapter.is_configured)
                    roster.record("adapter", f"LoRA '{adapter.name}' was unloaded: {error}", member.id, failure=True)
            else:
                if found.id not in (0, adapter.id):  # an encoder that uses no LoRA reads no files, and gives no id
                    await self._switch_adapter(adapter, found, version)

    async def _switch_adapter(self, old: m.Adapter, new: m.Adapter, version: Version) -> None:
        """Reloads a LoRA whose files have changed on all serving workers, as a new worker cannot load the old files."""
        roster = self._roster
        serving = [w.member.id for w in roster.workers.values() if w.ready and not rollout.outdated(w, version)]
        try:
            await asyncio.gather(*(self._launcher.add_adapter(worker, new) for worker in serving))
        except DeploymentError:  # the proxies go on listing the old one, so no worker may drop it
            await asyncio.gather(*(self._launcher.add_adapter(w, old) for w in serving), return_exceptions=True)
            raise
        if roster.adapters.get(old.name) == old:
            roster.adapters[old.name] = new
            roster.record("adapter", f"LoRA '{old.name}' was loaded again, because its files have changed")

    async def choose_transport(self, version: Version) -> None:
        placed = [w for w in self._roster.workers.values() if w.member.node and w.member.state != "draining"]
        async with _limit("the test of transports", version):
            with_kv = [w.member for w in placed if w.member.role != "encoder"]
            version.choice = await self._launcher.choose_transport(version, with_kv)
        if version.choice.warning and version.config.prefill.replicas:
            logger.warning("%s", version.choice.warning)

    async def check(self, version: Version) -> None:
        """Has vLLM check each role's config on a node that could run the role, as the result depends on the devices.

        If the cluster has no such node yet, the role's first new worker checks its own.
        """
        if version.choice is None:
            await self.choose_transport(version)
        nodes = {role: node for role in ROLES[::-1] if version.replicas[role] and (node := self._node(role, version))}
        checks = (self._launcher.check(role, version, node) for role, node in nodes.items())
        async with _limit("the check of the config", version):
            results = await asyncio.gather(*checks, return_exceptions=True)
        for (role, node), result in zip(nodes.items(), results, strict=True):
            if isinstance(result, BaseException):
                raise result
            _learn(version, role, role, result)
            if result:
                weights.identify(
                    self._roster, version, result.files, node, rewritten=await self._is_rewritten(result.files)
                )

    def _node(self, role: Role, version: Version) -> str | None:
        """Returns a node that could run the role, preferably one that runs it now."""
        roster, config = self._roster, version.config
        bundle = placement.place(config, role, placement.resolve_device(config)).bundles[0]
        in_use = {w.member.node for w in roster.workers.values() if w.ready and w.member.role == role}
        fitting = [node for node, has in roster.survey.nodes.items() if placement.fits(bundle, has)]
        return min(fitting, key=lambda node: (node in roster.survey.draining, node not in in_use), default=None)


async def files_were_rewritten(roster: Roster, launcher: Launcher) -> bool:
    """Whether the model's files have been written to since the fleet read them. Asks one serving worker per node."""
    known = roster.current and roster.current.weights
    if not (known and known.name):
        return False

    async def differs(node: str, worker: str) -> bool:
        try:
            async with asyncio.timeout(_STAT_WAIT_S):
                return await launcher.files_written(worker) != known.written.get(node)
        except (DeploymentError, TimeoutError) as error:
            logger.warning("%s could not say whether its model's files have changed: %r", worker, error)
            return False

    serving = [w.member for w in roster.workers.values() if w.ready and w.member.weights == known.name]
    by_node = {str(member.node): member.id for member in serving}
    return any(await asyncio.gather(*(differs(node, worker) for node, worker in by_node.items())))


def _learn(version: Version, role: str, worker: str, configured: Configured | None) -> None:
    """Records a role's resolved vLLM config in the version, and raises if it disagrees with other workers'.

    For example, `dtype: auto` may resolve differently on another kind of node.
    """
    if configured is None:
        version.takes_media, version.replicas["encoder"] = False, 0
        return
    version.dtype = version.dtype or configured.dtype
    if configured.dtype != version.dtype:
        seen = f"{worker} has {configured.dtype}, and others have {version.dtype}"
        raise DeploymentError(f"dtype: the workers disagree ({seen}); set `engine.dtype`")
    if configured.commit and configured.commit != (
        first := version.commits.setdefault(version.revision, configured.commit)
    ):
        seen = f"{worker} has commit {configured.commit[:8]}, and others have {first[:8]}"
        raise DeploymentError(f"revision: the workers disagree ({seen}); set `engine.revision` to one commit")
    if role == "decode":
        version.front_end = version.front_end or configured.front_end


@asynccontextmanager
async def _limit(what: str, version: Version) -> AsyncIterator[None]:
    limit = version.config.start_timeout_s
    try:
        async with asyncio.timeout(limit):
            yield
    except TimeoutError:
        raise StartTimeoutError(f"{what}: still starting after {limit:g} s; see `start_timeout_s`") from None
