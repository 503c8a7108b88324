"""Where our matmul is faster than XLA's on this CPU. `native.most_rows` rests on this."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

import flax_cached_attn as fca
from benchmarks import llamas
from benchmarks.harness import Report, on_cpu, size, speedup
from flax_cached_attn.kernels import native

CONFIG = size(dataclasses.replace(llamas.SMOL_135M, layers=8), llamas.TINY)
# The type that the model computes in, that of its weights, and whether its layers are scanned.
MODELS = {
    "float32": (jnp.float32, "float32", False),
    "float32, scanned": (jnp.float32, "float32", True),
    "float32, bfloat16 weights": (jnp.float32, "bfloat16", False),
    "bfloat16": (jnp.bfloat16, "bfloat16", False),
    "float32, int8 weights": (jnp.float32, "int8", False),
}


def _one_pass(model: Any, weights: Any, rows: int, most_rows: float) -> Callable[[], Any]:
    """A whole pass, since a matmul alone would find its weights in the processor's cache."""
    tokens, last = jnp.arange(rows)[None] % CONFIG.vocabulary, jnp.int32([rows - 1])
    jax.clear_caches()  # A matmul that was lowered before has made its choice.
    with mock.patch.object(native, "most_rows", lambda *_: most_rows):
        compiled = jax.jit(fca.accelerate(model.apply)).lower(weights, tokens, last).compile()
    return functools.partial(compiled, weights, tokens, last)


def lead(report: Report) -> None:
    if not on_cpu() or not native.is_allowed("auto"):
        return
    for name, (dtype, stored, scanned) in MODELS.items():
        model = llamas.UserLlama(CONFIG, dtype, scanned, (("decode", False),))
        weights = llamas.random_weights(model, dtype if stored == "int8" else stored)
        weights = fca.quantize(weights, "int8") if stored == "int8" else weights
        for rows in size((8, 64, 256, 512, 1024), (8,)):
            limits = {"Ours": math.inf, "XLA": 0}
            passes = {who: _one_pass(model, weights, rows, most) for who, most in limits.items()}
            ratio = speedup(report.race(passes, rounds=7, seconds=2), "Ours", "XLA")
            report.value("Our matmul's lead over XLA's", name, f"{rows:,} rows", ratio or math.nan)


CASES = (lead,)
