"""The patches of Ray and gRPC. Most keep a private cluster on loopback, and off fixed ports."""

from ray_epd.connectors.upstream.entries import Patch

# actors/loopback_servers.py

GRPC_INSECURE_PORT = Patch(
    target="grpc.aio._server:Server.add_insecure_port",
    parameters="address",
    why="Serve binds each replica's gRPC server, and its gRPC proxy, to all interfaces, even on a private cluster.",
    until="Serve has a setting for the address of its gRPC servers.",
)
GRPC_SECURE_PORT = Patch(
    target="grpc.aio._server:Server.add_secure_port",
    parameters="address server_credentials",
    why="With TLS, Serve binds its gRPC servers to all interfaces through this method.",
    until="Serve has a setting for the address of its gRPC servers.",
)
HAPROXY_METRICS_SERVER = Patch(
    target="ray._private.authentication.http_token_authentication:start_metrics_wsgi_server",
    parameters="port app addr reuse_port",
    why="Serve serves HAProxy's metrics on all interfaces, even on a private cluster.",
    until="Serve has a setting for the address of those metrics.",
)

# app/proxy/http/proxy.py

SERVE_LOG_HANDLER = Patch(
    target="logging.handlers:MemoryHandler.close",
    parameters="",
    why="vLLM's logging setup closes Serve's log handler, and a restarted Serve controller then stops the proxy.",
    until="vLLM leaves other libraries' handlers open, or Serve copes with a closed one.",
)

# app/client/local_cluster.py

DASHBOARD_PORT = Patch(
    target="click.core:Parameter.default",
    parameters=None,
    why="No flag of `ray start` lets the dashboard take the first free port, so we clear that option's default.",
    until="`ray start` can choose the dashboard's port as `ray.init()` does.",
)
RAY_CLIENT_SERVER = Patch(
    target="ray.scripts.scripts:get_ray_client_dependency_error",
    parameters="",
    why="No flag keeps `ray start` from starting the Ray Client server on a fixed port.",
    until="`ray start` has such a flag.",
)
