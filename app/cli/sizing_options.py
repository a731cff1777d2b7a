"""The arguments of `epd profile`, `epd simulate` and `epd plan`. `sizing.py` runs them, and is slower to import."""

import argparse
from collections.abc import Callable
from math import inf
from pathlib import Path


def above_zero(kind: type[int] | type[float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < inf:
            raise argparse.ArgumentTypeError(f"{text} is not above 0")
        return value

    number.__name__ = "whole number" if kind is int else "number"  # argparse names it in its errors
    return number


def add_to_profile(options: argparse.ArgumentParser) -> None:
    options.add_argument(
        "--output", type=Path, default=Path("profile.json"), metavar="FILE", help="default: %(default)s"
    )
    options.add_argument("--trace", type=Path, metavar="FILE", help="also save the recent requests' sizes and times")


def add_to_simulate(options: argparse.ArgumentParser) -> None:
    _add_shared(options)
    options.add_argument(
        "--start-time",
        type=above_zero(float),
        metavar="SECONDS",
        help="that a worker takes to start, for `autoscale`; default: the profile's, or 120",
    )
    options.add_argument("--json", action="store_true", help="print the figures as JSON")


def add_to_plan(options: argparse.ArgumentParser) -> None:
    _add_shared(options)
    options.add_argument(
        "--devices",
        type=above_zero(int),
        metavar="N",
        help="find the highest goodput on so many; default: find the fewest that keep 95%% within targets",
    )
    options.add_argument(
        "--disk-size",
        nargs="+",
        metavar="SIZE",
        help="say what a disk cache of this size on each node, such as 2TiB, would save; default: the config's",
    )
    options.add_argument("--output", type=Path, metavar="FILE", help="write the best Serve config there")


def _add_shared(options: argparse.ArgumentParser) -> None:
    whole = above_zero(int)
    options.add_argument("config", type=Path, help="a Serve config; its model needs only a config.json")
    options.add_argument("--app", metavar="NAME", help="which of the file's applications, if it has several")
    source = options.add_argument_group("speeds, from one of").add_mutually_exclusive_group(required=True)
    source.add_argument("--accelerator", metavar="NAME", help="Ray's name for it, such as H100 or Ascend910B")
    source.add_argument("--profile", type=Path, metavar="FILE", help="from `epd profile`")
    options.add_argument(
        "--disk-speed", type=above_zero(float), metavar="GB/S", help="at which a disk cache is read; default: 6"
    )
    group = options.add_argument_group("the load: a trace, a pace, or a trace at another pace")
    group.add_argument(
        "--trace", type=Path, metavar="FILE", help="from `epd profile`, aiperf, Azure, BurstGPT or Bailian"
    )
    load = group.add_mutually_exclusive_group()
    load.add_argument("--rate", type=above_zero(float), metavar="R", help="requests a second, at random times")
    load.add_argument("--concurrency", type=whole, metavar="N", help="clients that each wait for their answer")
    sizes = options.add_argument_group("each request, unless a trace gives its sizes")
    sizes.add_argument("--input-length", type=whole, metavar="N", help="tokens of text")
    sizes.add_argument("--output-length", type=whole, metavar="N", help="tokens of its answer")
    sizes.add_argument("--images", type=int, metavar="N", help="images; default: 0, or 1 with --image-tokens")
    sizes.add_argument("--image-tokens", type=whole, metavar="N", help="tokens of each image; default: 1024")
