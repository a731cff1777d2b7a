"""`make bench`: runs the named benchmarks, or all, and saves their figures as JSON."""

import argparse
import importlib
import json
from pathlib import Path

NAMES = ("planner", "serving", "soak")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", metavar="name", help=f"any of: {', '.join(NAMES)}")
folder = Path(__file__).parent / "results"
folder.mkdir(exist_ok=True)
for name in parser.parse_args().names or NAMES:
    figures = json.dumps(importlib.import_module(f"benchmarks.{name}").run(), indent=2)
    (folder / f"{name}.json").write_text(figures)
    print(f"{name}: {figures}")
