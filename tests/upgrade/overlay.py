"""Builds an overlay, as tests/support/next_vllm.py describes it, for a version of vLLM that no lock file pins."""

import re
import shutil
import subprocess
from collections import defaultdict
from fnmatch import fnmatch
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from tests.support.next_vllm import UV_INSTALL, fit_to_this_cpu

# Globs for torch, CUDA and what is compiled against them. Our CPU builds serve in their place, or the test needs none.
NEVER_INSTALLED = (
    *("torch*", "triton*", "numba", "llvmlite", "nvidia-*", "*cuda*", "*-cu1?", "nvtx", "pynv*", "flashinfer*"),
    *("*-kernels", "tilelang", "tokenspeed-*", "fastsafetensors", "instanttensor"),
)
LARGEST_PACKAGE_BYTES = 200 << 20  # catches a large package that the globs do not know


class BuildError(Exception):
    """The overlay cannot be built. The message says why."""


def build(version, folder):
    """Fills a new folder with vLLM and the dependencies that it needs. Returns those added, and those left out.

    `version` is a version on the package index, or the path of a wheel or of a checkout.
    """
    folder.mkdir(parents=True)
    path = Path(version).expanduser()
    if (path / "vllm/__init__.py").is_file():
        copy_checkout(path, folder)
    elif path.suffix == ".whl" and path.is_file():
        install(str(path.resolve()), folder)
    elif re.fullmatch(r"\d+\.[\w.+]+", version):
        install(f"vllm=={version}", folder)
    else:
        raise BuildError(f"'{version}' is not a version such as 0.37.0, a wheel, or a checkout of vLLM")
    if not (folder / "vllm/__init__.py").is_file():
        raise BuildError(f"'{version}' has no package `vllm`")
    added, left = add_dependencies(folder)
    fit_to_this_cpu(folder)
    return added, left


def install(requirement, folder):
    options = ["--no-deps", "--only-binary", ":all:", "--target", folder]
    run = subprocess.run([*UV_INSTALL, *options, requirement], capture_output=True, text=True, check=False)
    if run.returncode:
        raise BuildError(f"cannot install {requirement}: {' '.join(run.stderr.split())}")


def copy_checkout(checkout, folder):
    """Copies the Python package, and writes the two files that a build would add. The checkout stays as it is."""
    shutil.copytree(checkout / "vllm", folder / "vllm", ignore=shutil.ignore_patterns("__pycache__"))
    version = checkout_version(checkout)
    numbers = tuple(map(int, re.findall(r"\d+", version)[:2]))
    (folder / "vllm/_version.py").write_text(f"__version__ = version = {version!r}\n__version_tuple__ = {numbers}\n")
    lines = [line for file in checkout.glob("requirements/common.txt") for line in file.read_text().splitlines()]
    required = [text for line in lines if (text := line.partition("#")[0].strip()) and not text.startswith("-")]
    (info := folder / f"vllm-{version}.dist-info").mkdir()
    fields = ["Name: vllm", f"Version: {version}", *(f"Requires-Dist: {text}" for text in required)]
    (info / "METADATA").write_text("\n".join([*fields, ""]))


def checkout_version(checkout):
    """Names a checkout as vLLM's build would: 40 commits past the tag v0.36.0, it is 0.36.1.dev40."""
    describe = ["git", f"--git-dir={checkout / '.git'}", "describe", "--tags", "--long", "--match", "v[0-9]*"]
    described = subprocess.run(describe, capture_output=True, text=True, check=False).stdout
    if not (found := re.match(r"v(.*?)(\d+)-(\d+)-g", described)):
        return "0.1.dev1"
    stem, last, commits = found.groups()
    return f"{stem}{last}" if commits == "0" else f"{stem}{int(last) + 1}.dev{commits}"


def add_dependencies(folder):
    """Installs what the overlay's packages require and our environment lacks, or has in a version that they refuse.

    Returns the packages added, with their versions, and for each one left out, its requirement and the reason.
    """
    left, tried = {}, set()
    while unmet := [(name, wanted) for name, wanted in unmet_requirements(folder).items() if name not in left]:
        name, wanted = unmet[0]
        if any(fnmatch(name, glob) for glob in NEVER_INSTALLED):
            left[name] = f"{name}{wanted}"
        elif (name, wanted) in tried:
            left[name] = f"{name}{wanted} (the requirements conflict)"
        elif obstacle := try_to_add(name, wanted, folder):
            left[name] = f"{name}{wanted} ({obstacle})"
        tried.add((name, wanted))
    added = [f"{name} {found.version}" for name, found in packages_in(folder).items() if name != "vllm"]
    return sorted(added), sorted(left.values())


def try_to_add(name, wanted, folder):
    """Installs a package into the overlay. Returns the reason if it has to be left out."""
    try:
        install(f"{name}{wanted}", folder)
    except BuildError:
        return "no wheel could be installed"
    files = [Path(file.locate()) for file in packages_in(folder)[name].files]
    if sum(file.stat().st_size for file in files if file.is_file()) <= LARGEST_PACKAGE_BYTES:
        return None
    uv, _, _, *options = UV_INSTALL
    subprocess.run([uv, "pip", "uninstall", *options, "--target", folder, name], check=True)
    return "too large"


def unmet_requirements(folder):
    """Maps each package that is missing or refused to the versions that all of the overlay's packages accept."""
    packages, wanted = packages_in(folder), defaultdict(SpecifierSet)
    for package in packages.values():
        for requirement in map(Requirement, package.requires or ()):
            if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
                wanted[canonicalize_name(requirement.name)] &= requirement.specifier

    def is_met(name):
        found = packages.get(name) or next(iter(metadata.distributions(name=name)), None)
        return found is not None and wanted[name].contains(found.version, prereleases=True)

    return {name: versions for name, versions in wanted.items() if not is_met(name)}


def packages_in(folder):
    infos = sorted(folder.glob("*.dist-info"))
    return {canonicalize_name(found.name): found for found in map(metadata.Distribution.at, infos)}
