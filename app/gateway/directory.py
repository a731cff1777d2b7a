"""Follows each application's route prefix, health and models, in the background.

Whatever cannot be learned now keeps its last value. So requests are routed while Ray's head or Serve's controller is
away.
"""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from http import HTTPStatus
from typing import NoReturn

from ray_epd.app.gateway.choice import Backend
from ray_epd.app.gateway.upstream import ASK_TIMEOUT_S, Upstream

logger = logging.getLogger(__name__)

ListModels = Callable[[str], Awaitable[Sequence[str]]]  # from an application's name to its models, with no API key

_PERIOD_S = 1.0
_SHORTEST_PERIOD_S = 0.1  # however often `refresh` is called


class Directory:
    def __init__(self, shares: Mapping[str, float], upstream: Upstream, list_models: ListModels) -> None:
        """An application whose share is 0 is left out, as if it were not listed."""
        self._upstream, self._list_models = upstream, list_models
        self._backends = {name: Backend(name, share) for name, share in shares.items() if share}
        self._problems = dict.fromkeys(self._backends, "")
        self._wanted = {name: asyncio.Event() for name in self._backends}
        self._next_look = {name: asyncio.Event() for name in self._backends}  # set once that look has ended

    @property
    def backends(self) -> list[Backend]:
        """The applications, in the order of the config."""
        return list(self._backends.values())

    async def follow(self) -> None:
        """Keeps `backends` current for ever. Each application has its own task, so a slow one delays no other."""
        async with asyncio.TaskGroup() as tasks:
            for name in self._backends:
                tasks.create_task(self._follow(name))

    async def refresh(self, timeout_s: float) -> None:
        """Looks at every application now, and waits at most `timeout_s` for what they say."""
        looks = list(self._next_look.values())
        for wanted in self._wanted.values():
            wanted.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                for look in looks:
                    await look.wait()

    async def _follow(self, name: str) -> NoReturn:
        while True:
            look, self._next_look[name] = self._next_look[name], asyncio.Event()
            self._wanted[name].clear()
            problem = await self._look(name)
            look.set()
            if problem != self._problems[name]:
                logger.warning("The gateway's application '%s' %s", name, problem or "is up")
                self._problems[name] = problem
            await asyncio.sleep(_SHORTEST_PERIOD_S)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wanted[name].wait(), _PERIOD_S - _SHORTEST_PERIOD_S)

    async def _look(self, name: str) -> str:
        """Updates what is known of one application. Returns what is wrong with it, if anything."""
        backends = self._backends
        routes = await self._upstream.ask("GET", "/-/routes")
        if routes and routes.status == HTTPStatus.OK:
            prefixes = {owner: prefix.rstrip("/") for prefix, owner in json.loads(routes.body).items()}
            backends[name] = replace(backends[name], prefix=prefixes.get(name))
        if (prefix := backends[name].prefix) is None:
            backends[name] = replace(backends[name], health="down")
            return "has no route in Serve" if routes else f"is unknown: Serve does not answer at {self._upstream.url}"
        health = await self._upstream.ask("GET", f"{prefix}/health")
        if health is None:
            backends[name] = replace(backends[name], health="silent")
            return "does not answer"
        if health.status != HTTPStatus.OK:
            backends[name] = replace(backends[name], health="down")
            return f"is down: its /health answers {health.status}"
        backends[name] = replace(backends[name], health="up")
        try:
            async with asyncio.timeout(ASK_TIMEOUT_S):
                models = await self._list_models(name)
        except Exception as error:  # Ray and Serve have many kinds, and none may end this task
            return f"does not list its models: {error!r}"
        backends[name] = replace(backends[name], models=tuple(models))
        return ""
