"""A client of the REST API of Ray's dashboard, which the `serve` and `ray list` commands also use."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ray_epd.app.client.connection import fetch

TIMEOUT_S = 120


@dataclass(frozen=True)
class DashboardClient:
    """Each call raises RequestError if the dashboard refuses it or does not answer."""

    url: str
    token: str = field(repr=False)

    def deploy(self, serve_config: Mapping[str, Any]) -> None:
        """Submits the config, as `serve deploy` does, and does not wait."""
        self._call("PUT", "serve/applications/", serve_config)

    def applications(self, timeout: float = TIMEOUT_S) -> dict[str, Any]:
        """Returns what `serve status` shows."""
        return dict(self._call("GET", "serve/applications/", timeout=timeout)["applications"])

    def listing(self, kind: str) -> list[dict[str, Any]]:
        """Returns what `ray list` shows for a kind, such as `nodes` or `actors`."""
        return list(self._call("GET", f"v0/{kind}?limit=10000&detail=1")["data"]["result"]["result"])

    def _call(self, method: str, path: str, body: Any = None, timeout: float = TIMEOUT_S) -> Any:
        return fetch(f"{self.url}/api/{path}", body, method=method, key=self.token, timeout=timeout)
