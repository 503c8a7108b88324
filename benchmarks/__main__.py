"""Runs the benchmark, prints its tables and our targets, and merges the figures into a file."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import results

ROOT = Path(__file__).parents[1]
# The most important parts run first, and those that are not named here last.
_FIRST = ["limits", "libraries", "many_rows", "own_model", "waiting", "requests", "grammars"]
_FIRST += ["larger_model"]
_FIRST += ["attention_features", "encoder_decoder", "layer", "long_context", "features"]
_FOUND = sorted(path.stem for path in (ROOT / "benchmarks/cases").glob("[!_]*.py"))
PARTS = [part for part in dict.fromkeys(_FIRST + _FOUND) if part in _FOUND]


def conformance() -> bool:
    """Runs each backend's part of the conformance suite."""
    from flax_cached_attn.kernels.dispatch import BACKENDS

    rows, passed = [], True
    for backend in ("auto", *BACKENDS):
        command = [sys.executable, "-m", "pytest", "-q", "tests/kernels/test_conformance.py"]
        run = subprocess.run([*command, "-k", backend], cwd=ROOT, capture_output=True, text=True)
        rows.append([backend, (run.stdout or run.stderr).strip().splitlines()[-1]])
        passed &= run.returncode == 0
    print(results.markdown(["Backend", "Conformance suite"], rows), end="\n\n", flush=True)
    return passed


def run_part(part: str, cases: list[str], seconds: float) -> tuple[dict[str, Any], list[str]]:
    """The results of the cases that ended, and what went wrong."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "results"
        out.touch()
        command = [sys.executable, "-m", "benchmarks.worker", str(out), part, *cases]
        try:
            status = subprocess.run(command, cwd=ROOT, timeout=seconds).returncode
            errors = [f"{part} ended with status {status}."] if status else []
        except subprocess.TimeoutExpired:
            errors = [f"{part} was stopped after {seconds:g} seconds."]
        lines = out.read_text(encoding="utf-8").splitlines()
    found = {name: result for line in lines for name, result in json.loads(line).items()}
    return found, [f"{name}: {e}" for name in found for e in found[name].pop("errors")] + errors


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"PART or PART.CASE, of {', '.join(PARTS)} (default: all)"
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help="merge the results into this")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    parser.add_argument("--seconds", type=float, default=900, help="the most that a part may take")
    parser.add_argument("--conformance", action="store_true", help="first test every backend")
    args = parser.parse_args()
    wanted: dict[str, list[str]] = {}
    for name in args.parts or PARTS:
        part, _, case = name.partition(".")
        if part not in PARTS:
            parser.error(f"there is no part '{part}'; the parts are {', '.join(PARTS)}")
        wanted.setdefault(part, []).extend([case] if case else [])
    if args.quick and args.out:
        parser.error("the figures of --quick mean nothing, so they cannot be saved with --out")
    os.environ["BENCHMARK_QUICK"] = "1" if args.quick else ""
    # A peer needs the GPU's memory too, and a stored program would hide the time of compiling.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

    passed = conformance() if args.conformance else True
    for part, cases in wanted.items():
        found, errors = run_part(part, cases, args.seconds)
        if args.out:
            measured = {name: result for name, result in found.items() if result["figures"]}
            results.write(args.out, results.read(args.out) | measured)
        took = ", ".join(f"{name} {result['seconds']} s" for name, result in found.items())
        tables = [f"{title}\n\n{table}" for title, table in results.tables(found).items()]
        blocks = [f"# {took or part}", *tables, results.targets(found), *errors]
        print(*filter(None, blocks), sep="\n\n", end="\n\n", flush=True)
        passed &= not errors
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
