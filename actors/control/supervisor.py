"""The fleet's loop: it observes, asks the reconciler what to do, and does that through the launcher.

A successor may take over at any moment, and knows only the saved roster. So the roster is saved before the proxies hear
of a change, and before an actor is killed. A fleet that has been superseded cannot save, so it misleads nobody.
"""

import asyncio
import logging
import pickle
import random
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine
from contextlib import closing, suppress
from functools import partial
from itertools import count
from typing import Any, NoReturn, Protocol

from msgspec.structs import replace

from ray_epd.actors.control import actions as do
from ray_epd.actors.control import changes, liveness
from ray_epd.actors.control.launcher import Launcher
from ray_epd.actors.control.reconciler import backoff, reconcile
from ray_epd.actors.control.startup import Startup, ended_amid_kernels
from ray_epd.actors.control.state import Roster, Step, Tracked, TrackedPool, Update, Version
from ray_epd.configs import digests
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import ROLES, Role
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.background import Background
from ray_epd.connectors.rpc.wire import CallError, dial

logger = logging.getLogger(__name__)

DRAIN_LIMIT_S = 300.0  # the longest drain; requests that still run after it resume on other workers
_TICK_S = 1.0
_RELINK_S = 5.0  # the longest wait for the proxies to connect to a new fleet
_SAVE_WAIT_S = 3.0  # if a save takes longer than this, the proxies are told of changes without it
_SERVE_WAIT_TICKS = 60  # the longest wait for Serve to pass on a config that an operator has deployed
_HELD_BACK = "waiting for others to leave, to stay within `autoscale.max_devices`"


class Audience(Protocol):
    """The supervisor's interface to the proxies. `actors/fleet/registry.py` implements it."""

    def summarize(self) -> m.Members: ...
    def announce(self, members: m.Members | None = None) -> None: ...
    async def ask_proxies(self, message: m.Message, timeout: float | None) -> list[object]: ...


