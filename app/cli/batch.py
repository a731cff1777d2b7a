"""The arguments of `epd batch`. `app/client/batch/job.py` runs it."""

import argparse
import resource
import sys
from contextlib import suppress
from pathlib import Path

from ray_epd.app.cli.sizing_options import above_zero
from ray_epd.app.client.batch import inputs, job
from ray_epd.app.client.client import connect
from ray_epd.app.client.flow import LOW_PRIORITY, Flow

_INTERRUPTED_EXIT_CODE = 130


def add_options(options: argparse.ArgumentParser) -> None:
    whole = above_zero(int)
    options.add_argument("input", type=Path, metavar="INPUT", help="an OpenAI batch file, or a folder of images")
    options.add_argument("output", type=Path, metavar="OUTPUT", help="gets the results; those in it are not done again")
    options.add_argument("--prompt", help="the question about each image of a folder")
    options.add_argument("--retry-failed", action="store_true", help="also repeat the requests that have failed")
    options.add_argument("--max-tokens", type=whole, metavar="N", help="for requests that do not say")
    options.add_argument("--temperature", type=float, metavar="T", help="for requests that do not say")
    options.add_argument("--model", help="for requests that do not say, such as a LoRA's name")
    options.add_argument(
        "--priority",
        type=int,
        default=LOW_PRIORITY,
        metavar="N",
        help="default: %(default)s; 0 is that of other traffic",
    )
    options.add_argument("--concurrency", type=whole, metavar="N", help="default: as many as keep the fleet busy")


def run(options: argparse.Namespace) -> None:
    """Runs the batch job. Exits with 0 only if every request has an answer."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        # Each request in flight needs a file descriptor.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    fields = {
        name: value for name in ("max_tokens", "temperature", "model") if (value := getattr(options, name)) is not None
    }
    try:
        source, client = inputs.of(options.input, options.prompt, fields), connect(options.url)
        flow, again = Flow(options.concurrency), options.retry_failed
        sys.exit(not job.run(source, options.output, client, flow, priority=options.priority, retry_failed=again))
    except inputs.BatchError as error:
        sys.exit(f"epd: {error}")
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED_EXIT_CODE)
