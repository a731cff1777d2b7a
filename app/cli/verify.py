"""The client side of `epd verify`: asks the application to run its checks, then saves and prints the report."""

import json
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from ray_epd.app.client.client import connect, verification
from ray_epd.configs.plain_text import table

_FAILURES_SHOWN = 12

_Checks = Sequence[Mapping[str, Any]]


def run(url: str, *, as_json: bool) -> bool:
    """Returns whether all checks passed."""
    client = connect(url)
    client.status()  # a wrong address or key fails here, before the message below
    print("Sending requests through every worker, pair and pool. This takes a minute or so.", file=sys.stderr)
    report = verification(client)
    path = save(report)
    print(json.dumps(report, indent=2) if as_json else summary(report), flush=True)
    where = f"The report is in {path}" if path else "No folder could take the report; `--json` prints it"
    print(where, file=sys.stderr if as_json else sys.stdout)
    return bool(report["ok"])


def save(report: Mapping[str, Any]) -> Path | None:
    """Writes the report to a new file in the current folder, or else in the temporary one.

    Returns the file's path, or None if neither folder can be written to.
    """
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for folder in (Path.cwd, tempfile.gettempdir):
        with suppress(OSError):
            for number in count(1):
                suffix = f"-{number}" if number > 1 else ""
                path = Path(folder(), f"epd-verify-{stamp}{suffix}.json")
                with suppress(FileExistsError), path.open("x") as file:
                    file.write(json.dumps(report, indent=2) + "\n")
                    return path
    return None


def summary(report: Mapping[str, Any]) -> str:
    """Formats a report as a table, followed by the skipped checks, the failures and the verdict.

    Checks of the same kind on the same workers share a row.
    """
    checks = report["checks"]
    links: dict[tuple[str, ...], list[Mapping[str, Any]]] = defaultdict(list)
    for check in checks:
        links[check["kind"], _workers_label(check)].append(check)
    head = ("what", "workers", "passed", "distance", "GB/s", "by", "")
    rows = [(*link, *_figures(of_link)) for link, of_link in links.items()]
    lines = [table([head, *rows]), ""]
    skipped: dict[tuple[str, str], list[str]] = defaultdict(list)
    for skip in report["skipped"]:
        skipped[skip["name"], skip["reason"]] += skip["workers"]
    for (name, reason), workers in skipped.items():
        lines.append(f"Skipped {name}{' on ' if workers else ''}{', '.join(dict.fromkeys(workers))}: {reason}")
    failed = [check for check in checks if not check["ok"]]
    lines += _failures(failed)
    verdict = f"{len(failed)} of {len(checks)} checks FAILED" if failed else f"All {len(checks)} checks passed"
    return "\n".join([*lines, f"{verdict} in {report['seconds']:.0f} s." if checks else "FAILED: no worker is ready."])


def _workers_label(check: Mapping[str, Any]) -> str:
    """Joins the workers with `=` if their answers are only compared, and with `->` if data passes between them."""
    return (" = " if check["kind"] == "whole" else " -> ").join(check["workers"])


def _figures(checks: _Checks) -> tuple[str, ...]:
    """Returns a row's cells from the `passed` column on.

    The GB/s figure is that of the largest transfer, since small transfers measure only latency.
    """
    passed, largest = sum(check["ok"] for check in checks), max(checks, key=lambda check: check["bytes"])
    compared = [check for check in checks if check["distance"] is not None]
    worst = max(compared, key=lambda check: check["distance"], default=None)
    return (
        f"{passed}/{len(checks)}",
        f"{worst['distance']:.2g} of {worst['tolerance']:.2g}" if worst else "-",
        f"{largest['gb_per_s']:.3g}" if largest["gb_per_s"] else "-",
        largest["transport"] or "-",
        "ok" if passed == len(checks) else "FAILED",
    )


def _failures(failed: _Checks) -> Iterator[str]:
    """Yields lines for the failed checks, grouped so that each piece of advice is printed once."""
    by_advice: dict[str, list[Mapping[str, Any]]] = defaultdict(list)
    for check in failed:
        by_advice[check["advice"]].append(check)
    for advice, checks in by_advice.items():
        yield from (f"FAILED {c['name']}, {_workers_label(c)}: {c['problem']}" for c in checks[:_FAILURES_SHOWN])
        if len(checks) > _FAILURES_SHOWN:
            yield f"FAILED {len(checks) - _FAILURES_SHOWN} more, which the report lists"
        yield f"  Try {advice}."
