"""How the `epd` command asks a running application, whose key may change while the command watches."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from ray_epd.app.client.connection import RequestError, base_url, fetch, refusal
from ray_epd.configs import vllm_spelling
from ray_epd.configs.file import IMPORT_PATH


def keys_in(application: Mapping[str, Any]) -> list[str]:
    """Returns the keys that an entry of a Serve config sets: `api.api_key`, or else VLLM_API_KEY in its environment."""
    with suppress(KeyError, TypeError, AttributeError, ValueError):  # it has none, or is a config that was refused
        if keys := vllm_spelling.normalize(application["args"]["api"])["api_key"]:
            return list(map(str, keys if isinstance(keys, list) else [keys]))
    with suppress(KeyError, TypeError):
        return [str(application["runtime_env"]["env_vars"]["VLLM_API_KEY"])]
    return []


def our_application(serve: Mapping[str, Any]) -> dict[str, Any]:
    """Returns our entry of a Serve config that `file.read` has accepted."""
    return dict(next(app for app in serve["applications"] if app.get("import_path") == IMPORT_PATH))


class Remote:
    def __init__(self, url: str, keys: Sequence[str] = ()) -> None:
        """It tries VLLM_API_KEY, then `keys`, and EPD_READ_KEY last. EPD_ADMIN_KEY goes with each of them."""
        self.url, self._admin_key = base_url(url), os.environ.get("EPD_ADMIN_KEY")
        full, read_only = os.environ.get("VLLM_API_KEY"), os.environ.get("EPD_READ_KEY")
        self._keys: list[str | None] = [key for key in dict.fromkeys([full, *keys, read_only]) if key] or [None]

    def status(self, timeout: float = 30) -> dict[str, Any]:
        return self.ask("/epd/status", "workers", timeout=timeout)

    def ask(self, path: str, field: str, body: Any = None, *, timeout: float = 30) -> dict[str, Any]:
        """Posts `body`, or gets if there is none. Raises RequestError unless the answer is an object with `field`."""
        try:
            answer = self._with_any_key(path, body, timeout)
        except ValueError:
            answer = None
        except RequestError as error:
            raise (refusal(error.status, str(error).encode()) if error.status else error) from None
        if not isinstance(answer, dict) or field not in answer:
            raise RequestError(None, f"{self.url} does not answer as ray-epd does")
        return answer

    def _with_any_key(self, path: str, body: Any, timeout: float) -> Any:
        def call(key: str | None) -> Any:
            method = "GET" if body is None else "POST"
            return fetch(self.url, body, method=method, path=path, key=key, admin_key=self._admin_key, timeout=timeout)

        *others, last = self._keys
        for key in others:
            try:
                return call(key)
            except RequestError as error:
                if error.status != HTTPStatus.UNAUTHORIZED:
                    raise
        return call(last)
