"""How the contracts run. Each version of vLLM gets an interpreter of its own, which they leave patched."""

import os
import subprocess
import sys
from pathlib import Path

from ray_epd.app.client.local_cluster import private_environment
from tests.support.servers import ROOT

CONTRACTS = sorted(Path(__file__).parent.glob("of_*.py"))
BRIEFLY = ["-q", "--tb=short", "--show-capture=no", "--disable-warnings", "-p", "no:cacheprovider"]
PRINT_CHANGES = """from ray_epd.connectors.upstream import registry

for change in registry.changes(registry.entries()):
    print(change)
"""


def environment(release, home, of_overlay):
    """`of_overlay` comes from `gpu_runners`, or is empty for the installed vLLM. `home` is an empty folder."""
    from tests.support.checkpoints import checkpoint  # not at the top, since it imports torch

    variables = private_environment(home) | of_overlay
    folders = [of_overlay.get("PYTHONPATH"), os.environ.get("PYTHONPATH")]
    return variables | {
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
        "EXPECTED_VLLM": release,
        "TINY_QWEN_VL": str(checkpoint("qwen_vl")),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }


def arguments(home):
    """pytest's arguments for all the `of_*.py` files. One that cannot be imported does not stop the others."""
    return [*CONTRACTS, *BRIEFLY, "--continue-on-collection-errors", f"--basetemp={home / 'inner'}"]


def check_source(variables):
    """Checks the entries of connectors/upstream against the libraries' source. Each change is a line of stdout."""
    command = [sys.executable, "-c", PRINT_CHANGES]
    return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, check=False)
