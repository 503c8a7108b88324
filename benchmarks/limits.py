"""The machine's own limits, as contenders, so that they are measured beside the work."""

import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import Row, on_cpu, race
from flax_cached_attn.kernels import native

BYTES = 1 << 30
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _probe() -> tuple[ctypes.CDLL, int] | None:
    if not on_cpu() or not shutil.which("cc"):
        return None
    width = {"avx512": 64, "avx2": 32}.get(native.status().instruction_set, 16)
    with tempfile.TemporaryDirectory() as folder:
        flags = [
            "-O3",
            "-march=native",
            "-ffp-contract=fast",
            "-shared",
            "-fPIC",
            f"-DBYTES={width}",
        ]
        library = f"{folder}/limits.so"
        subprocess.run(["cc", *flags, Path(__file__).with_suffix(".c"), "-o", library], check=True)
        return ctypes.CDLL(library), width


def _on_every_core(task: Callable[[int], Any]) -> None:
    with ThreadPoolExecutor(_CORES) as pool:
        list(pool.map(task, range(_CORES)))


def reader() -> Callable[[], Any]:
    """Reads `BYTES` of memory."""
    if _probe() is None:
        return functools.partial(jax.jit(jnp.sum), jnp.ones(BYTES // 4))
    data, share = np.ones(BYTES + 64, np.uint8), BYTES // _CORES // 256 * 256

    def read(core: int) -> None:
        start = data.ctypes.data + -data.ctypes.data % 64 + core * share
        _probe()[0].read_all(ctypes.c_void_p(start), ctypes.c_long(share))

    return functools.partial(_on_every_core, read)


def suite() -> Iterator[Row]:
    if _probe() is None:
        square = jnp.ones((4096, 4096), jnp.float32 if on_cpu() else jnp.bfloat16)
        operations, compute = 2 * 4096**3, functools.partial(jax.jit(jnp.dot), square, square)
    else:
        (library, width), rounds = _probe(), 30_000_000
        operations = _CORES * rounds * 6 * width
        compute = functools.partial(
            _on_every_core, lambda _: library.multiply_add(ctypes.c_long(rounds))
        )
    timings = race({"read": reader(), "compute": compute}, rounds=9)
    yield Row(work="Memory bandwidth", ours=f"{BYTES / timings['read'].seconds / 1e9:.1f} GB/s")
    yield Row(
        work="Arithmetic", ours=f"{operations / timings['compute'].seconds / 1e9:.0f} GFLOP/s"
    )
