"""Runs three steps on a version of vLLM, each whatever the one before it found, and prints one list of all failures."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ray_epd.configs.vllm_args import Installed
from tests.contracts import interpreter
from tests.support import next_vllm
from tests.support.servers import ROOT
from tests.upgrade import failures, overlay

FOLDER = Path(sys.prefix) / "vllm-under-test"  # for the overlay and the logs; each run replaces it
PARITY = ["tests/clusters/test_gpu_runners.py", "-m", "not full"]
# Python runs this as each process with the overlay on its path starts. The application would otherwise refuse to start
# over the changes that the first step has listed already, and the other two steps could find nothing more.
IGNORE_SOURCE_CHANGES = """from ray_epd.connectors.upstream.entries import UpstreamEntry

UpstreamEntry.changes = lambda entry, source: []
"""


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.upgrade", description=__doc__)
    parser.add_argument("version", help="a version such as 0.37.0, or the path of a wheel or of a checkout")
    parser.add_argument("--without-engines", action="store_true", help="skip the parity run, which takes longest")
    options = parser.parse_args()
    folder = FOLDER / "overlay"
    shutil.rmtree(FOLDER, ignore_errors=True)
    try:
        added, left = overlay.build(options.version, folder)
    except overlay.BuildError as error:
        sys.exit(str(error))
    vllm = Installed.at(folder / "vllm")
    release = "{}.{}".format(*vllm.release)
    print(f"vLLM {vllm.version}, taken for release {release}, is in {folder}")
    print(f"Added: {', '.join(added) or 'nothing'}\nLeft out: {', '.join(left) or 'nothing'}", flush=True)

    os.environ[next_vllm.UNDER_TEST] = str(folder)
    broken = run_steps(release, with_engines=not options.without_engines)
    print(f"\n{summary(vllm.version, broken)}\nThe logs are in {FOLDER}")
    sys.exit(int(any(broken.values())))


def run_steps(release, *, with_engines):
    """Maps the name of each step to what broke in it, or to None if it was skipped."""
    with tempfile.TemporaryDirectory() as home:
        environment = interpreter.environment(release, Path(home), next_vllm.gpu_runners())
        changes = source_contracts(environment)
        if changes:
            (next_vllm.overlay() / "sitecustomize.py").write_text(IGNORE_SOURCE_CHANGES)
        contracts = run_pytest("contracts", interpreter.arguments(Path(home)), environment)
    parity = run_pytest("parity", [*PARITY, *interpreter.BRIEFLY], os.environ) if with_engines else None
    return {"Source contracts": changes, "Behavioural contracts": contracts, "Parity run": parity}


def source_contracts(environment):
    print("Checking the patches and contracts against its source", flush=True)
    run = interpreter.check_source(environment)
    (FOLDER / "source.log").write_text(run.stdout + run.stderr)
    if run.returncode:
        return [f"the check itself failed: {failures.last_line(run.stderr)}"]
    return failures.of_source(run.stdout.splitlines())


def run_pytest(name, arguments, environment):
    log, report = FOLDER / f"{name}.log", FOLDER / f"{name}.xml"
    print(f"Running pytest; its output goes to {log}", flush=True)
    command = [sys.executable, "-m", "pytest", *arguments, f"--junitxml={report}"]
    with log.open("w") as output:
        run = subprocess.run(command, cwd=ROOT, env=environment, stdout=output, stderr=output, check=False)
    return failures.of_pytest(report, log, run.returncode)


def summary(version, broken):
    lines = [f"On vLLM {version}:"]
    for step, found in broken.items():
        lines.append(f"{step}: {'skipped' if found is None else f'{len(found)} broke' if found else 'passed'}")
        lines += [f"  {line}" for line in found or ()]
    return "\n".join(lines)


if __name__ == "__main__":
    main()
