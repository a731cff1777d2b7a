"""`epd profile`, `epd simulate` and `epd plan`."""

import argparse
import json
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from multiprocessing.pool import Pool
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from tqdm import tqdm

from ray_epd.app.client.client import ask
from ray_epd.app.client.remote import connect_with_any_key
from ray_epd.app.planner import disk_saving, inputs, reports, search
from ray_epd.app.planner.load import OfferedLoad
from ray_epd.app.planner.logs import reader
from ray_epd.app.planner.simulator import simulator
from ray_epd.app.planner.simulator.simulation_config import Disk
from ray_epd.app.planner.simulator.workload import Arrival
from ray_epd.app.planner.sources import Estimate, Profiled, SpeedSource
from ray_epd.configs import file
from ray_epd.configs.errors import DeploymentError
from ray_epd.configs.fields import describe_error
from ray_epd.configs.schema import Config, DiskCacheConfig, parse

_MOST_CLIENTS = 20_000
_MOST_PROCESSES = 12
_MIN_VOCAB_SIZE = 100
_PROGRESS = "{desc}: {n}/{total} in {elapsed}"


def profile(options: argparse.Namespace) -> None:
    client = connect_with_any_key(options.url)
    found = ask(client, "/epd/profile", "roles")
    _write(options.output, json.dumps(found, indent=2) + "\n")
    print(f"Saved the speeds of {found['model']} in {options.output}")
    guessed = found["roles"]["decode"]["speeds"]["guessed"]
    if unseen := [part for part in guessed if part != "media" or found["takes_media"]]:
        print(f"It has not measured {' or '.join(unseen)} yet. Send it your kind of traffic, and profile it again.")
    if options.trace:
        requests = ask(client, "/epd/traffic", "requests")["requests"]
        _write(options.trace, "".join(json.dumps(request) + "\n" for request in requests))
        print(f"Saved the sizes and times of {len(requests):,} requests in {options.trace}")


def simulate(options: argparse.Namespace) -> None:
    config = file.read(options.config, options.app).config
    load, source = _load(options, config), _source(options, config)
    source.start_s = options.start_time or source.start_s
    fleet = source.simulation_config(config, load)
    if not options.json:
        print("\n".join(inputs.described(load, source, config)), flush=True)
    with tqdm(total=len(load.arrivals), unit="request", leave=False, disable=None, delay=1) as bar:
        found = simulator.simulate(fleet, load.arrivals, at_once=load.at_once, on_request=bar.update)
    parts = found, fleet, source, config, load
    print(json.dumps(reports.as_json(*parts), indent=2) if options.json else "\n".join(reports.simulation(*parts)))


def plan(options: argparse.Namespace) -> None:
    served = file.read(options.config, options.app)
    load = _load(options, served.config)
    if options.output and (options.output.is_dir() or not os.access(options.output.parent, os.W_OK)):
        raise DeploymentError(f"cannot write {options.output}: name a file in a folder that you may write to")
    source = _source(options, served.config)
    disks = [Disk(size, source.disk_bytes_per_s) for size in _disk_sizes(options, served.config)]
    print("\n".join(inputs.described(load, source, served.config)), flush=True)
    processes = min(_MOST_PROCESSES, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 4)
    # The pool's processes ignore Ctrl-C. This process handles it and terminates them.
    with multiprocessing.get_context("spawn").Pool(processes, signal.signal, (signal.SIGINT, signal.SIG_IGN)) as pool:
        trials = _ParallelTrials(pool, processes)
        found = search.plan(served.entry["args"], source, load, options.devices, trials)
        print("\n".join(reports.recommendation(found, source, load)), flush=True)
        if disks:
            print(
                "",
                *disk_saving.compared(source.simulation_config(parse(found.args), load), load, disks, trials),
                sep="\n",
            )
    if options.output:
        applications = list(served.serve["applications"])
        applications[served.position] = {**served.entry, "args": found.args}
        text = yaml.safe_dump(served.serve | {"applications": applications}, sort_keys=False, allow_unicode=True)
        _write(options.output, f"# From `epd plan`, by simulation.\n{text}")
        print(f"\nWrote {options.output}")


