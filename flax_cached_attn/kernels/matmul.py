"""A matrix product that reads its weights as they are stored."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from flax_cached_attn._sharding import dot_general
from flax_cached_attn.kernels import native
from flax_cached_attn.kernels.call import resolved_precision
from flax_cached_attn.kernels.gradients import differentiated_as
from flax_cached_attn.kernels.lowering import Target, by_target
from flax_cached_attn.kernels.native import matmul as native_matmul
from flax_cached_attn.kernels.sums import summed_product

# By a count of bytes and instructions, not a timing: with more rows, converting the weights wins.
_MOST_SUMMED_ROWS = 40


@functools.partial(jax.jit, static_argnames=("transposed", "precision", "backend"), inline=True)
def matmul(
    x: Float[Array, "*batch depth"],
    weights: Float[Array, "_ _"],
    *,
    transposed: bool = False,
    precision: Any = None,
    backend: str = "auto",
) -> Float[Array, "*batch columns"]:
    """`x @ weights` in the dtype of `x`. `weights` is `[columns, depth]` if `transposed`."""
    precision = resolved_precision(precision)
    portable = functools.partial(_portable, transposed=transposed, precision=precision)
    if (
        x.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16)
        or weights.dtype not in (jnp.bfloat16, jnp.float16, x.dtype)
        or not all(isinstance(size, int) and size for size in x.shape)
        or _has_explicit_axes(x, weights)
    ):
        return portable(x, weights)
    dtype, stored, rows = x.dtype, weights.dtype, math.prod(x.shape[:-1])
    is_native = native.is_allowed(backend) and jnp.float16 not in (dtype, stored)

    def choose(target: Target) -> Callable[..., Array]:
        if target.is_one_cpu and is_native:
            return functools.partial(_by_rows, native_matmul.matmul, transposed)
        if not target.is_before_ampere or rows > _MOST_SUMMED_ROWS:
            return portable
        if target.converts_in_memory(stored, dtype):
            return functools.partial(_by_rows, _by_summing, transposed)
        # XLA would copy the weights of products that share an input into one, at every step.
        return lambda x, weights: portable(*lax.optimization_barrier((x, weights)))

    return differentiated_as(portable, functools.partial(by_target, choose))(x, weights)


def stored_dot_general(
    x: Array, weights: Array, dimensions: Any, precision: Any = None, backend: str = "auto"
) -> Array:
    """`matmul` as the `dot_general` of a `DenseGeneral` that sums over the last axes of `x`."""
    if _has_explicit_axes(x, weights):
        return dot_general(x, weights.astype(x.dtype), dimensions, precision=precision)
    summed = len(dimensions[0][0])
    batch, depth = x.shape[:-summed], math.prod(weights.shape[:summed])
    product = matmul(
        x.reshape(*batch, depth), weights.reshape(depth, -1), precision=precision, backend=backend
    )
    return product.reshape(batch + weights.shape[summed:])


def _has_explicit_axes(*arrays: Array) -> bool:
    return any(jax.typeof(array).sharding.mesh.explicit_axes for array in arrays)


def _portable(x: Array, weights: Array, *, transposed: bool, precision: Any) -> Array:
    contracted = (((x.ndim - 1,), (int(transposed),)), ((), ()))
    return dot_general(x, weights.astype(x.dtype), contracted, precision=precision)


def _by_summing(x: Float[Array, "rows depth"], weights: Array, *, transposed: bool) -> Array:
    if transposed:
        return summed_product(x[None], weights[:, None], axis=2).T
    return summed_product(x.T[:, :, None], weights[:, None], axis=0)


def _by_rows(kernel: Callable[..., Array], transposed: bool, x: Array, weights: Array) -> Array:
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    product = kernel(rows, weights, transposed=transposed)
    return product.reshape(*x.shape[:-1], product.shape[1]).astype(x.dtype)
