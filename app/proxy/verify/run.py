"""Runs the checks against the fleet, and returns their report."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any
from uuid import uuid4

from ray_epd.app.proxy.routing.membership import Membership
from ray_epd.app.proxy.routing.policy import PINNED, Pin
from ray_epd.app.proxy.verify import advice, evidence, logprobs, plan, report, samples
from ray_epd.app.proxy.verify.plan import Check, Skip
from ray_epd.app.proxy.verify.report import Result
from ray_epd.app.proxy.verify.sender import CheckAnswer, NotAcceptedError, Prompt, Sender, SendError, SilenceError
from ray_epd.configs.schema import Config
from ray_epd.connectors import messages as m
from ray_epd.connectors.rpc.wire import CallError, expect

_TRIES = 3  # attempts at a check whose KV is evicted by other traffic
_SIDE_BY_SIDE = 64  # the most checks that run at once
_PASSES_AFTER_NEAR_MISS = 2


async def verify(app: Any, membership: Membership, config: Config) -> dict[str, Any]:
    """Runs all checks on the workers that are ready, through `app`, vLLM's API layer. Returns the report."""
    clock, members = asyncio.get_running_loop().time, membership.members
    began, sender = clock(), Sender(app, config.api_key)
    answers = await asyncio.gather(*(_describe(membership, worker) for worker in members.workers))
    described = {worker.id: answer for worker, answer in zip(members.workers, answers, strict=True) if answer}
    engines = {worker: description.engine for worker, description in described.items()}
    fleet = plan.FleetFacts(
        [worker for worker in members.workers if worker.id in described], engines, sender.modalities()
    )
    planned = plan.checks(fleet)
    runner = _Runner(sender, membership, config, logprobs.floor(engines.values()))
    outcomes = [_readiness(worker, fleet) for worker in members.workers if worker.id not in described]
    outcomes += await runner.run([check for check in planned if isinstance(check, Check)])
    outcomes += [skip for skip in planned if isinstance(skip, Skip)]
    outcomes += _unproven(outcomes, fleet)
    return await asyncio.to_thread(report.build, outcomes, members, described, config, clock() - began)


async def _describe(membership: Membership, worker: m.Member) -> m.Description | None:
    """Returns the worker's description of its engine, or None if it is not ready or does not answer."""
    with suppress(CallError):
        if worker.state == "ready" and worker.address:
            return expect(m.Description, await membership.peers.call(worker.address, m.Describe(), timeout=60))
    return None


def _readiness(worker: m.Member, fleet: plan.FleetFacts) -> Result | Skip:
    """Judges a worker that gave no description, and so is in no check.

    A worker that has failed or does not answer counts as a failure. A draining worker is skipped. A starting worker is
    skipped if its role has a ready worker, and counts as a failure otherwise.
    """
    name, workers = "worker is ready", (worker.id,)
    if worker.state in ("ready", "failed"):
        return Result(
            "worker", name, False, workers, problem=worker.error or "it does not answer", advice=advice.WORKER
        )
    if worker.state == "draining" or fleet.ids(worker.role):
        return Skip(name, f"it is {worker.state}, so no check went through it", workers)
    problem = f"it is {worker.state}, and no other {worker.role} worker is ready"
    return Result("worker", name, False, workers, problem=problem, advice=advice.WORKER)


def _unproven(outcomes: Sequence[Result | Skip], fleet: plan.FleetFacts) -> list[Result]:
    """Fails each worker whose checks were all skipped, so that a report cannot pass with an untested worker."""
    checked = {worker for outcome in outcomes if isinstance(outcome, Result) for worker in outcome.workers}
    reasons = {worker: skip.reason for skip in outcomes if isinstance(skip, Skip) for worker in skip.workers}
    return [
        Result("worker", "worker was checked", False, (worker.id,), problem=reasons[worker.id], advice=advice.UNPROVEN)
        for worker in fleet.workers
        if worker.id in reasons.keys() - checked
    ]


class _DetourError(Exception):
    """A request did not take its route."""


class _DisturbedError(Exception):
    """The check proved nothing, through no fault of the fleet."""


