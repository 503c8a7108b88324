"""The functions that run in a contender's process, which keeps its works between them."""

import importlib.metadata
import os
import platform
import statistics
import time
import traceback
from collections.abc import Callable
from typing import Any

import jax

from benchmarks.gpu.contenders import CONTENDERS, Setup

_PACKAGES = ("jax", "flax", "torch", "transformers", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13")
_ready: list[tuple[dict[str, Any], float, Callable[[], Any]]] = []


def describe() -> tuple[dict[str, Any], Setup]:
    device = jax.devices()[0]
    installed = {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}
    machine = {
        "device": device.device_kind,
        "memory_bytes": (device.memory_stats() or {}).get("bytes_limit"),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
    }
    return machine | {n: installed[n] for n in _PACKAGES if n in installed}, Setup.here()


def warm_up(contender: str, setup: Setup, only: str, seconds: float) -> list[dict[str, Any]]:
    """Compiles each work whose name holds `only`. Returns the results of those that failed."""
    failed, began, longest = [], time.monotonic(), 0.0
    for work in CONTENDERS[contender](setup):
        if only not in work.name:
            continue
        result = {"contender": contender, "work": work.name, "unit": work.unit}
        if time.monotonic() - began + 1.5 * longest > seconds:
            failed.append(result | {"error": "There was no time left to compile it."})
            continue
        try:
            run = work.prepare()
            result["first_call_seconds"] = round(_seconds(run), 1)
            longest = max(longest, result["first_call_seconds"])
            _seconds(run)  # torch records its CUDA graphs in a second call
            _ready.append((result, work.amount, run))
        except Exception as error:
            if "cannot serve this call" in str(error):
                failed.append(result | {"skipped": str(error)})
            else:
                failed.append(result | {"error": traceback.format_exc()})
    return failed


def measure() -> list[dict[str, Any]]:
    """The median rate of each work over 3 to 25 calls, with the lowest and the highest."""
    results = []
    for result, amount, run in _ready:
        _seconds(run)  # the GPU has been idle, or another process's
        times = [_seconds(run) for _ in range(3)]
        while sum(times) < 0.5 and len(times) < 25:
            times.append(_seconds(run))
        picks = {"rate": statistics.median, "lowest": max, "highest": min}
        results.append(result | {k: float(f"{amount / f(times):.4g}") for k, f in picks.items()})
    return results


def _seconds(run: Callable[[], Any]) -> float:
    began = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - began
