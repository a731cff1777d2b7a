"""Captions every file of a folder on a running server: python caption.py FOLDER [URL]"""

import sys
from pathlib import Path

from ray_epd.app import connect

paths = sorted(Path(sys.argv[1]).iterdir())
epd = connect(*sys.argv[2:])
answers = epd.map([{"prompt": "Caption this.", "images": path} for path in paths], concurrency=8, max_tokens=24)
for path, answer in zip(paths, answers, strict=True):
    print(f"{path.name}: {'failed: ' if isinstance(answer, Exception) else ''}{str(answer)!r}")
