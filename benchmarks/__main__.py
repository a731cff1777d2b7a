"""`make bench`: runs the named benchmarks, or all, and saves their figures as JSON."""

import argparse
import importlib
import json
from pathlib import Path

NAMES = ("planner", "routing", "replay", "serving", "second_question", "soak")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", metavar="name", help=f"any of: {', '.join(NAMES)}")
parser.add_argument("--trace", help="the requests for `replay`; see docs/benchmarks.md")
options = parser.parse_args()
if unknown := set(options.names) - set(NAMES):
    parser.error(f"no benchmark is called {unknown.pop()}")
folder = Path(__file__).parent / "results"
folder.mkdir(exist_ok=True)
for name in options.names or NAMES:
    if name == "replay" and not options.trace:
        print("replay: skipped, since it needs a trace: make bench TRACE=path")
        continue
    arguments = [options.trace] if name == "replay" else []
    figures = json.dumps(importlib.import_module(f"benchmarks.{name}").run(*arguments), indent=2)
    (folder / f"{name}.json").write_text(figures)
    print(f"{name}: {figures}", flush=True)
