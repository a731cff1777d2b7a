"""The `epd` command."""

import argparse
import json
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from ray_epd.app import demo, local_run
from ray_epd.app.local_cluster import HOST, LocalCluster, fetch, free_port
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import parse


def main() -> None:
    parser = argparse.ArgumentParser(prog="epd", description="Serve a model as encoder, prefill and decode workers.")
    commands = parser.add_subparsers(dest="command", required=True)
    demo_options = commands.add_parser("demo", help="start a small model, ask about a picture, and stop")
    demo_options.add_argument("--image", type=Path, help="a picture of your own")
    serve_options = commands.add_parser("serve", help="run a Serve config on a private local cluster, until Ctrl-C")
    serve_options.add_argument("config", type=Path, nargs="?", default=Path("serve_config.yaml"))
    options = parser.parse_args()

    began = time.monotonic()

    def show(progress: str) -> None:
        print(f"[{time.monotonic() - began:4.0f} s] {progress}", flush=True)

    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    try:
        if options.command == "demo":
            demo.run(options.image, show)
        else:
            _serve(options.config, show)
    except DeploymentError as error:
        sys.exit(f"epd: {error}")
    except KeyboardInterrupt:
        show("Stopped")


def _serve(path: Path, show: Callable[[str], None]) -> None:
    try:
        config = yaml.safe_load(path.read_bytes())
        application = next(app for app in config["applications"] if app["import_path"] == local_run.IMPORT_PATH)
    except (OSError, yaml.YAMLError) as error:
        raise DeploymentError(f"cannot read {path}: {error}") from None
    except (TypeError, KeyError, StopIteration):
        raise DeploymentError(f"{path} has no application with `import_path: {local_run.IMPORT_PATH}`") from None
    key = local_run.api_key(parse(application.get("args") or {}))
    config.setdefault("logging_config", local_run.QUIET)
    http: dict[str, Any] = {"host": HOST, "port": 8000} | (config.get("http_options") or {})
    config["http_options"] = http
    if str(free_port(int(http["port"]))) != str(http["port"]):
        raise DeploymentError(f"port {http['port']} is in use: change `http_options.port` in {path}")
    host = HOST if http["host"] == "0.0.0.0" else http["host"]
    url = f"http://{host}:{http['port']}{application.get('route_prefix', '/')}".rstrip("/")

    show("Starting Ray")
    with LocalCluster() as cluster:
        show(f"Dashboard: {cluster.dashboard}, logs: {cluster.logs}")
        local_run.deploy(cluster, config, url, show, key)
        model = fetch(f"{url}/v1/models", key=key)["data"][0]["id"]
        chat = {"model": model, "messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 32}
        headers = "-H 'Content-Type: application/json'" + (' -H "Authorization: Bearer $API_KEY"' if key else "")
        show("Ready. Ctrl-C stops everything. Try:")
        print(f"\ncurl {url}/v1/chat/completions {headers} -d '{json.dumps(chat)}'\n", flush=True)
        raise DeploymentError(f"Ray exited with status {cluster.wait()}; the logs are in {cluster.logs}")
