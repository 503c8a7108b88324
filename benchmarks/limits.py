"""The machine's own limits, as contenders, so that they are measured beside the work."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import cores, on_cpu, size
from flax_cached_attn.kernels import native

BYTES = size(1 << 30, 1 << 20)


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
    with ThreadPoolExecutor(cores()) as pool:
        list(pool.map(task, range(cores())))


def reader() -> Callable[[], Any]:
    """Reads `BYTES` of memory."""
    if _probe() is None:
        return functools.partial(jax.jit(jnp.sum), jnp.ones(BYTES // 4))
    data, share = np.ones(BYTES + 64, np.uint8), BYTES // cores() // 256 * 256

    def read(core: int) -> None:
        start = data.ctypes.data + -data.ctypes.data % 64 + core * share
        _probe()[0].read_all(ctypes.c_void_p(start), ctypes.c_long(share))

    return functools.partial(_on_every_core, read)


def multiplier() -> tuple[Callable[[], Any], int]:
    """Does arithmetic at the machine's limit; with the number of operations in a call."""
    if _probe() is None:
        side = size(4096, 64)
        square = jnp.ones((side, side), jnp.float32 if on_cpu() else jnp.bfloat16)
        return functools.partial(jax.jit(jnp.dot), square, square), 2 * side**3
    (library, width), rounds = _probe(), size(30_000_000, 1000)

    def multiply(core: int) -> None:
        library.multiply_add(ctypes.c_long(rounds))

    return functools.partial(_on_every_core, multiply), cores() * rounds * 6 * width
