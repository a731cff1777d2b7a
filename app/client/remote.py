"""How the `epd` command connects to a running application, whose key may change while the command watches."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ray_epd.app.client.client import Client, ask
from ray_epd.app.client.connection import base_url, over_http
from ray_epd.app.client.credentials import find_admin_key, find_api_keys
from ray_epd.configs import vllm_spelling
from ray_epd.configs.file import IMPORT_PATH, ServeFile
from ray_epd.configs.platform.tenants import TenantConfig


def keys_of(served: ServeFile) -> list[str]:
    """Returns the keys that an application would accept if it ran in this process's environment."""
    plain = _plain_keys(served.entry) or [os.environ.get("VLLM_API_KEY", "")]
    return [key for key in (*plain, *_tenant_keys(served.entry)) if key]


def keys_in(application: Mapping[str, Any]) -> list[str]:
    """Returns the keys that an entry of a Serve config sets, with those of its tenants last."""
    return [*_plain_keys(application), *_tenant_keys(application)]


def _tenant_keys(application: Mapping[str, Any]) -> Iterator[str]:
    """Yields the tenants' keys, except those from a variable that is set neither in the entry nor in this process."""
    with suppress(
        KeyError, TypeError, AttributeError, ValueError
    ):  # the entry has no tenants, or is not a valid config
        variables = {**os.environ, **((application.get("runtime_env") or {}).get("env_vars") or {})}
        for tenant in application["args"]["tenants"].values():
            yield from TenantConfig.model_validate(tenant).texts(variables)


def _plain_keys(application: Mapping[str, Any]) -> list[str]:
    """Returns `api.api_key`, or else VLLM_API_KEY in the entry's environment."""
    with suppress(KeyError, TypeError, AttributeError, ValueError):  # the entry has no key, or is not a valid config
        if keys := vllm_spelling.normalize(application["args"]["api"])["api_key"]:
            return list(map(str, keys if isinstance(keys, list) else [keys]))
    with suppress(KeyError, TypeError):
        return [str(application["runtime_env"]["env_vars"]["VLLM_API_KEY"])]
    return []


def our_application(serve: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the first of our entries in a Serve config that has been read without mistakes."""
    return dict(next(app for app in serve["applications"] if app.get("import_path") == IMPORT_PATH))


def connect_with_any_key(url: str, config_keys: Sequence[str] = ()) -> Client:
    """Like `connect`, but each call tries all known API keys in turn, since an update may replace the server's key."""
    url = base_url(url)
    return Client(url, over_http(url, find_api_keys(config_keys), find_admin_key()))


def read_status(client: Client, timeout: float = 30) -> dict[str, Any]:
    """Like `Client.status`, but raises RequestError after `timeout` seconds, or if the reply is not a status."""
    return ask(client, "/epd/status", "workers", timeout=timeout)
