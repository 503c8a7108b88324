"""Tests every backend on this machine's GPU, times them beside transformers, and writes JSON.

It runs from a clone with no network and nothing installed but JAX, Flax, jaxtyping, pytest and
hypothesis; torch and transformers are the peer. With no GPU it runs tiny shapes on the CPU.
"""

import argparse
import contextlib
import importlib.util
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import traceback
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any

# Several processes share the GPU, and none may ask the network for anything.
os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "HF_HUB_OFFLINE": "1"}

from benchmarks.gpu import report, worker
from benchmarks.gpu.contenders import CONTENDERS, Setup

ROOT = Path(__file__).parents[2]
_BYTES_FOR_A_CONTENDER = 7 << 30


class Process:
    """Calls functions in a process of its own, so that a crash or a hang costs only its results."""

    def __init__(self) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pid = self._pool.submit(os.getpid)
        self.submit = self._pool.submit

    def close(self) -> None:
        with contextlib.suppress(Exception):
            os.kill(self._pid.result(), signal.SIGKILL)
        self._pool.shutdown()


def conformance(seconds: float) -> dict[str, Any]:
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    command += ["tests/kernels/test_conformance.py", "tests/kernels/test_cuda.py"]
    command += ["-k", "not pallas and not native"]
    if importlib.util.find_spec("xdist"):
        command += ["-n", str(min(os.cpu_count() or 1, 12))]
    try:
        run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired as late:
        return {"passed": False, "report": f"{(late.stdout or b'').decode()}\nIt ran out of time."}
    passed, lines = run.returncode == 0, (run.stdout + run.stderr).strip()
    return {"passed": passed, "report": run.stdout.splitlines()[-1] if passed else lines}


def race(names: list[str], setup: Setup, only: str, deadline: float) -> list[dict[str, Any]]:
    """These contenders compile at the same time, and are then timed one at a time."""
    processes, results = {name: Process() for name in names}, []

    def collect(name: str, future: Future[Any], by: float) -> None:
        try:
            results.extend(future.result(max(by - time.monotonic(), 0)))
        except Exception:
            results.append({"contender": name, "error": traceback.format_exc()})
            processes.pop(name).close()

    timing_begins = deadline - min(5 * len(names), (deadline - time.monotonic()) / 3)
    arguments = (setup, only, timing_begins - time.monotonic())
    warming = {name: p.submit(worker.warm_up, name, *arguments) for name, p in processes.items()}
    for name, future in warming.items():
        collect(name, future, timing_begins)
    for name, process in list(processes.items()):
        collect(name, process.submit(worker.measure), deadline)
        process.close()
    return results


def main() -> int:
    parts = ["conformance", *CONTENDERS]
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--only", default="", metavar="TEXT", help="time the works with this name")
    parser.add_argument("--out", type=Path, default=Path("gpu-results.json"), metavar="FILE")
    parser.add_argument("--seconds", type=float, default=460, help="give up on what is left then")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    began, wanted = time.monotonic(), args.parts or parts
    with contextlib.closing(Process()) as process:
        machine, setup = process.submit(worker.describe).result()
    data: dict[str, Any] = {"machine": machine, "dtype": setup.dtype, "tiny_shapes": setup.small}
    data["results"] = []

    def save() -> None:
        data["seconds"] = round(time.monotonic() - began)
        args.out.write_text(json.dumps(data, indent=1) + "\n")

    save()
    if "conformance" in wanted:
        data["conformance"] = conformance(args.seconds / 2)
        print(data["conformance"]["report"], flush=True)
        save()
    names = [name for name in CONTENDERS if name in wanted]
    room = (machine["memory_bytes"] or 2**40) // _BYTES_FOR_A_CONTENDER
    at_once = max(min(room, machine["cores"]), 1)
    for first in range(0, len(names), at_once):
        group = names[first : first + at_once]
        data["results"] += race(group, setup, args.only, began + args.seconds)
        save()
    print(report.of(data), f"The results are in {args.out}.", sep="\n\n")
    failed = any("error" in result for result in data["results"])
    return int(failed or not data.get("conformance", {"passed": True})["passed"])


if __name__ == "__main__":
    sys.exit(main())
