"""The `tenants` of an application's `args`: each team's keys, its weight in the queues, and its quota."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from ray_epd.configs.fields import Section

_FROM_ENVIRONMENT = "env:"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")  # it becomes a metric's label and a part of a trace's key


class TenantConfig(Section):
    keys: list[str]  # each is a key's text, or env:NAME
    weight: float = Field(default=1, ge=0.001, le=1000)
    tokens_per_minute: int | None = Field(default=None, gt=0, le=1 << 50)

    @field_validator("keys", mode="before")
    @classmethod
    def _are_keys(cls, given: Any) -> list[str]:
        """No message here may quote a key."""
        keys = given if isinstance(given, list) else [given]
        for key in keys:
            if isinstance(key, Mapping):
                raise ValueError("write env:NAME with no space after the colon")
            if not isinstance(key, str):  # YAML would have changed a key such as 0123
                raise ValueError("a key must be text, so put it in quotes")
            if not key.removeprefix(_FROM_ENVIRONMENT) or re.search(r"\s", key):
                raise ValueError("a key, or the NAME of env:NAME, must not be empty or have white space")
        return keys

    @property
    def variables(self) -> list[str]:
        return [key.removeprefix(_FROM_ENVIRONMENT) for key in self.keys if key.startswith(_FROM_ENVIRONMENT)]

    def texts(self, environment: Mapping[str, str] = os.environ) -> list[str]:
        """The keys as clients send them. A variable that is not set gives none."""
        written = [key for key in self.keys if not key.startswith(_FROM_ENVIRONMENT)]
        # A secret that was made from a file often ends in a newline, which no header can hold.
        return written + [text for name in self.variables if (text := str(environment.get(name, "")).strip())]


def _named(given: Any) -> Any:
    if not isinstance(given, Mapping):
        return given
    for name in given:
        if not _NAME.fullmatch(str(name)):
            raise ValueError(f"'{name}' is not a name: use up to 63 letters, digits, dots, hyphens and underscores")
    return {str(name): tenant for name, tenant in given.items()}


TenantConfigs = Annotated[dict[str, TenantConfig], BeforeValidator(_named)]


def key_variables(tenants: TenantConfigs) -> list[str]:
    return sorted({name for tenant in tenants.values() for name in tenant.variables})


def shared_keys(tenants: TenantConfigs, api_keys: Sequence[str]) -> Iterator[str]:
    """Yields a mistake for each key that has two owners."""
    owners = dict.fromkeys(api_keys, "one of the application's own keys")
    for name, tenant in tenants.items():
        for key in dict.fromkeys([*tenant.keys, *tenant.texts()]):
            if key in owners:
                yield f"tenants.{name}.keys: one of them is also {owners[key]}"
                break
            owners[key] = f"a key of {name}"


def unset_variables(tenants: TenantConfigs, environment: Mapping[str, str] = os.environ) -> Iterator[str]:
    for name, tenant in tenants.items():
        for variable in tenant.variables:
            if not str(environment.get(variable, "")).strip():
                yield f"tenants.{name}.keys: {variable} is not set; put it in `runtime_env.env_vars`, or on every node"
