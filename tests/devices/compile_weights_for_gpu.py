"""Compiles a user's model for a T4 and an H100, and looks for copies of its weights.

It needs what `compile_for_gpu.py` does.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flax_cached_attn as fca
from benchmarks import llamas
from tests.devices import hlo
from tests.devices.compile_for_gpu import CONFIG, as_if_the_gpu_were_here, compiled  # noqa: F401


@pytest.mark.parametrize(("gpu", "weights"), [("T4", "exact"), ("H100", "int8"), ("H100", "exact")])
def test_generation_writes_no_converted_or_sliced_copy_of_a_matrix(gpu, weights):
    model = llamas.UserLlama(CONFIG, jnp.dtype("bfloat16"), True)
    variables = llamas.weight_shapes(model)
    if weights == "int8":
        variables = jax.eval_shape(lambda exact: fca.quantize(exact, "int8"), variables)
    generate = jax.jit(lambda variables, prompt: fca.generate(model, variables, prompt, 9).tokens)
    program = compiled((gpu,), generate, variables, np.zeros((1, 4), np.int32))

    matrix = CONFIG.features**2
    large = [
        kernel
        for kernel in hlo.kernels(hlo.parse(program.as_text()))
        # cuBLAS's workspace is one axis of bytes.
        if any(math.prod(shape) >= matrix and len(shape) > 1 for _, shape in kernel.results)
    ]
    assert not large
