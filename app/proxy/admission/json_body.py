"""Parses a request's JSON once, within the limits."""

import json
from dataclasses import dataclass
from typing import Any

from ray_epd.app.proxy.admission import long_work, requested_work
from ray_epd.app.proxy.admission.json_size import NUMBERS_PER_VALUE, levels
from ray_epd.app.proxy.admission.namespaces import narrowed
from ray_epd.app.proxy.admission.request_budget import Exchange, RefusedError, too_large
from ray_epd.app.proxy.admission.surrogates import refuse_lone_surrogates
from ray_epd.configs.schema import LimitsConfig

SCOPE_KEY = "ray_epd.json"  # where the guard leaves a JsonBody for vLLM's routes
# A mark is one of JSON's punctuation bytes. In any encoding that JSON may have, each value comes with at least one,
# so counting them bounds the number of values before anything is parsed.
_NOT_MARKS = bytes(set(range(256)) - set(b'[]{},:"'))
_MARKS_PER_VALUE = 4  # an estimate, to choose where the parsing runs
_BYTES_PER_MARK = 64  # memory to reserve for the parsed objects
# These hooks change no value. They let the event loop run while a thread parses a large body, since the C parser lets
# go of the GIL only while it calls a function written in Python.
_HOOKS: dict[str, Any] = {
    "parse_int": lambda text: int(text),  # noqa: PLW0108
    "parse_float": lambda text: float(text),  # noqa: PLW0108
    "object_hook": lambda fields: fields,
}


@dataclass(frozen=True)
class JsonBody:
    raw: bytes
    value: Any = None
    error: ValueError | None = None  # set if the body is not JSON; vLLM writes the error response


async def parse(exchange: Exchange) -> JsonBody:
    """Parses `exchange.body`, on a thread if it is large, and sets `exchange.namespace`.

    Raises RefusedError if the request is beyond a limit.
    """
    body, kibibytes = exchange.body, len(exchange.body) >> 10
    marks = await long_work.run(kibibytes, lambda: len(body.translate(None, _NOT_MARKS)))
    if marks > exchange.limits.json_values * NUMBERS_PER_VALUE:
        raise _too_many(exchange.limits)
    exchange.reserve(_BYTES_PER_MARK * marks)
    return await long_work.run(kibibytes + marks // _MARKS_PER_VALUE, lambda: _parse(exchange))


def _parse(exchange: Exchange) -> JsonBody:
    body, limits = exchange.body, exchange.limits
    try:
        value = json.loads(body, **_HOOKS)
    except RecursionError:
        raise _too_deep(limits) from None
    except ValueError as error:
        return JsonBody(body, error=error)
    values, objects = 0, []
    for depth, level in enumerate(levels(value), 1):
        if depth > limits.json_depth:
            raise _too_deep(limits)
        values += sum(map(_count_values, level))
        if values > limits.json_values:
            raise _too_many(limits)
        objects += [container for container in level if type(container) is dict]
    refuse_lone_surrogates(objects)
    if isinstance(value, dict):
        requested_work.check(value, exchange)
        exchange.namespace = narrowed(exchange.key_namespace, "salt", value.get("cache_salt"))
        exchange.prompt_cache_key = value.get("prompt_cache_key")
    return JsonBody(body, value)


def _count_values(container: dict[str, Any] | list[Any]) -> int:
    """Counts an object's fields, or a list's entries that are not numbers.

    Numbers in lists have a looser limit, which `parse` has already checked by counting the punctuation.
    """
    if type(container) is dict:
        return len(container)
    return sum(type(entry) not in (int, float) for entry in container)


def _too_many(limits: LimitsConfig) -> RefusedError:
    return too_large("The number of values in the JSON", "json_values", limits.json_values)


def _too_deep(limits: LimitsConfig) -> RefusedError:
    return too_large("The nesting of the JSON", "json_depth", limits.json_depth)
