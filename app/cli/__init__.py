"""The `epd` command: `main` parses it and runs a subcommand. The longer subcommands have modules of their own.

May import from app: driver, media.
"""

import argparse
import json
import signal
import sys
from pathlib import Path
from typing import Any

from ray_epd.app.cli import demo, doctor, report
from ray_epd.app.cli import verify as verify_command
from ray_epd.app.driver import deploy
from ray_epd.app.driver.client import connect
from ray_epd.app.driver.connection import DEFAULT_URL, RequestError, fetch
from ray_epd.app.driver.local_cluster import HOST, LocalCluster, free_port
from ray_epd.configs import file
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import ROLES

_CONFIG = Path("serve_config.yaml")


def main() -> None:
    options = _parser().parse_args()
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)  # raises KeyboardInterrupt, so that a cluster is cleaned up
    try:
        options.run(options)
    except (DeploymentError, RequestError) as error:
        sys.exit(f"epd: {error}")
    except KeyboardInterrupt:
        print("Stopped")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="epd", description="Serve a model as encoder, prefill and decode workers.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, run: Any, summary: str) -> argparse.ArgumentParser:
        options = commands.add_parser(name, help=summary, description=summary)
        options.set_defaults(run=run)
        return options

    options = command("demo", lambda o: demo.run(o.image), "start a small model, ask about a picture, and stop")
    options.add_argument("--image", type=Path, help="a picture of your own")
    options = command("serve", _serve, "run a Serve config on a private local cluster, until Ctrl-C")
    options.add_argument("config", type=Path, nargs="?", default=_CONFIG)
    options = command("doctor", _doctor, "check the install, and whether a config fits this machine or RAY_ADDRESS")
    options.add_argument("config", type=Path, nargs="?", help=f"default: {_CONFIG}, if it is here")
    status = command("status", _status, "show the workers, and which stage is the bottleneck")
    status.add_argument("--json", action="store_true", help="print /epd/status as it is")
    scale = command("scale", _scale, "change the numbers of workers while serving")
    for role in ROLES:
        scale.add_argument(f"--{role}", type=int, metavar="N")
    scale.add_argument("--no-wait", action="store_true", help="return before workers have started or drained")
    verify = command("verify", _verify, "prove that every worker, link and pool of an application gives right answers")
    verify.add_argument("--json", action="store_true", help="print the report instead of a table")
    for options in (status, scale, verify):
        options.add_argument("--url", default=DEFAULT_URL, help="default: %(default)s; the key is VLLM_API_KEY")
    return parser


def _doctor(options: argparse.Namespace) -> None:
    sys.exit(not doctor.run(options.config or (_CONFIG if _CONFIG.exists() else None)))


def _status(options: argparse.Namespace) -> None:
    status = (client := connect(options.url)).status()
    print(json.dumps(status, indent=2) if options.json else report.status(status, client.url))


def _scale(options: argparse.Namespace) -> None:
    if not (counts := {role: count for role in ROLES if (count := getattr(options, role)) is not None}):
        raise DeploymentError("give at least one of --encoder, --prefill and --decode")
    replicas = connect(options.url).scale(**counts, wait=not options.no_wait)
    print(f"{'Wanted' if options.no_wait else 'Ready'}: {', '.join(f'{n} {role}' for role, n in replicas.items())}")


def _verify(options: argparse.Namespace) -> None:
    try:
        sys.exit(not verify_command.run(options.url, as_json=options.json))
    except KeyboardInterrupt:
        sys.exit("Stopped")  # not with status 0, since nothing was proved


def _serve(options: argparse.Namespace) -> None:
    """Runs the config on a private cluster. Never returns: it ends with Ctrl-C, or with an error if Ray exits."""
    served, show = file.read(options.config), deploy.progress(sys.stdout)
    key, host = served.config.api_key, served.host or HOST
    http = (served.serve.get("http_options") or {}) | {"host": host, "port": served.port}
    if free_port(served.port) != served.port:
        raise DeploymentError(f"port {served.port} is in use: change `http_options.port` in {options.config}")
    url = f"http://{_host_in_url(host)}:{served.port}{served.route_prefix}".rstrip("/")

    show("Starting Ray")
    with LocalCluster() as cluster:
        show(f"Dashboard: {cluster.dashboard}, logs: {cluster.logs}")
        show(f"For Ray drivers: export RAY_ADDRESS={cluster.address} RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0")
        deploy.deploy(cluster, {"logging_config": deploy.QUIET, **served.serve, "http_options": http}, url, show, key)
        model = fetch(f"{url}/v1/models", key=key)["data"][0]["id"]
        chat = {"model": model, "messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 32}
        headers = "-H 'Content-Type: application/json'" + (' -H "Authorization: Bearer $API_KEY"' if key else "")
        show(f"Ready. Ctrl-C stops everything. Watch it at {url}/epd/ and try:")
        print(f"\ncurl {url}/v1/chat/completions {headers} -d '{json.dumps(chat)}'\n", flush=True)
        raise DeploymentError(f"Ray exited with status {cluster.wait()}; the logs are in {cluster.logs}")


def _host_in_url(host: str) -> str:
    """Returns how a URL on this machine names a server that listens on `host`."""
    if host == "0.0.0.0":
        return HOST
    is_bare_ipv6 = ":" in host and not host.startswith("[")
    return f"[{host}]" if is_bare_ipv6 else host
