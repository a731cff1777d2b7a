"""`make bench`: runs the named benchmarks, or all, and saves their figures as JSON."""

import argparse
import importlib
import json
from pathlib import Path

NAMES = (
    "planner",
    "routing",
    "replay",
    "serving",
    "text",
    "handoff",
    "device",
    "chunks",
    "relay",
    "scale",
    "second_question",
    "resize",
    "soak",
    "mixed",
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", metavar="name", help=f"any of: {', '.join(NAMES)}")
parser.add_argument("--trace", help="the requests for `replay`; see docs/benchmarks.md")
parser.add_argument("--rates", type=float, nargs="+", help="requests a second for `mixed`")
parser.add_argument("--repeats", type=int, help="of each rate")
options = parser.parse_args()
if unknown := set(options.names) - set(NAMES):
    parser.error(f"no benchmark is called {unknown.pop()}")
folder = Path(__file__).parent / "results"
folder.mkdir(exist_ok=True)
for name in options.names or NAMES:
    if name == "replay" and not options.trace:
        print("replay: skipped, since it needs a trace: make bench TRACE=path")
        continue
    given = {"replay": {"path": options.trace}, "mixed": {"rates": options.rates, "repeats": options.repeats}}
    arguments = {key: value for key, value in given.get(name, {}).items() if value}
    figures = json.dumps(importlib.import_module(f"benchmarks.{name}").run(**arguments), indent=2)
    (folder / f"{name}.json").write_text(figures)
    print(f"{name}: {figures}", flush=True)
