"""From a log's file to the simulator's arrivals."""

import csv
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate, compress
from pathlib import Path
from typing import NamedTuple

import msgspec

from ray_epd.app.planner.logs import formats, records
from ray_epd.app.planner.logs.logged import Logged
from ray_epd.app.planner.logs.prompts import Prompts
from ray_epd.app.planner.simulator.workload import BLOCK, Arrival
from ray_epd.configs.errors import DeploymentError

IMAGE_TOKENS = 1024


class Log(NamedTuple):
    arrivals: list[Arrival]  # in the order of their times, from 0
    kind: str  # of file
    has_times: bool
    notes: list[str]  # on what was left out or assumed


def _no_tokenizer(text: str) -> Sequence[int]:
    raise ValueError("it has prompts, and there is no tokenizer")


def read(
    path: str | Path,
    image_tokens: int = IMAGE_TOKENS,
    answer: int | None = None,
    tokenize: Callable[[str], Sequence[int]] = _no_tokenizer,
) -> Log:
    """Reads a log. `image_tokens` and `answer` are defaults for sizes that it lacks. Raises DeploymentError."""
    try:
        kind, requests, failed = _parse(Path(path), image_tokens, Prompts(tokenize, image_tokens, answer), answer)
    except UnicodeDecodeError:
        raise DeploymentError(f"cannot read {path}: save the file as UTF-8, as CSV or JSON lines") from None
    except (OSError, ValueError, EOFError, zlib.error, csv.Error) as error:
        raise DeploymentError(f"cannot read {path}: {error}") from None
    if not requests:
        raise DeploymentError(f"{path} has no requests" + f" but {failed:,} that failed" * bool(failed))
    notes = [f"{failed:,} that failed or only warmed up are left out."] * bool(failed)
    if any(request.guessed_images for request in requests):
        notes.append(f"It does not give the images' sizes, so each has up to {image_tokens:,} tokens (--image-tokens).")
    if any(request.blocks and request.block_size < BLOCK for request in requests):
        notes.append(f"Reuse counts in whole blocks of {BLOCK} tokens, so it is less than the log's finer hashes give.")
    has_times = requests[0].at is not None
    return Log(_arrivals(sorted(requests, key=lambda request: request.at or 0)), kind, has_times, notes)


def _parse(path: Path, image_tokens: int, prompts: Prompts, answer: int | None) -> tuple[str, list[Logged], int]:
    """Returns the format's name, the requests, and the number of those that failed."""
    kind, parser, requests, failed = "", None, list[Logged](), 0
    latest: dict[object, Logged] = {}  # of each session
    for place, record in records.read(path):
        try:
            if parser is None:
                kind, parser = formats.recognise(record, image_tokens, prompts)
            found = list(parser(record))
            for request in found:
                if request.answer is None and answer is None:
                    raise ValueError("it has no `output_length`; give one for such requests with --output-length")
                request.answer = answer if request.answer is None else request.answer
                if request.session is not None:
                    _continue(request, latest.get(request.session))
                    latest[request.session] = request
                if requests and (request.at is None) != (requests[0].at is None):
                    raise ValueError("only some of the requests have a `timestamp`")
                requests.append(request)
        except (ValueError, msgspec.DecodeError) as error:
            raise ValueError(f"{place} is not understood: {error}") from None
        failed += not found
    return kind, requests, failed


def _continue(request: Logged, last: Logged | None) -> None:
    """Fills in a request's arrival time and history from the previous request of its session."""
    if request.delay is not None:
        request.delay = max(0.0, request.delay)
    if last and last.at is not None:
        if request.at is None:
            request.at = last.at + (request.delay or 0)
        elif request.delay is not None:  # it follows that request, whatever its timestamp
            request.at = max(request.at, last.at)
    if request.lacks_history:
        request.text += last.text + (last.answer or 0) if last else 0
        request.blocks = [(request.session, block) for block in range(request.text // request.block_size)]


def _arrivals(requests: list[Logged]) -> list[Arrival]:
    """Converts the requests to the simulator's arrivals.

    Prefixes and images are renumbered in the order of their first use, so the result does not depend on the log's ids.
    """
    prefixes: dict[Hashable, str] = {}
    uses = Counter(image for request in requests for image in request.image_ids)
    numbers = {image: number for number, image in enumerate(image for image, count in uses.items() if count > 1)}
    sessions = dict.fromkeys(request.session for request in requests if request.delay is not None)
    session_numbers = {session: number for number, session in enumerate(sessions) if session is not None}
    arrivals = []
    for request in requests:
        images, offsets = tuple(filter(None, request.images)), tuple(compress(request.image_offsets, request.images))
        ids = tuple(map(numbers.get, compress(request.image_ids, request.images)))
        arrival = Arrival(
            round((request.at or 0) - (requests[0].at or 0), 6),
            max(1, request.text),
            max(1, request.answer or 0),
            images,
            _hashes(request, prefixes),
            () if offsets == tuple(accumulate(images, initial=0))[:-1] else offsets,
            ids if any(image is not None for image in ids) else (),
            session_numbers.get(request.session),
            None if request.session is None else request.delay,
        )
        arrivals.append(arrival)
    return arrivals


def _hashes(request: Logged, known: dict[Hashable, str]) -> tuple[str, ...]:
    """Returns one prefix hash for each `BLOCK` tokens.

    A log's own ids may identify only their block, so each is chained with the hash before it.
    """
    size, hashes, last = request.block_size, [], ""
    for end in range(BLOCK, len(request.blocks) * size + 1, BLOCK):
        content = last, *request.blocks[(end - BLOCK) // size : -(-end // size)]
        hashes.append(last := known.setdefault(content, f"{len(known):016x}"))
    return tuple(hashes)
