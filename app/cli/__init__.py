"""The `epd` command: `main` parses it and runs a subcommand. The longer subcommands have modules of their own.

May import from app: client, planner, proxy.
"""

import argparse
import json
import signal
import sys
from http import HTTPStatus
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ray_epd.app.cli import apply as apply_command
from ray_epd.app.cli import batch, demo, doctor, report, serve, sizing_options
from ray_epd.app.cli import verify as verify_command
from ray_epd.app.client.client import ask, connect
from ray_epd.app.client.connection import DEFAULT_URL, RequestError
from ray_epd.app.client.remote import connect_with_any_key, read_status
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
        sys.exit(f"epd: {error}{_hint(options, error)}")
    except KeyboardInterrupt:
        print("Stopped")


def _hint(options: argparse.Namespace, error: Exception) -> str:
    """Returns advice for a command that was sent to a gateway, or to a port whose applications all have a prefix."""
    is_not_found = isinstance(error, RequestError) and error.status == HTTPStatus.NOT_FOUND
    if is_not_found and options.command in ("status", "scale", "verify", "profile"):
        return f"\nIf the application has a `route_prefix`, add it to --url, as in {DEFAULT_URL}/vlm"
    return ""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="epd", description="Serve a model as encoder, prefill and decode workers.")
    parser.add_argument("--version", action="version", version=f"ray-epd {version('ray-epd')}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, run: Any, summary: str) -> argparse.ArgumentParser:
        options = commands.add_parser(name, help=summary, description=summary)
        options.set_defaults(run=run)
        return options

    options = command("demo", lambda o: demo.run(o.image), "start a small model, ask about an image, and stop")
    options.add_argument("--image", type=Path, help="an image of your own")
    options = command("serve", _serve, "run a Serve config on a private local cluster, until Ctrl-C")
    options.add_argument("--haproxy", action="store_true", help="relay tokens through HAProxy, which is faster")
    options.add_argument("--without-key", action="store_true", help="serve other hosts although there is no API key")
    options.add_argument("config", type=Path, nargs="?", default=_CONFIG)
    options = command("doctor", _doctor, "check the install, and whether a config fits this machine or RAY_ADDRESS")
    options.add_argument("config", type=Path, nargs="?", help=f"default: {_CONFIG}, if it is here")
    options.add_argument("--app", metavar="NAME", help="check only this application; default: all of them together")
    status = command("status", _status, "show the state, workers and events; exit with 1 unless it can serve")
    status.add_argument("--json", action="store_true", help="print /epd/status as it is")
    scale = command("scale", _scale, "change the numbers of workers while serving")
    for role in ROLES:
        scale.add_argument(f"--{role}", type=int, metavar="N")
    scale.add_argument("--no-wait", action="store_true", help="return before workers have started or drained")
    verify = command("verify", _verify, "prove that every worker, link and pool of an application gives right answers")
    verify.add_argument("--json", action="store_true", help="print the report instead of a table")
    apply = command("apply", _apply, "change a running application's config, without an outage")
    apply.add_argument("config", type=Path)
    apply.add_argument("--app", metavar="NAME", help="which of the file's applications, if it has several")
    rollback = command("rollback", _rollback, "go back to the config that served before the present one")
    for options in (apply, rollback):
        options.add_argument("--dry-run", action="store_true", help="only show what would change, and what that costs")
    logs = command("logs", _logs, "print the end of the log of a worker or connector, also of a worker that has died")
    logs.add_argument("worker", help="an id from `epd status`, or its beginning, such as decode-0")
    profile = command("profile", _size, "save a running application's measured speeds, for `simulate` and `plan`")
    sizing_options.add_to_profile(profile)
    sizing_options.add_to_simulate(command("simulate", _size, "predict how a config would serve a load"))
    sizing_options.add_to_plan(command("plan", _size, "find the numbers and sizes of workers that serve a load best"))
    job = command("batch", batch.run, "answer a file of requests or a folder of images; run it again to resume")
    batch.add_options(job)
    for options in (status, scale, verify, apply, rollback, logs, profile, job):
        options.add_argument(
            "--url", default=DEFAULT_URL, help="default: %(default)s; the keys are VLLM_API_KEY and EPD_ADMIN_KEY"
        )
    return parser


def _serve(options: argparse.Namespace) -> None:
    serve.run(options.config, with_haproxy=options.haproxy, without_key=options.without_key)


def _doctor(options: argparse.Namespace) -> None:
    path = options.config or (_CONFIG if _CONFIG.exists() else None)
    if options.app and not path:
        raise DeploymentError(f"--app needs a config, and there is no {_CONFIG} here")
    sys.exit(not doctor.run(path, options.app))


def _status(options: argparse.Namespace) -> None:
    status = read_status(client := connect_with_any_key(options.url))
    print(json.dumps(status, indent=2) if options.json else report.status(status, client.url))
    sys.exit(not status["serving"])


def _logs(options: argparse.Namespace) -> None:
    path = f"/epd/logs/{quote(options.worker, safe='')}"
    print(report.logs(ask(connect_with_any_key(options.url), path, "stdout", timeout=120)))


def _scale(options: argparse.Namespace) -> None:
    if not (counts := {role: count for role in ROLES if (count := getattr(options, role)) is not None}):
        raise DeploymentError("give at least one of --encoder, --prefill and --decode")
    replicas = connect(options.url).scale(**counts, wait=not options.no_wait)
    print(f"{'Wanted' if options.no_wait else 'Ready'}: {', '.join(f'{n} {role}' for role, n in replicas.items())}")


def _apply(options: argparse.Namespace) -> None:
    apply_command.apply(options.config, options.url, options.app, dry_run=options.dry_run)


def _rollback(options: argparse.Namespace) -> None:
    apply_command.rollback(options.url, dry_run=options.dry_run)


def _size(options: argparse.Namespace) -> None:
    from ray_epd.app.cli import sizing  # imported here so that other commands do not load the simulator

    {"profile": sizing.profile, "simulate": sizing.simulate, "plan": sizing.plan}[options.command](options)


def _verify(options: argparse.Namespace) -> None:
    try:
        sys.exit(not verify_command.run(options.url, as_json=options.json))
    except KeyboardInterrupt:
        sys.exit("Stopped")  # exits with 1, since an interrupted run has verified nothing
