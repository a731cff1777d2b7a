"""The autoscale loop, which production and the simulator share. It samples the traffic and runs the policy on it."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import NoReturn

from ray_epd.actors.autoscale import policy
from ray_epd.connectors.messages.traffic import Traffic

HISTORY_PERIOD_S = 30


class AutoscaleLoop(ABC):
    """A subclass says where the traffic and the state of the workers come from, and carries out the decisions."""

    def __init__(self) -> None:
        self._series: deque[Traffic] = deque(maxlen=policy.LONGEST_SPAN_S)  # one entry for each second
        self._policy_state = policy.PolicyState()

    async def run(self) -> NoReturn:
        """Samples every second and decides every `policy.PERIOD_S`. With autoscale off, it only records history."""
        clock = asyncio.get_running_loop().time
        sampled_at = decided_at = recorded_at = clock()
        while True:
            is_enabled = self._is_enabled()
            await asyncio.sleep(max(0.0, sampled_at + (1 if is_enabled else policy.PERIOD_S) - clock()))
            if not is_enabled and clock() < recorded_at + HISTORY_PERIOD_S:
                sampled_at = clock()
                continue
            seconds = max(1, int(clock() - sampled_at))
            sampled_at += seconds
            traffic = await self._sample()
            if not is_enabled:
                self._series.clear()
            elif traffic is not None:
                self._series.extend([_per_second(traffic, seconds)] * seconds)
            if is_enabled and clock() >= decided_at + policy.PERIOD_S - 0.5:
                decided_at = clock()
                self._decide()
            if clock() >= recorded_at + HISTORY_PERIOD_S:
                recorded_at = clock()
                self._record_history()

    def _decide(self) -> None:
        if seen := self._observe(list(self._series)):
            decision, self._policy_state = policy.decide(seen, self._policy_state)
            if decision:
                self._apply(decision)

    @abstractmethod
    def _is_enabled(self) -> bool:
        """Whether the config in effect has `autoscale`."""

    @abstractmethod
    async def _sample(self) -> Traffic | None:
        """The traffic since the last call. None if no proxy answered, so that an outage does not count as idle time."""

    @abstractmethod
    def _observe(self, series: Sequence[Traffic]) -> policy.Situation | None:
        """The policy's input, or None to skip this decision."""

    @abstractmethod
    def _apply(self, decision: policy.Decision) -> None:
        """Changes the numbers of workers."""

    @abstractmethod
    def _record_history(self) -> None:
        """Adds a point to the status page's chart. Called every `HISTORY_PERIOD_S`."""


def _per_second(traffic: Traffic, seconds: int) -> Traffic:
    """Spreads a late sample over the seconds that it covers. `waiting` is a queue's length, so it is not divided."""
    if seconds == 1:
        return traffic
    return Traffic(*(amount / seconds for amount in traffic))._replace(waiting=traffic.waiting)
