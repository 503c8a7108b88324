"""Runs the benchmark and prints a Markdown table to report."""

import argparse
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

# A peer needs the GPU's memory too, and so does the conformance suite.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

from benchmarks import features, layer, limits, models, resources
from benchmarks.harness import Row
from flax_cached_attn import cli
from flax_cached_attn.kernels.dispatch import BACKENDS

SUITES = {
    "limits": limits.suite,
    "layer": layer.suite,
    "decode": models.decode,
    "prefill": models.prefill,
    "deep": models.deep,
    "batch": models.batch,
    "prefix": features.prefix,
    "int8": features.int8,
    "lookup": features.lookup,
    "check": features.draft_check,
    "draft": features.draft_model,
    "sampling": features.sampling,
    "beams": features.beams,
    "resources": resources.suite,
}


def describe_machine() -> None:
    cpuinfo = Path("/proc/cpuinfo")
    found = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    print(f"{found[1] if found else platform.machine()}, {os.cpu_count()} cores")
    cli.main(["--info"])
    installed = {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    names = ("torch", "transformers", "keras", "keras-hub")
    print("peers:", ", ".join(f"{n} {installed[n]}" for n in names if n in installed) or "none")


def conformance() -> bool:
    """Runs each backend's part of the conformance suite, before this process takes the device."""
    print("| Backend | Conformance suite |\n|---|---|")
    suite, passed = Path(__file__).parent.parent / "tests/kernels/test_conformance.py", True
    for backend in ("auto", *BACKENDS):
        command = [sys.executable, "-m", "pytest", "-q", str(suite), "-k", backend]
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        print(f"| {backend} | {(run.stdout or run.stderr).strip().splitlines()[-1]} |", flush=True)
        passed &= run.returncode == 0
    print()
    return passed


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--conformance", action="store_true", help="first test every backend")
    args = parser.parse_args()
    if unknown := set(args.suites) - SUITES.keys():
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    passed = conformance() if args.conformance else True
    describe_machine()
    print(f"\n{Row.HEADER}")
    for name in args.suites or SUITES:
        for row in SUITES[name]():
            print(row, flush=True)
    return 0 if passed else 1


sys.exit(main())
