"""`make bench`: runs the named benchmarks, or all, saves their figures in `runs/`, and redraws the docs' tables."""

import argparse
import importlib
import json

from benchmarks import results, tables

NAMES = (
    "planner",
    "routing",
    "replay",
    "disk",
    "serving",
    "text",
    "handoff",
    "device",
    "chunks",
    "relay",
    "gateway",
    "images",
    "media",
    "scale",
    "second_question",
    "resize",
    "soak",
    "saturated",
    "urgent",
    "mixed",
    "sustained",
    "fidelity",
    "profiled",
    "batch_client",
    "batch",
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", metavar="name", help=f"any of: {', '.join(NAMES)}")
parser.add_argument("--trace", help="the requests for `replay`; see docs/benchmarks.md")
parser.add_argument("--rates", type=float, nargs="+", help="requests a second for `mixed` and `sustained`")
parser.add_argument("--repeats", type=int, help="of each rate")
options = parser.parse_args()
if unknown := set(options.names) - set(NAMES):
    parser.error(f"no benchmark is called {unknown.pop()}")
for name in options.names or NAMES:
    if name == "replay" and not options.trace:
        print("replay: skipped, since it needs a trace: make bench TRACE=path")
        continue
    given = {"replay": {"path": options.trace}, "mixed": {"rates": options.rates, "repeats": options.repeats}}
    given["sustained"] = {"rates": options.rates}
    arguments = {key: value for key, value in given.get(name, {}).items() if value}
    figures = importlib.import_module(f"benchmarks.{name}").run(**arguments)
    print(f"{results.save(name, figures)}: {json.dumps(figures, indent=2)}", flush=True)
tables.redraw(plot="sustained" in (options.names or NAMES))