class _Runner:
    def __init__(self, sender: Sender, membership: Membership, config: Config, floor: float) -> None:
        self._sender, self._membership, self._config, self._floor = sender, membership, config, floor
        self._tolerance = logprobs.widest(floor)  # until the noise is known
        self._silent: set[str] = set()
        self._turns = asyncio.Semaphore(_SIDE_BY_SIDE)

    async def run(self, checks: Sequence[Check]) -> list[Result | Skip]:
        """Returns each check's outcome, in order.

        The checks of kind `whole`, which have no hand-off, run first, since their distances set the tolerance.
        """
        outcomes = await self._in_rounds([check for check in checks if check.kind == "whole"])
        noise = [o.distance for o in outcomes.values() if isinstance(o, Result) and o.distance is not None]
        self._tolerance = logprobs.tolerance(self._floor, noise)
        others = [check for check in checks if check.kind != "whole"]
        others.sort(key=lambda check: check.kind != "pool")  # pool checks first: a full pool may decline a prefix
        outcomes |= await self._in_rounds(others)
        used = (outcome.transport for outcome in outcomes.values() if isinstance(outcome, Result))
        transport = next((name for name in used if name and name != evidence.POOL), None)
        failed = {check: result for check, result in outcomes.items() if isinstance(result, Result) and not result.ok}
        for check, result in failed.items():
            result.advice = result.advice or advice.after(check, failed, self._config, transport)
        return [outcomes[check] for check in checks]

    async def _in_rounds(self, checks: Sequence[Check]) -> dict[Check, Result | Skip]:
        outcomes: dict[Check, Result | Skip] = {}
        for side_by_side in await asyncio.to_thread(plan.rounds, checks):
            outcomes |= zip(side_by_side, await asyncio.gather(*map(self._outcome, side_by_side)), strict=True)
        return outcomes

    async def _outcome(self, check: Check) -> Result | Skip:
        """Runs a check, and retries it if other traffic disturbs it. Its errors become a failure or a skip."""
        if silent := self._silent.intersection(check.workers):  # or each check would wait for the timeout again
            return Skip(check.name, f"{min(silent)} gave no answer to an earlier check", check.workers)
        for _ in range(_TRIES):
            try:
                async with self._turns:
                    return await self._confirmed(check)
            except _DisturbedError as error:
                reason = str(error)
            except SilenceError as error:
                self._silent.update(error.workers)
                return Result(check.kind, check.name, False, check.workers, problem=str(error), advice=advice.WORKER)
            except (SendError, _DetourError) as error:
                if check.modality and isinstance(error, NotAcceptedError):
                    return Skip(check.name, f"vLLM does not accept the sample: {error}", check.workers)
                return Result(check.kind, check.name, False, check.workers, problem=str(error))
        return Skip(check.name, reason, check.workers)

    async def _confirmed(self, check: Check) -> Result | Skip:
        """Judges a check. If it is just over the tolerance, it fails unless it then passes twice with new prompts."""
        outcome = await self._judged(check)
        if isinstance(outcome, Result) and logprobs.is_near_miss(outcome.distance or 0, self._tolerance):
            for _ in range(_PASSES_AFTER_NEAR_MISS):
                if not (isinstance(again := await self._judged(check), Result) and again.ok):
                    return outcome
            return again
        return outcome

    async def _judged(self, check: Check) -> Result | Skip:
        """Runs a check once, and compares its answer with the reference's."""
        answers = await self._answers(check)
        if isinstance(answers, str):
            return Skip(check.name, answers, check.workers)
        ours, reference = answers
        distance = logprobs.distance(ours.steps, reference.steps)
        result = Result(check.kind, check.name, distance <= self._tolerance, check.workers, ours.trace.prompt_tokens)
        result.distance, result.tolerance = round(distance, 6), round(self._tolerance, 6)
        nodes = {worker.node for worker in self._membership.members.workers if worker.id in check.workers}
        result.transport, result.bytes, seconds = evidence.moved(ours.trace, across_nodes=len(nodes) > 1)
        if result.bytes and seconds > 0:
            result.gb_per_s = round(result.bytes / seconds / 1e9, 4)
        if not result.ok:
            result.problem = (
                f"its logprobs are {distance:.3g} from those of the same request run whole on {check.reference}, "
                f"and noise explains {self._tolerance:.3g}"
            )
        return result

    async def _answers(self, check: Check) -> tuple[CheckAnswer, CheckAnswer] | str:
        """Sends a check's requests. Returns the answer under test and the reference's, or a reason to skip it."""
        if check.kind == "whole":
            return await self._whole(check)
        if check.kind == "pool":
            return await self._pooled(check)
        if check.pin.prefix:
            return await self._cached(check)
        return await self._split(check)

    async def _send(self, prompt: Prompt, pin: Pin, salt: str | None = None, *, shares: bool = False) -> CheckAnswer:
        """Sends one request, and raises if it left its route or was preempted.

        A cache hit counts as leaving the route, unless `shares` is set.
        """
        answer = await self._sender.send(prompt, pin, salt)
        if answer.trace.reason == PINNED and (detour := evidence.detour(pin, answer.trace, salted_anew=not shares)):
            raise _DetourError(detour)
        if answer.trace.preemptions:  # a preempted request recomputes its KV, which would hide a bad transfer
            raise _DisturbedError(f"{pin.decode} had no room for it beside other requests")
        return answer

    async def _whole(self, check: Check) -> tuple[CheckAnswer, CheckAnswer]:
        """Runs a prompt on the reference, then on the other worker with the reference's first token appended.

        One side thus computes that token in a decode step, and the other within its prompt, with other kernels. A
        hand-off does the same to the prompt's last token, so this measures the noise that a hand-off may have.
        """
        prompt = await self._sender.text(check.tokens)
        reference = await self._send(prompt, Pin(check.reference))
        if len(reference.steps) == 1:  # the deployment caps `max_tokens`
            return await self._send(prompt, check.pin), reference
        ours = await self._send([*prompt, reference.steps[0].token], check.pin)
        return ours, replace(reference, steps=reference.steps[1:])

    async def _split(self, check: Check) -> tuple[CheckAnswer, CheckAnswer] | str:
        """Runs a prompt on the pinned route, then whole on the reference.

        The order matters, since vLLM reuses the page that it freed last. If the reference ran first, a transfer that
        wrote nothing could find the reference's correct KV in its pages, and pass.
        """
        prompt = samples.chat(check.modality) if check.modality else await self._sender.text(check.tokens)
        ours = await self._send(prompt, check.pin)
        if ours.trace.reason != PINNED:
            return f"it cannot be split: {ours.trace.reason}"
        return ours, await self._send(prompt, Pin(check.reference))

    async def _cached(self, check: Check) -> tuple[CheckAnswer, CheckAnswer]:
        """Caches the prefix with one request, so that a second hands over only what follows it."""
        prompt, salt = await self._sender.text(check.tokens), uuid4().hex
        await self._send(prompt[: check.pin.prefix + plan.PAST_PREFIX], check.pin, salt)
        ours = await self._send(prompt, check.pin, salt, shares=True)
        if not ours.trace.cached_tokens:
            raise _DisturbedError("neither worker kept the prefix until the next request")
        return ours, await self._send(prompt, Pin(check.reference))

    async def _pooled(self, check: Check) -> tuple[CheckAnswer, CheckAnswer] | str:
        """Has the reference save the prefix to its pool. A worker that has never seen the prefix then loads it."""
        prompt, salt = await self._sender.text(check.tokens), uuid4().hex
        reference = await self._send(prompt, Pin(check.reference, prefix=check.pin.prefix), salt)
        ours = await self._send(prompt, check.pin, salt, shares=True)
        if ours.trace.pool_tokens:
            return ours, reference
        if not ours.trace.pool_offered:
            if await self._is_crowded(check.reference, check.pin.prefix):
                return "their pool is too full to take a new prefix; see `transfer.pool_size`"
            raise _DetourError(f"{check.reference} did not save the prefix, though its pool has room")
        raise _DetourError(
            f"the prefix that {check.reference} saved did not reach {check.pin.decode}, which computed it"
        )

    async def _is_crowded(self, worker_id: str, tokens: int) -> bool:
        """Whether the worker's pool may have declined a prefix of `tokens` for lack of room, which is no fault.

        A pool declines a prefix if it would have to evict entries of a higher priority, or while more than half of its
        space is reserved for writes. As a rough test, it counts as crowded unless twice the prefix's size is free.
        """
        worker = next((worker for worker in self._membership.members.workers if worker.id == worker_id), None)
        pool = worker and await self._membership.peers.ask(self._membership.pool_of(worker), m.GetStatus())
        if not (isinstance(pool, m.PoolStatus) and worker and worker.cache):
            return False
        return pool.bytes_total - pool.bytes_used < 2 * (tokens * worker.cache.token_bytes + worker.cache.state_bytes)
