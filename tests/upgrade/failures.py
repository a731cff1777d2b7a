"""Shortens what broke to one line for each changed definition, and one for each distinct error in a run of pytest."""

from collections import defaultdict
from itertools import groupby
from textwrap import shorten
from xml.etree import ElementTree

LINE_CHARACTERS = 240


def of_source(changes):
    """Joins those lines of `registry.changes` that are about the same target."""
    by_target = defaultdict(list)
    for target, _, change in (line.partition(": ") for line in changes):
        by_target[target].append(change)
    return [f"{target}: {'; '.join(found)}" for target, found in by_target.items()]


def of_pytest(report, log, exit_status):
    """Reads a run's JUnit report. Tests that failed with the same error, as when a fixture fails, share a line."""
    tests_by_error = defaultdict(dict)
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
        name = ".".join(filter(None, (case.get("classname").rpartition(".")[2], case.get("name"))))
        for failure in (*case.findall("failure"), *case.findall("error")):
            tests_by_error[error_in(failure.text or "") or failure.get("message")][name] = None
    lines = [
        f"{first}{f' and {len(others)} more' if others else ''}: {error}"
        for error, (first, *others) in tests_by_error.items()
    ]
    if exit_status and not lines:  # the interpreter crashed, or pytest found nothing to run
        lines.append(f"pytest ended with status {exit_status}: {last_line(log.read_text(errors='replace'))}")
    return lines


def error_in(traceback):
    """Returns the start of the last exception in one of pytest's tracebacks, which marks those lines with an E."""
    marked = groupby(traceback.splitlines(), lambda line: line == "E" or line.startswith("E "))
    errors = [" ".join(line[1:] for line in lines) for is_error, lines in marked if is_error]
    return shorten(errors[-1], LINE_CHARACTERS, placeholder=" ...") if errors else ""


def last_line(output):
    return output.strip().rpartition("\n")[2][:LINE_CHARACTERS]