class Supervisor:
    """Runs the control loop. Any other code that changes the roster must call `wake` afterwards."""

    def __init__(
        self,
        roster: Roster,
        launcher: Launcher,
        audience: Audience,
        application: str,
        serve_has_news: Callable[[], Awaitable[bool]] | None = None,
    ) -> None:
        """`serve_has_news` says whether Serve has been given a config that has not reached the roster yet."""
        self._serve_has_news = serve_has_news
        self._roster, self._launcher, self._audience, self._application = roster, launcher, audience, application
        self._startup = Startup(roster, launcher)
        self._woken, self._unsaved = asyncio.Event(), asyncio.Event()
        self._saving, self._declaring = asyncio.Lock(), asyncio.Lock()
        self._unsaved_since: float | None = None  # when a save began that has not succeeded yet
        self._relinked = asyncio.Event()  # set once the previous fleet's proxies have connected, or the wait is over
        self._tasks = Background()
        self._task_of: dict[str, asyncio.Task[Any]] = {}  # by actor: the task that starts or watches it
        self._removals = Background()
        self._crash: asyncio.Future[NoReturn] = asyncio.get_running_loop().create_future()

    async def run(self) -> NoReturn:
        """Takes over the actors in the roster, and runs the control loop. Ends only by raising a task's error."""
        try:
            await self._take_over()
            for loop in (self._decide(), self._tick(), self._survey(), self._keep_saving()):
                self._spawn(loop)
            await self._crash
            raise AssertionError("a crash has no result")
        finally:
            for task in self._tasks:
                task.cancel()

    def wake(self) -> None:
        self._woken.set()
        self._unsaved.set()

    async def save(self) -> None:
        """Returns once the roster is saved, and every actor that has left the roster has been killed."""
        self._unsaved.set()
        await self.publish()
        if self._removals:
            await asyncio.wait(self._removals)

    async def publish(self) -> None:
        """Saves the roster, and then tells the proxies what was saved."""
        async with self._saving:
            if not self._unsaved.is_set() and self._unsaved_since is None:
                return
            self._unsaved.clear()
            if self._unsaved_since is None:
                self._unsaved_since = self._roster.now
            self._clear_resolved_troubles()
            members = self._audience.summarize()
            front_ends = {version.api: version.front_end for version in self._roster.versions}
            await self._launcher.save(pickle.dumps(self._roster), front_ends)
            self._unsaved_since = None
            self._audience.announce(members)

    async def _take_over(self) -> None:
        """Adopts the serving workers and pools. Starts that the previous fleet left unfinished begin again."""
        roster = self._roster
        for worker in roster.workers.values():
            if worker.tests_its_device:
                changes.replace_mps_neighbours(roster, worker.member)
        roster.workers = {i: w for i, w in roster.workers.items() if w.member.state in ("ready", "draining")}
        roster.pools = {node: pool for node, pool in roster.pools.items() if pool.info}
        for proxy in roster.proxies.values():
            proxy.heard = roster.now
        self._spawn(self._await_proxies())
        if roster.update:
            roster.update.busy = False
        await self._launcher.adopt({*roster.workers, *(pool.id for pool in roster.pools.values())})
        roster.survey = await self._launcher.survey()
        for worker in roster.workers.values():
            self._spawn(self._watch(worker), worker.member.id)
            if worker.member.state == "draining":
                self._spawn(self._drain(worker))
        for node, pool in roster.pools.items():
            self._spawn(self._watch_pool(node, pool), pool.id)

    async def _await_proxies(self) -> None:
        """Waits for the previous fleet's proxies to connect, for at most `_RELINK_S`.

        Until a proxy connects, it routes by the previous fleet's list, and cannot be told that a worker is draining.
        """
        roster = self._roster
        deadline = roster.now + _RELINK_S
        unheard = [proxy for proxy in roster.proxies.values() if proxy.report.phase == "serving"]
        while roster.now < deadline and any(roster.proxies.get(proxy.report.id) is proxy for proxy in unheard):
            await asyncio.sleep(_TICK_S / 4)
        self._relinked.set()

    # The loops

    async def _decide(self) -> NoReturn:
        while True:
            self._woken.clear()
            while actions := reconcile(self._roster):
                for action in actions:
                    self._begin(action)
                self._unsaved.set()
            if self._unsaved_since is not None and self._roster.now >= self._unsaved_since + _SAVE_WAIT_S:
                self._audience.announce()
                # The slow save will announce its older list when it ends, so another save must follow it.
                self._unsaved.set()
            await self._woken.wait()

    async def _tick(self) -> NoReturn:
        roster = self._roster
        while True:
            await asyncio.sleep(_TICK_S)
            roster.now += _TICK_S
            if changes.forget_silent_proxies(roster):
                self.wake()
            for worker in roster.workers.values():
                if pool := roster.pools.get(str(worker.member.node)):
                    pool.since = pool.since if pool.failed else roster.now
                moves = not worker.ready and not worker.waits_for_room
                if roster.update and moves:
                    roster.update.workers_moved = roster.now
            self._woken.set()

    async def _survey(self) -> NoReturn:
        roster = self._roster
        while True:
            await asyncio.sleep(_TICK_S)
            with suppress(DeploymentError):  # if Ray's head is unreachable, the last survey stands
                survey = await self._launcher.survey()
                for node in sorted(survey.draining - roster.survey.draining):
                    if leaving := [i for i, w in roster.workers.items() if w.member.node == node]:
                        roster.record("drain", f"Ray is draining a node; replacing {', '.join(leaving)}")
                if survey != roster.survey:
                    if survey.build_error and survey.build_error != roster.survey.build_error:
                        roster.record("update", f"Serve has refused a config: {survey.build_error}", failure=True)
                    roster.survey = survey
                    self.wake()

    async def _keep_saving(self) -> NoReturn:
        while True:
            await self._unsaved.wait()
            await self._persist(self.publish)

    def _clear_resolved_troubles(self) -> None:
        roster, goal = self._roster, self._roster.goal
        for place in list(roster.troubles):
            if place in ROLES:
                ready = sum(w.ready and w.member.role == place for w in roster.workers.values())
                failing = any(w.member.state == "failed" and w.member.role == place for w in roster.workers.values())
                resolved = goal is None or (ready >= goal.replicas[place] and not failing)
            else:
                pool = roster.pools.get(place)
                resolved = pool is None or (pool.info is not None and not pool.gone)
            if resolved:
                del roster.troubles[place]

    # Actions. Each changes the roster at once, and leaves what takes time to a task.

    def _begin(self, action: do.Action) -> None:
        roster, goal, update = self._roster, self._roster.goal, self._roster.update
        match action:
            case do.StartWorker(role) if goal:
                worker = self._enlist(role, goal)
                if goal.config.device_budget is None:
                    self._take(worker, Step.RESERVE, goal, after=() if roster.current else tuple(self._removals))
                else:
                    worker.held_back, worker.member = True, replace(worker.member, step=_HELD_BACK, since=time.time())
            case do.LetIn(worker_id) if goal:
                roster.workers[worker_id].held_back = False
                self._take(roster.workers[worker_id], Step.RESERVE, goal, after=tuple(self._removals))
            case do.Advance(worker_id) if goal:
                self._advance(roster.workers[worker_id], goal)
            case do.GiveUp(worker_id, reason):
                self._start_failed(roster.workers[worker_id], reason)
            case do.Relabel(worker_id, role):
                roster.workers[worker_id].member = replace(roster.workers[worker_id].member, role=role)
                roster.record("resize", f"{worker_id} now serves as {role}", worker_id)
                self._spawn(self._persist(partial(self._launcher.relabel, worker_id, role), tries=1))
            case do.Dismiss(worker_id, reason, in_favour_of):
                worker = roster.workers[worker_id]
                worker.member = replace(worker.member, state="draining")
                if in_favour_of:
                    roster.workers[in_favour_of].displaced.append(worker)
                roster.record("drain", f"{worker_id} is draining, as {reason}", worker_id)
                self._spawn(self._drain(worker))
            case do.Remove(worker_id):
                if (worker := roster.workers.pop(worker_id)).tests_its_device:
                    changes.replace_mps_neighbours(roster, worker.member)
                self._depart(worker)
            case do.StartPool(node) if goal:
                pool = roster.pools[node] = TrackedPool(f"connector-{node[:4]}-{_tag()}", goal.pool, roster.now)
                self._spawn(self._start_pool(node, pool, goal), pool.id)
            case do.RemovePool(node):
                self._remove(roster.pools.pop(node).id)
            case do.CheckUpdate() | do.ChooseTransport() if update:
                update.busy = True
                prepare = self._startup.choose_transport if update.checked else self._startup.check
                self._spawn(self._prepare(update, prepare))
            case do.Declare(version):
                roster.declared, roster.declared_before = version.id, roster.expected
                self._spawn(self._declare(version))
            case do.EndUpdate(error):
                changes.end_update(roster, error)

    def _enlist(self, role: Role, version: Version) -> Tracked:
        """Adds a new worker to the roster, with an id such as `decode-0-1a2b`.

        The number is the lowest that no other id of that role has, and the last part is random.
        """
        taken = {known.rpartition("-")[0] for known in self._roster.workers}
        number, gone = next(n for n in count() if f"{role}-{n}" not in taken), {w.id for w in self._roster.departed}
        # A departed worker's id is not reused, or its death would be attributed to the new worker.
        while (worker_id := f"{role}-{number}-{_tag()}") in gone:
            pass
        member = m.Member(
            id=worker_id,
            role=role,
            state="placing",
            actor=f"{self._application}/{worker_id}",
            settings=version.settings[role],
            model=version.model,
            handoff=version.handoff,
            embeddings=digests.embeddings(version.config) if role == "encoder" else "",
        )
        now = self._roster.now
        self._roster.workers[worker_id] = worker = Tracked(member, version.devices(role), now, enlisted=now)
        return worker

    def _advance(self, worker: Tracked, version: Version) -> None:
        if worker.step < max(Step):
            self._take(worker, Step(worker.step + 1), version)
            return
        member = worker.member = replace(worker.member, state="ready", step=None)
        del self._roster.failed_starts[member.role]
        self._roster.start_seconds[member.role] = self._roster.now - worker.enlisted
        self._roster.record("start", f"{member.id} is ready", member.id)
        self._spawn(self._watch(worker), member.id)

    def _take(self, worker: Tracked, step: Step, version: Version, after: Collection[asyncio.Task[Any]] = ()) -> None:
        async def take() -> None:
            if after:
                await asyncio.wait(after)
            try:
                await self._startup.take_step(worker, version)
            except DeploymentError as error:
                await self._replace_harmed_neighbours(worker, error)
                if not (worker.gone or changes.try_another_transport(self._roster, version, str(error))):
                    self._start_failed(worker, str(error))

        self._startup.begin(worker, step)
        self._spawn(take(), worker.member.id)

    async def _replace_harmed_neighbours(self, worker: Tracked, error: DeploymentError) -> None:
        if not (worker.tests_its_device and self._roster.mps_neighbours(worker.member)):
            return
        if ended_amid_kernels(error) or await self._launcher.cause_of_death(worker.member.id):
            changes.replace_mps_neighbours(self._roster, worker.member)

    def _start_failed(self, worker: Tracked, error: str) -> None:
        """Kills the actor of a worker that did not start.

        If only the update under way wanted it, the update fails. Otherwise it stays listed as failed until the retry.
        """
        roster, member = self._roster, worker.member
        self._depart(worker)
        worker.member = replace(member, state="failed", error=error, step=None, node=None, pid=None, address=None)
        worker.since = roster.now
        roster.record(
            "start", f"{member.id} did not start: {error.removeprefix(f'{member.id}: ')}", member.id, failure=True
        )
        if self._is_new(member):
            changes.end_update(roster, error)
            return
        roster.failed_starts[member.role] += 1
        roster.troubles[member.role] = error
        logger.error("A worker did not start, next try in %g s: %s", backoff(roster.failed_starts[member.role]), error)

    def _is_new(self, member: m.Member) -> bool:
        """Whether only the update under way wants this worker."""
        update, current, role = self._roster.update, self._roster.current, member.role
        if (
            update is None
            or self._roster.goal is not update.version
            or member.settings != update.version.settings[role]
        ):
            return False
        if current is None or member.settings != current.settings[role]:
            return True
        if update.version.weights is not current.weights and member.weights != current.weights_name:
            return True
        return member.state != "ready" and update.version.replicas[role] > current.replicas[role]

    def _depart(self, worker: Tracked) -> None:
        if worker.member.state != "failed":
            self._roster.room_freed = self._roster.now
            self._remove(worker.member.id)
            if worker.member.pid:
                self._roster.departed.append(worker.member)

    def _remove(self, actor: str) -> None:
        async def remove() -> None:
            await self.publish()
            await self._launcher.remove(actor)

        self._unsaved.set()
        if (task := self._task_of.get(actor)) and task is not asyncio.current_task():
            task.cancel()
        self._removals.add(removal := self._spawn(self._persist(remove)))
        removal.add_done_callback(self._removals.discard)

    async def _prepare(self, update: Update, prepare: Callable[[Version], Coroutine[Any, Any, None]]) -> None:
        try:
            await prepare(update.version)
            update.checked, update.busy, update.workers_moved = True, False, self._roster.now
        except DeploymentError as error:
            if self._roster.update is update:
                changes.end_update(self._roster, str(error))

    async def _declare(self, version: Version) -> None:
        """Deploys a version to Serve, unless a newer config replaces it first.

        The roster is saved first, because Serve may respond by starting a new fleet. That fleet must find the version
        in the roster, or it would conclude that an operator had deployed it.

        If Serve has an operator's config that has not reached the roster yet, this waits up to `_SERVE_WAIT_TICKS` for
        it. If it arrives, nothing is deployed, so that the newer config is not overwritten.
        """
        roster = self._roster

        async def declare() -> None:
            for _ in range(_SERVE_WAIT_TICKS):
                self._unsaved.set()  # a save also shows that we have not been superseded
                await self.publish()
                if roster.declared != version.id or not (self._serve_has_news and await self._serve_has_news()):
                    break
                await asyncio.sleep(_TICK_S)
            if version.entry and roster.declared == version.id:
                await self._launcher.declare(version.entry)
                roster.declared_before = frozenset({version.id} - {roster.declared})

        async with self._declaring:
            await self._persist(declare)

    async def _drain(self, worker: Tracked) -> None:
        """Marks a draining worker as gone once nothing needs it, or after `DRAIN_LIMIT_S`.

        The proxies are asked first, since one may have chosen the worker for a stage that has not begun. Then the
        worker itself is asked, since it may serve a proxy that we cannot reach.
        """
        member = worker.member
        assert member.address is not None
        await self._relinked.wait()
        with suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_LIMIT_S) as limit:
                while not worker.gone:
                    answers = await self._audience.ask_proxies(m.Drain(member.id), None)
                    if sum(answer is None for answer in answers) < len(self._roster.serving_proxies):
                        await asyncio.sleep(_TICK_S / 4)  # a proxy is reconnecting, or will soon count as dead
                        continue
                    with suppress(CallError), closing(await dial(member.address, watched=False)) as link:
                        await link.call(m.Drain(member.id), timeout=None)
                        break
                    await asyncio.sleep(_TICK_S)  # either only the link broke, or `_watch` is about to report a death
        if limit.expired():
            changes.replace_mps_neighbours(self._roster, member)
        worker.gone = True

    async def _watch(self, worker: Tracked) -> None:
        assert worker.member.address is not None
        cause = await liveness.until_dead(worker.member.address, reports_crashes=True)
        roster, member = self._roster, worker.member
        message = f"{member.id} died: {cause or await self._cause(member.id)}"
        logger.warning("%s", message)
        worker.gone = True
        roster.record("death", message, member.id, failure=True)
        changes.replace_mps_neighbours(roster, member)
        if self._is_new(member):
            changes.end_update(roster, message)
        elif member.state == "ready":
            roster.troubles[member.role] = message

    async def _start_pool(self, node: str, pool: TrackedPool, version: Version) -> None:
        roster = self._roster
        try:
            pool.info = await self._launcher.start_connector(pool.id, node, version)
        except DeploymentError as error:
            pool.failed, pool.since, roster.troubles[node] = True, roster.now, str(error)
            roster.record("start", f"A connector did not start: {error}", pool.id, failure=True)
            is_new = roster.current is None or pool.settings != roster.current.pool
            if roster.update and roster.update.version is version and is_new:
                changes.end_update(roster, str(error))
            return
        self.wake()
        await self._watch_pool(node, pool)

    async def _watch_pool(self, node: str, pool: TrackedPool) -> None:
        assert pool.info is not None
        cause = await liveness.until_dead(pool.info.address) or await self._cause(pool.id)
        pool.gone, self._roster.troubles[node] = True, (message := f"{pool.id} died: {cause}")
        logger.warning("%s", message)
        self._roster.record("death", message, pool.id, failure=True)

    async def _cause(self, actor: str) -> str:
        return await self._launcher.cause_of_death(actor) or "its process has ended"

    async def _persist(self, call: Callable[[], Coroutine[Any, Any, None]], tries: int | None = None) -> None:
        """Repeats a call to Ray until it succeeds."""
        for _ in count() if tries is None else range(tries):
            try:
                return await call()
            except DeploymentError as error:
                logger.warning("%s", error)
                await asyncio.sleep(_TICK_S)
        return None

    def _spawn(self, work: Coroutine[Any, Any, Any], actor: str | None = None) -> asyncio.Task[Any]:
        """Starts a task that wakes the loop when it ends, and ends `run` if it raises.

        With `actor`, the task is cancelled when that actor is removed.
        """

        def ended(task: asyncio.Task[Any]) -> None:
            if actor and self._task_of.get(actor) is task:
                del self._task_of[actor]
            if not task.cancelled() and (error := task.exception()) and not self._crash.done():
                self._crash.set_exception(error)
            self.wake()

        task = self._tasks.start(work)
        task.add_done_callback(ended)
        if actor:
            self._task_of[actor] = task
        return task


def _tag() -> str:
    return f"{random.getrandbits(16):04x}"
