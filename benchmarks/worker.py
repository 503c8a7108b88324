"""Runs cases of one part in this process, and appends a line of JSON to a file for each."""

import dataclasses
import datetime
import importlib
import importlib.metadata
import json
import platform
import re
import subprocess
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import jax

from benchmarks.harness import Report, cores
from flax_cached_attn.kernels import native

_PACKAGES = ("jax", "flax", "torch", "transformers", "ctranslate2", "llguidance")
_PACKAGES += ("onnxruntime-genai", "openvino-genai")


def describe() -> dict[str, Any]:
    """The hardware and the software, which are kept with every case, as cases can be run singly."""
    cpuinfo = Path("/proc/cpuinfo")
    found = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    installed = {d.name: d.version for d in importlib.metadata.distributions()}
    git = ["git", "-C", str(Path(__file__).parent), "rev-parse", "--short", "HEAD"]
    status = native.status()
    return {
        "processor": found[1] if found else platform.machine(),
        "cores": cores(),
        "device": jax.devices()[0].device_kind,
        "native_kernels": status.instruction_set if status.automatic else None,
        "commit": subprocess.run(git, capture_output=True, text=True).stdout.strip() or None,
        "python": platform.python_version(),
    } | {name: installed[name] for name in _PACKAGES if name in installed}


def main(out: str, part: str, *names: str) -> None:
    cases = {c.__name__: c for c in importlib.import_module(f"benchmarks.cases.{part}").CASES}
    if unknown := set(names) - cases.keys():
        sys.exit(f"`{part}` has no case {', '.join(sorted(unknown))}. It has {', '.join(cases)}.")
    setting = describe()
    for name in names or cases:
        report, began = Report(), time.monotonic()
        try:
            cases[name](report)
        except Exception:
            report.errors.append(traceback.format_exc())
        result = {
            "setting": setting,
            "ended": f"{datetime.datetime.now(datetime.UTC):%Y-%m-%dT%H:%MZ}",
            "seconds": round(time.monotonic() - began),
        }
        with open(out, "a", encoding="utf-8") as file:
            print(json.dumps({f"{part}.{name}": result | dataclasses.asdict(report)}), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
