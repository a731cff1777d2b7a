"""`epd profile`, `epd simulate` and `epd plan`."""

import argparse
import json
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from tqdm import tqdm

from ray_epd.app.driver.remote import Remote, our_application
from ray_epd.app.planning import simulator
from ray_epd.app.planning.workload import Arrival
from ray_epd.app.sizing import reports, search
from ray_epd.app.sizing.load import OfferedLoad
from ray_epd.app.sizing.sources import Estimate, Profiled, SpeedSource
from ray_epd.configs import file
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.schema import Config

_IMAGE_TOKENS = 1024
_MOST_CLIENTS = 20_000
_MOST_PROCESSES = 12


def profile(options: argparse.Namespace) -> None:
    remote = Remote(options.url)
    found = remote.ask("/epd/profile", "roles")
    _write(options.output, json.dumps(found, indent=2) + "\n")
    print(f"Saved the speeds of {found['model']} in {options.output}")
    guessed = found["roles"]["decode"]["speeds"]["guessed"]
    if unseen := [part for part in guessed if part != "media" or found["takes_media"]]:
        print(f"It has not measured {' or '.join(unseen)} yet. Send it your kind of traffic, and profile it again.")
    if options.trace:
        requests = remote.ask("/epd/traffic", "requests")["requests"]
        _write(options.trace, "".join(json.dumps(request) + "\n" for request in requests))
        print(f"Saved the sizes and times of {len(requests):,} requests in {options.trace}")


def simulate(options: argparse.Namespace) -> None:
    load, config = _load(options), file.read(options.config).config
    source = _source(options, config)
    source.start_s = options.start_time or source.start_s
    fleet = source.blueprint(config, load)
    with tqdm(total=len(load.arrivals), unit="request", leave=False, disable=None, delay=1) as bar:
        found = simulator.simulate(fleet, load.arrivals, at_once=load.at_once, on_request=bar.update)
    parts = found, fleet, source, source.accuracy(config, load)
    print(json.dumps(reports.as_json(*parts), indent=2) if options.json else "\n".join(reports.simulation(*parts)))


def plan(options: argparse.Namespace) -> None:
    load, served = _load(options), file.read(options.config)
    if options.output and (options.output.is_dir() or not os.access(options.output.parent, os.W_OK)):
        raise DeploymentError(f"cannot write {options.output}: name a file in a folder that you may write to")
    source, application = _source(options, served.config), our_application(served.serve)
    with _side_by_side() as run:
        found = search.plan(application["args"], source, load, options.devices, run)
    print("\n".join(reports.recommendation(found, source, load)))
    if options.output:
        applications = [
            app | {"args": found.args} if app == application else app for app in served.serve["applications"]
        ]
        text = yaml.safe_dump(served.serve | {"applications": applications}, sort_keys=False, allow_unicode=True)
        _write(options.output, f"# From `epd plan`, by simulation.\n{text}")
        print(f"\nWrote {options.output}")


def _source(options: argparse.Namespace, config: Config) -> SpeedSource:
    return Profiled(options.profile) if options.profile else Estimate(options.accelerator, config)


def _load(options: argparse.Namespace) -> OfferedLoad:
    if options.trace:
        if options.input_length or options.output_length or options.images or options.image_tokens:
            raise DeploymentError("a trace has its own sizes; lengths and pictures go with --rate or --concurrency")
        return OfferedLoad.from_trace(options.trace)
    if not (options.input_length and options.output_length):
        raise DeploymentError("--rate and --concurrency need --input-length and --output-length")
    pictures = int(bool(options.image_tokens)) if options.images is None else options.images
    if pictures < 0 or (options.concurrency or 0) > _MOST_CLIENTS:
        raise DeploymentError(f"--images must be 0 or more, and --concurrency at most {_MOST_CLIENTS:,}")
    shape = Arrival(0, options.input_length, options.output_length, (options.image_tokens or _IMAGE_TOKENS,) * pictures)
    return (
        OfferedLoad.at_rate(shape, options.rate) if options.rate else OfferedLoad.of_clients(shape, options.concurrency)
    )


@contextmanager
def _side_by_side() -> Iterator[search.TrialRunner]:
    """Runs trials on all cores, and shows their progress. Ctrl-C is left to this process, which ends the others."""
    processes = min(_MOST_PROCESSES, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 4)
    with multiprocessing.get_context("spawn").Pool(processes, signal.signal, (signal.SIGINT, signal.SIG_IGN)) as pool:

        def run(step: str, trial: Callable[..., Any], cases: Sequence[tuple[Any, ...]]) -> list[Any]:
            pending = [pool.apply_async(trial, case) for case in cases]
            bar = "{desc}: {n}/{total} in {elapsed}"
            return [result.get() for result in tqdm(pending, step, bar_format=bar, disable=not cases)]

        yield run


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, "utf-8")
    except OSError as error:
        raise DeploymentError(f"cannot write {path}: {error.strerror}") from None
