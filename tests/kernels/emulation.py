"""Runs the CUDA kernel on a CPU, through `emulated_gpu.h`."""

import contextlib
import ctypes
import dataclasses
import functools
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from flax_cached_attn.decoding import runner, sizes
from flax_cached_attn.kernels import cuda, lowering
from flax_cached_attn.kernels.cuda import plan, trial
from flax_cached_attn.kernels.cuda.plan import Plan
from flax_cached_attn.kernels.lowering import Target

_ENTRY = """
template <class... Pointers>
static void call(void (*kernel)(Pointers...), void** pointers) {
  std::apply(kernel, std::tuple<Pointers...>{static_cast<Pointers>(*pointers++)...});
}

extern "C" void run(int blocks, int threads, int shared_bytes, void** pointers) {
  emulate(blocks, threads, shared_bytes, [&] { call(attend, pointers); });
}
"""
IS_POSSIBLE = sys.platform == "linux" and platform.machine() == "x86_64" and shutil.which("c++")


def why_not(call):
    if not IS_POSSIBLE:
        return "the emulation needs Linux on x86-64 and a C++ compiler"
    return cuda.BACKEND.why_not(call)


@functools.cache
def _built(source):
    emulated = Path(__file__).with_name("emulated_gpu.h").read_text()
    source = source.replace(plan._read("hardware.cuh"), emulated) + _ENTRY
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-std=c++17", "-Og", "-w", "-fno-strict-aliasing", "-shared", "-fPIC"]
        command = ["c++", *flags, "-xc++", "-", "-o", f"{folder}/kernel.so"]
        subprocess.run(command, input=source.encode(), check=True)
        return ctypes.PyDLL(f"{folder}/kernel.so")  # The GIL keeps two launches apart.


def launch(source, name, output, *arguments, updated=0, blocks, threads, shared_bytes=0):
    """Takes the place of `launch.launch`."""

    def run(*arguments):
        arguments = [np.array(x, order="C") for x in arguments]
        results = [np.full(output.shape, np.nan, output.dtype), *arguments[:updated]]
        addresses = [x.ctypes.data for x in (*arguments, *results)]
        pointers = (ctypes.c_void_p * len(addresses))(*addresses)
        _built(source).run(blocks, threads, shared_bytes, pointers)
        return results

    types = [output, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arguments[:updated])]
    return jax.pure_callback(run, types, *arguments, vmap_method="sequential")


def run(plan, call):
    with mock.patch.object(cuda.launch, "launch", launch):
        return jax.jit(lambda call: cuda.run(plan, call))(call)


def attend(call):
    return run(Plan.of(dataclasses.replace(call, precision="highest"), 132), call)[0]


@dataclasses.dataclass(frozen=True)
class Gpu:
    compute_capability: str
    core_count: int = 108


@contextlib.contextmanager
def a_gpu(launch=launch, capability="8.0", **fields):
    """Programs are lowered as for this GPU, and run on the CPU."""
    target, failure = Target("cuda", True, Gpu(capability), **fields), trial.trials.failure
    replacements = [
        (cuda.launch, "launch", launch),
        (cuda.launch, "library", lambda: None),
        (trial.trials, "failure", lambda both, x, _, limit: failure(both, x, None, limit)),
        (Target, "default", lambda: target),
        (lowering, "_target", lambda platform, module: target),
        (runner, "unrolls_scans", lambda: True),
        (sizes, "on_accelerator", lambda: True),
    ]
    with contextlib.ExitStack() as stack:
        for forget in (jax.clear_caches, trial._failure.cache_clear):
            forget()
            stack.callback(forget)
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        yield
