"""Runs the CUDA kernel on a CPU, through `emulated_gpu.h`."""

import ctypes
import dataclasses
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from flax_cached_attn.kernels import cuda
from flax_cached_attn.kernels.cuda.plan import Plan

_ATTEND = """
extern "C" void run(int blocks, Query* query, Stored* keys, Stored* values, float* key_scales,
                    float* value_scales, int* offsets, int* lengths, Query* output) {
  std::vector<Partial> partials(BATCH * TIME * HEADS * SPLITS);
  std::memset(partials.data(), 0xFF, partials.size() * sizeof(Partial));
  void* to = SPLITS == 1 ? static_cast<void*>(output) : partials.data();
  emulate(blocks, THREADS, SHARED_BYTES,
          [&] { attend(query, keys, values, key_scales, value_scales, offsets, lengths, to); });
  if (SPLITS > 1) emulate(BATCH * TIME * HEADS, VALUE_DIM, 0, [&] { merge(&partials[0], output); });
}
"""


def why_not(call):
    if sys.platform != "linux" or not shutil.which("c++"):
        return "the emulation needs Linux and a C++ compiler"
    return cuda.BACKEND.why_not(call)


def _built(plan, entry):
    source = plan.source(Path(__file__).with_name("emulated_gpu.h").read_text()) + entry
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-std=c++17", "-Og", "-w", "-fno-strict-aliasing", "-shared", "-fPIC"]
        command = ["c++", *flags, "-xc++", "-", "-o", f"{folder}/kernel.so"]
        subprocess.run(command, input=source.encode(), check=True)
        return ctypes.CDLL(f"{folder}/kernel.so")


def _pointers(*arrays):
    return [x if x is None else ctypes.c_void_p(x.ctypes.data) for x in arrays]


def attend(call, plan=None):
    plan = plan or Plan.of(dataclasses.replace(call, precision="highest"), multiprocessors=132)
    output = np.full(call.output_shape, np.nan, call.query.dtype)
    arrays = [call.query, call.key.data, call.value.data, call.key.scale, call.value.scale]
    arrays += [call.offsets.copy(), call.lengths.copy(), output]
    _built(plan, _ATTEND).run(plan.blocks, *_pointers(*arrays))
    return output
