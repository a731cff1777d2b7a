"""Carries out the steps of a worker's start, the start of a connector, and the check of an update."""

import asyncio
import logging

from msgspec.structs import replace

from ray_epd.actors import placement
from ray_epd.actors.control import events as e
from ray_epd.actors.control import stopgaps
from ray_epd.actors.control.scaling import PARTNER
from ray_epd.actors.control.spec import Version
from ray_epd.actors.control.state import State, outdated
from ray_epd.actors.control.status import Step, TrackedWorker
from ray_epd.actors.control.supervisor import liveness
from ray_epd.actors.control.supervisor.launcher import Launcher
from ray_epd.actors.control.supervisor.saver import Saver
from ray_epd.actors.control.supervisor.writer import Writer
from ray_epd.actors.transport_choice import Choice
from ray_epd.actors.worker.spec import ENGINE_DIED, Configured, MediaSample, Started, Whereabouts
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import ROLES, Role
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import NO_REPLY

logger = logging.getLogger(__name__)

# Error texts that mean that an engine has crashed. The second is vLLM's: a worker passes it on only if its engine ended
# while loading, with no exception in its log.
_CRASHED = ENGINE_DIED, "Failed core proc(s)"
_STAT_WAIT_S = 3.0  # the timeout for a worker to read the modification times of its model's files

_Found = Whereabouts | e.ConfigResolved | Started | None


