"""Makes FastAPI and pydantic validate a large body cheaply, and off the event loop.

Left alone, pydantic reports every bad entry of a list once for each type that the entry could have had.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from functools import cache
from types import SimpleNamespace
from typing import Any

import fastapi.dependencies.utils
import fastapi.routing
from fastapi.dependencies.utils import request_body_to_args
from pydantic import TypeAdapter
from pydantic_core import SchemaValidator, core_schema
from starlette.requests import Request
from vllm.entrypoints.serve.sagemaker import api_router as sagemaker

from ray_epd.app.proxy.admission import json_body, json_size, long_work
from ray_epd.connectors.upstream.patches import api as patches

_FEW_VALUES = 64  # a body with at most this many JSON values has all its errors reported, as in `vllm serve`
# Maps each kind of collection in a pydantic schema to the key that holds the schema of its entries. A tuple has no
# single schema for all its entries.
_COLLECTIONS = {"list": "items_schema", "set": "items_schema", "dict": "values_schema", "tuple": None}
_NOT_SCHEMAS = ("default", "metadata", "serialization")  # keys of a schema whose values are left as they are


@contextmanager
def bounded() -> Iterator[None]:
    """Patches request validation. Build vLLM's application inside this block.

    The patches of FastAPI stay in place after the block, for the whole process.
    """
    patches.PARSED_BODY.replace(fastapi.routing, _ParsedRequest)
    patches.BODY_VALIDATION.replace(fastapi.dependencies.utils, _validate)
    with patches.INVOCATION_VALIDATORS.temporarily(sagemaker, SimpleNamespace(TypeAdapter=_invocation_adapter)):
        yield


class _ParsedRequest(Request):
    async def json(self) -> Any:
        """Returns the JSON that our `Guard` has already parsed, unless a middleware has changed the body since."""
        parsed: json_body.JsonBody | None = self.scope.get(json_body.SCOPE_KEY)
        if parsed is None or parsed.raw != await self.body():
            return await super().json()
        if parsed.error:
            # Raise a copy: the stored error's traceback would form a reference cycle that keeps the body alive.
            raise copy(parsed.error)
        return parsed.value


async def _validate(body_fields: list[Any], received_body: Any, embed_body_fields: bool) -> Any:
    """Stands in for FastAPI's `request_body_to_args`.

    A large body is validated in a thread. Unless the body is tiny, each collection reports only its first bad entry.
    """
    values = 0
    for level in json_size.levels(received_body):
        if (values := values + sum(map(len, level))) >= long_work.LARGE:
            break

    async def validate() -> Any:
        fields = body_fields if values <= _FEW_VALUES else [*map(_field_failing_fast, body_fields)]
        with _blaming_the_body():
            return await request_body_to_args(fields, received_body, embed_body_fields)

    return await (validate() if values <= long_work.SMALL else long_work.run(values, lambda: asyncio.run(validate())))


@contextmanager
def _blaming_the_body() -> Iterator[None]:
    """Turns an AttributeError or LookupError from validation into a ValueError, which vLLM answers with a 400.

    Some of vLLM's validators use a field before its type has been checked.
    """
    try:
        yield
    except (AttributeError, LookupError) as error:
        raise ValueError(f"A field of the request has the wrong form: {error}") from None


def _invocation_adapter(request_type: Any) -> SimpleNamespace:
    """Stands in for a TypeAdapter, of which /invocations calls only this method."""
    adapter = _failing_fast(TypeAdapter(request_type))
    return SimpleNamespace(validate_python=_blaming_the_body()(adapter.validate_python))


@cache
def _field_failing_fast(field: Any) -> Any:
    field = copy(field)
    field._type_adapter = _failing_fast(field._type_adapter)
    return field


def _failing_fast(adapter: TypeAdapter[Any]) -> TypeAdapter[Any]:
    """Returns a copy that gives the same results for valid input, but reports only a collection's first bad entry."""
    adapter, schema = copy(adapter), _rewritten(adapter.core_schema)
    try:
        # Without `_use_prebuilt=False`, nested models would keep their original validators.
        adapter.validator = SchemaValidator(schema, _use_prebuilt=False)
    except TypeError:  # an older pydantic lacks the option
        adapter.validator = SchemaValidator(schema)
    return adapter


def _rewritten(node: Any) -> Any:
    """A copy of a schema in which each collection stops at its first bad entry."""
    if type(node) in (list, tuple):
        return type(node)(map(_rewritten, node))
    if type(node) is not dict:
        return node
    kind = node["type"] if isinstance(node.get("type"), str) else None  # None for a model's dict of fields
    node = {key: value if kind and key in _NOT_SCHEMAS else _rewritten(value) for key, value in node.items()}
    if kind in _COLLECTIONS:
        node["fail_fast"] = True
        entry = node.get(_COLLECTIONS[kind])
        if entry and entry["type"] not in ("int", "float", "str", "any"):
            # Add a Python validator that does nothing. Pydantic gives up the GIL only when it calls Python code, so
            # without one a long list would block the event loop even from another thread.
            node[_COLLECTIONS[kind]] = core_schema.no_info_before_validator_function(lambda value: value, entry)
    return node
