"""Parses a request's JSON once, within the limits."""

import asyncio
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from ray_epd.app import request_size
from ray_epd.app.exchange import Exchange, too_large

SCOPE_KEY = "ray_epd.json"  # where the guard leaves a JsonBody for vLLM's routes
_NUMBERS_PER_VALUE = 32  # a number costs that much less than other values, and a prompt may be millions of them
_BYTES_PER_MARK = 64
_NOT_MARKS = bytes(set(range(256)) - set(b'[]{},:"'))
_INLINE_BYTES = 32 << 10
# Python runs one thread at a time, so each further one would only take turns away from the event loop.
_LONG_WORK = ThreadPoolExecutor(1, "large-json")

_T = TypeVar("_T")


@dataclass(frozen=True)
class JsonBody:
    raw: bytes
    value: Any = None
    error: ValueError | None = None  # vLLM words the answer to a body that is not JSON


async def off_the_loop(work: Callable[[], _T]) -> _T:
    return await asyncio.get_running_loop().run_in_executor(_LONG_WORK, work)


async def parse(exchange: Exchange) -> JsonBody:
    """Raises RefusedError if the request is beyond a limit."""
    if len(exchange.body) <= _INLINE_BYTES:
        return _parse(exchange)
    # The parser gives other threads a turn only when it calls a function written in Python.
    hooks = {"parse_int": lambda x: int(x), "parse_float": lambda x: float(x), "object_hook": lambda x: x}  # noqa: PLW0108
    return await off_the_loop(lambda: _parse(exchange, **hooks))


def levels(value: Any) -> Iterator[list[Any]]:
    """Yields the lists and objects at each depth, the outermost first."""
    level = [value] if isinstance(value, list | dict) else []
    while level:
        yield level
        level = [v for c in level for v in (c.values() if type(c) is dict else c) if type(v) in (list, dict)]


def _parse(exchange: Exchange, **hooks: Any) -> JsonBody:
    body, limits = exchange.body, exchange.limits
    too_many = too_large("The number of values in the JSON", "json_values", limits.json_values)
    too_deep = too_large("The nesting of the JSON", "json_depth", limits.json_depth)
    marks = len(body.translate(None, _NOT_MARKS))  # each value has one, in any encoding that JSON may have
    if marks > limits.json_values * _NUMBERS_PER_VALUE:
        raise too_many
    exchange.reserve(_BYTES_PER_MARK * marks)
    try:
        value = json.loads(body, **hooks)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        return JsonBody(body, error=error)
    values, objects = 0, []
    for depth, level in enumerate(levels(value), 1):
        if depth > limits.json_depth:
            raise too_deep
        values += sum(len(c) if type(c) is dict else sum(type(v) not in (int, float) for v in c) for c in level)
        if values > limits.json_values:
            raise too_many
        objects += [container for container in level if type(container) is dict]
    if isinstance(value, dict):
        request_size.check(value, objects, exchange)
    return JsonBody(body, value)
