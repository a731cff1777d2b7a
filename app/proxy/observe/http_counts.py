"""`http_requests_total`, counted by what each client got.

It takes the place of vLLM's counter, which has the same labels but sits behind our checks. That one misses their
refusals, and takes a request that Serve cancels for an internal error.
"""

from collections.abc import Collection

from prometheus_client import CollectorRegistry, Counter

NAME = "http_requests"
CLIENT_LEFT = 499  # the status under which nginx and Ray Serve log a client that left before any answer
_NOT_COUNTED = ("/load", "/ping", "/version")  # as in vLLM


class HttpCounts:
    def __init__(self, registry: CollectorRegistry, known_paths: Collection[str]) -> None:
        self._known_paths = known_paths  # any other goes by `none`, so that clients cannot add series
        meaning = "Total number of requests by method, status and handler."
        self._requests = Counter(NAME, meaning, ("method", "status", "handler"), registry=registry)

    def count(self, method: str, path: str, route: str | None, status: int) -> None:
        """`route` is the path of the route that vLLM has matched, if the request came so far."""
        if (handler := route or (path if path in self._known_paths else "none")) not in _NOT_COUNTED:
            self._requests.labels(method, f"{status // 100}xx", handler).inc()