def _source(options: argparse.Namespace, config: Config) -> SpeedSource:
    source = Profiled(options.profile) if options.profile else Estimate(options.accelerator, config)
    if options.disk_speed:
        source.disk_bytes_per_s = options.disk_speed * 1e9
    return source


def _disk_sizes(options: argparse.Namespace, config: Config) -> list[int]:
    try:
        given = [DiskCacheConfig(path="/", size=size).size for size in options.disk_size or ()]
    except ValidationError as error:
        raise DeploymentError(f"--disk-{describe_error(DiskCacheConfig, error.errors()[0])}") from None
    return given or ([config.disk_cache.size] if config.disk_cache else [])


def _load(options: argparse.Namespace, config: Config) -> OfferedLoad:
    if not (options.trace or options.rate or options.concurrency):
        raise DeploymentError("give the load with --trace, --rate or --concurrency")
    if (options.images or 0) < 0 or (options.concurrency or 0) > _MOST_CLIENTS:
        raise DeploymentError(f"--images must be 0 or more, and --concurrency at most {_MOST_CLIENTS:,}")
    image_tokens = options.image_tokens or reader.IMAGE_TOKENS
    if options.trace:
        if options.input_length or options.images:
            raise DeploymentError("a trace has its own sizes, so it takes neither --input-length nor --images")
        log = reader.read(options.trace, image_tokens, options.output_length, _tokenizer(config))
        return OfferedLoad.of_log(log, options.rate, options.concurrency).as_served(config)
    if not (options.input_length and options.output_length):
        raise DeploymentError("--rate and --concurrency need --input-length and --output-length")
    images = int(bool(options.image_tokens)) if options.images is None else options.images
    shape = Arrival(0, options.input_length, options.output_length, (image_tokens,) * images)
    if options.rate:
        return OfferedLoad.at_rate(shape, options.rate).as_served(config)
    return OfferedLoad.of_clients(shape, options.concurrency).as_served(config)


def _tokenizer(config: Config) -> Callable[[str], Sequence[int]]:
    """Returns a function that tokenizes text. The tokenizer loads on first use, since only some logs hold prompts."""
    name = config.engine.get("tokenizer") or config.model

    @cache
    def loaded() -> Any:
        from transformers import AutoTokenizer

        with suppress(OSError, ValueError):
            # For a folder with only config.json, transformers returns a tokenizer with almost no vocabulary.
            if (tokenizer := AutoTokenizer.from_pretrained(name, trust_remote_code=False)).vocab_size > _MIN_VOCAB_SIZE:
                return tokenizer
        raise DeploymentError(f"the log has prompts, and {name} has no tokenizer to count them; set `engine.tokenizer`")

    return lambda text: list(loaded().encode(text, add_special_tokens=False, verbose=False))


class _ParallelTrials:
    """Runs trials on all cores, and shows their progress."""

    def __init__(self, pool: Pool, processes: int) -> None:
        self._pool, self._processes = pool, processes

    def __call__(self, step: str, trial: Callable[..., Any], cases: Sequence[tuple[Any, ...]]) -> list[Any]:
        pending = [self._pool.apply_async(trial, case) for case in cases]
        return [result.get() for result in tqdm(pending, step, bar_format=_PROGRESS, disable=not cases)]

    def one_by_one(self, step: str, trial: Callable[..., Any], cases: Sequence[tuple[Any, ...]]) -> Iterator[Any]:
        """Yields the results in order. Submits only one trial per process at a time, since none can be cancelled."""
        begun = (self._pool.apply_async(trial, case) for case in cases)
        pending = deque(islice(begun, self._processes - 1))
        with tqdm(desc=step, total=len(cases), bar_format=_PROGRESS) as bar:
            for _ in cases:
                pending.extend(islice(begun, 1))
                result = pending.popleft().get()
                bar.update()
                yield result


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, "utf-8")
    except OSError as error:
        raise DeploymentError(f"cannot write {path}: {error.strerror}") from None