class Startup:
    """Each public method is a chore, and ends by sending an event. The reconciler says how long it may take."""

    def __init__(self, writer: Writer, saver: Saver, launcher: Launcher) -> None:
        self._writer, self._saver, self._launcher = writer, saver, launcher
        self._samples: dict[tuple[str, str], MediaSample] = {}  # an encoder's test output, by model and weights

    async def take_step(self, worker_id: str) -> None:
        state = self._writer.state
        worker = state.workers[worker_id]
        version = stopgaps.version_of(state, worker) or state.goal
        if version is None or (outdated(worker, version) and not worker.tests_its_device):  # it is about to be removed
            return
        await self._saver.saved()
        try:
            first, *others = await self._steps(worker, version)
            self._writer.send(e.StepDone(worker_id, first, tuple(others)))
        except DeploymentError as error:
            self._writer.send(e.StartFailed(worker_id, str(error), await self._ended_amid_kernels(worker, str(error))))

    async def start_pool(self, node: str) -> None:
        pool, goal = self._writer.state.status.pools[node], self._writer.state.goal
        await self._saver.saved()
        leaving = set(self._writer.state.status.removing)  # the node's last connector may still hold the disk cache
        await self._writer.until(lambda state: leaving.isdisjoint(state.status.removing))
        try:
            if goal is None or goal.choice is None or goal.pool != pool.settings:
                raise DeploymentError(f"{pool.id}: its config is no longer wanted")
            self._writer.send(e.PoolStarted(await self._launcher.start_connector(pool.id, node, goal)))
        except DeploymentError as error:
            self._writer.send(e.PoolFailed(pool.id, str(error)))

    async def choose_transport(self) -> None:
        version = self._writer.state.target
        assert version is not None
        try:
            await self._pin_transport(version)
        except DeploymentError as error:
            self._writer.send(e.CheckFailed(version.number, str(error)))

    async def check(self) -> None:
        """Has vLLM check each role's config on a node that could run the role, as the result depends on the devices.

        If the cluster has no such node yet, the role's first new worker checks its own.
        """
        version = self._writer.state.target
        assert version is not None
        try:
            version = replace(version, choice=version.choice or await self._pin_transport(version))
            nodes = {
                role: node for role in ROLES[::-1] if version.replicas[role] and (node := self._node(role, version))
            }
            checks = (self._launcher.check(role, version, self._commit(version), node) for role, node in nodes.items())
            results = {}
            for role, result in zip(nodes, await asyncio.gather(*checks, return_exceptions=True), strict=True):
                if isinstance(result, BaseException):
                    raise result
                results[role] = await self._resolved(result, nodes[role])
            self._writer.send(e.Checked(version.number, results))
        except DeploymentError as error:
            self._writer.send(e.CheckFailed(version.number, str(error)))

    async def _steps(self, worker: TrackedWorker, version: Version) -> list[_Found]:
        """Has all ranks of a gang take the step at once, since they wait for each other while they load.

        The first error ends the step: the other ranks would go on waiting for the one that has failed.
        """
        if worker.step == Step.RESERVE:
            leaving = set(self._writer.state.status.removing)  # their devices may be the ones that it needs
            await self._writer.until(lambda state: leaving.isdisjoint(state.status.removing))
            ids = [member.id for member in worker.members]
            await self._launcher.reserve(ids, worker.member.role, version, self._commit(version))
            return [None]
        try:
            async with asyncio.TaskGroup() as tasks:
                steps = [tasks.create_task(self._step(worker, member, version)) for member in worker.members]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [step.result() for step in steps]

    async def _step(self, worker: TrackedWorker, member: m.Member, version: Version) -> _Found:
        launcher = self._launcher
        match worker.step:
            case Step.START:
                return await launcher.locate(member.id)
            case Step.CONFIGURE:
                assert version.choice is not None
                configured = await launcher.configure(member.id, version.choice, worker.rendezvous)
                return await self._resolved(configured, str(member.node))
            case Step.LOAD:
                return await launcher.load(member.id, member.weights)
            case Step.PROBE_KV:
                if member.role != "encoder":
                    await self._probe_kv(member, version)
                await self._add_adapters(member, version)
            case Step.PROBE_MEDIA if member.takes_media:
                # An encoder encodes a test item, and the other roles load its result, the sample. If there is no sample
                # yet, they encode an item themselves.
                sample = None if member.role == "encoder" else self._samples.get((member.model, member.weights))
                if made := await launcher.probe_media(member.id, sample):
                    self._samples = {(member.model, member.weights): made}
        return None

    async def _ended_amid_kernels(self, worker: TrackedWorker, error: str) -> bool:
        """Whether the engine crashed or hung beside others under MPS, and so may have left kernels running there.

        An engine that failed on its config or ran out of memory runs no kernels.
        """
        if not (worker.tests_its_device and self._writer.state.mps_neighbours(worker.member)):
            return False
        has_crashed = any(words in error for words in _CRASHED) and "out of memory" not in error
        return has_crashed or NO_REPLY in error or bool(await self._launcher.cause_of_death(worker.member.id))

    async def _resolved(self, configured: Configured | None, node: str) -> e.ConfigResolved:
        """Also finds out whether the model's folder has been overwritten, for a checkpoint too large to hash in full.

        Unknown modification times may only mean that a new node has its own copy. So the serving workers are asked
        whether their files have changed.
        """
        state = self._writer.state
        known = state.current and state.current.weights
        is_unproven = bool(configured and known and known.is_unproven(configured.files))
        return e.ConfigResolved(configured, node, is_unproven and await files_were_rewritten(state, self._launcher))

    async def _probe_kv(self, member: m.Member, version: Version) -> None:
        """Tests a KV hand-off with one peer for each distinct set of settings.

        A failure with an outdated peer does not fail the start. The worker is just never paired with such peers.

        Each rank of a gang is tested, and they spread over the ranks of a peer that is a gang too.
        """
        tested: set[str] = set()  # settings
        dead: set[str] = set()
        while peer := self._next_peer(member, tested, dead):
            other = peer.members[member.rank % len(peer.members)]
            try:
                await self._launcher.probe_kv(*((member, other) if member.role == "prefill" else (other, member)))
            except DeploymentError as error:
                is_alive = other.address and await liveness.answers(other.address)
                listed = self._writer.state.workers.get(peer.member.id)
                if not (is_alive and listed and listed.member.state != "failed"):
                    dead.add(peer.member.id)
                    continue
                if not outdated(peer, version):
                    raise
                logger.warning("%s will not be paired with workers like %s: %s", member.id, other.id, error)
                self._writer.send(e.PeerUnfit(member.gang or member.id, other.settings))
            tested.add(other.settings)

    def _next_peer(self, member: m.Member, tested: set[str], dead: set[str]) -> TrackedWorker | None:
        for peer in self._writer.state.workers.values():
            other = peer.member
            loaded = other.state in ("probing", "ready") and not peer.gone and other.id not in dead
            fits = other.role == PARTNER[member.role] and other.shares_kv_with(member)
            if loaded and fits and other.settings not in tested:
                return peer
        return None

    async def _add_adapters(self, member: m.Member, version: Version) -> None:
        """Loads the LoRAs that the proxies list.

        A LoRA that can no longer be loaded fails an update. Outside an update it is unloaded instead, since otherwise
        no worker could ever start again.
        """
        for adapter in list(filter(version.uses, self._writer.state.spec.adapters.values())):
            try:
                found = await self._launcher.add_adapter(member.id, replace(adapter, id=0))
            except DeploymentError as error:
                assert member.address is not None
                current = self._writer.state.current
                if not (current and current.number == version.number and await liveness.answers(member.address)):
                    raise
                self._writer.send(e.AdapterLost(adapter, member.id, str(error)))
            else:
                if found.id not in (0, adapter.id):  # an encoder that uses no LoRA reads no files, and gives no id
                    await self._switch_adapter(adapter, found, version)

    async def _switch_adapter(self, old: m.Adapter, new: m.Adapter, version: Version) -> None:
        """Reloads a LoRA whose files have changed on all serving workers, as a new worker cannot load the old files."""
        serving = [w.member.id for w in self._writer.state.workers.values() if w.ready and not outdated(w, version)]
        try:
            await asyncio.gather(*(self._launcher.add_adapter(worker, new) for worker in serving))
        except DeploymentError:  # the proxies go on listing the old one, so no worker may drop it
            await asyncio.gather(*(self._launcher.add_adapter(w, old) for w in serving), return_exceptions=True)
            raise
        self._writer.send(e.AdapterChanged(old, new))

    async def _pin_transport(self, version: Version) -> Choice:
        placed = [member for member in self._writer.state.members.values() if member.node]
        with_kv = [member for member in placed if member.role != "encoder" and member.state != "draining"]
        choice = await self._launcher.choose_transport(version, with_kv)
        if choice.warning and version.config.prefill.replicas:
            logger.warning("%s", choice.warning)
        self._writer.send(e.TransportChosen(version.number, choice))
        return choice

    def _commit(self, version: Version) -> str | None:
        return self._writer.state.spec.commits.get(version.revision)

    def _node(self, role: Role, version: Version) -> str | None:
        """Returns a node that could run the role, preferably one that runs it now."""
        state = self._writer.state
        bundle, survey = version.placement_of(role).bundles[0], state.status.survey
        in_use = {w.member.node for w in state.workers.values() if w.ready and w.member.role == role}
        fitting = [node for node, has in survey.nodes.items() if placement.fits(bundle, has)]
        return min(fitting, key=lambda node: (node in survey.draining, node not in in_use), default=None)


async def files_were_rewritten(state: State, launcher: Launcher) -> bool:
    """Whether the model's files have been written to since the fleet read them. Asks one serving worker per node."""
    known = state.current and state.current.weights
    if not (known and known.files.written):
        return False

    async def differs(node: str, worker: str) -> bool:
        try:
            async with asyncio.timeout(_STAT_WAIT_S):
                return await launcher.files_written(worker) != known.written.get(node)
        except (DeploymentError, TimeoutError) as error:
            logger.warning("%s could not say whether its model's files have changed: %r", worker, error)
            return False

    serving = [w for w in state.workers.values() if w.ready and w.member.weights == known.name]
    by_node = {str(member.node): member.id for worker in serving for member in worker.members}
    return any(await asyncio.gather(*(differs(node, worker) for node, worker in by_node.items())))
