"""A matrix product that reads its weights as they are stored."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax.linen.dtypes import canonicalize_dtype
from jaxtyping import Array, Float

from flax_cached_attn._sharding import dot_general
from flax_cached_attn.kernels import native
from flax_cached_attn.kernels.gradients import differentiated_as
from flax_cached_attn.kernels.native.choice import native_or


@functools.partial(jax.jit, static_argnames=("transposed", "precision"), inline=True)
def matmul(
    x: Float[Array, "*batch depth"],
    weights: Float[Array, "_ _"],
    *,
    transposed: bool = False,
    precision: Any = None,
) -> Float[Array, "*batch columns"]:
    """`x @ weights` in the dtype of `x`. `weights` is `[columns, depth]` if `transposed`."""
    portable = functools.partial(_portable, transposed=transposed, precision=precision)
    served = (
        native.status().automatic
        and x.dtype in (jnp.float32, jnp.bfloat16)
        and weights.dtype in (jnp.bfloat16, x.dtype)
        and all(size != 0 for size in x.shape)
        and not _has_explicit_axes(x, weights)
    )
    if not served:
        return portable(x, weights)
    fast = functools.partial(native_or, portable, functools.partial(_native, transposed=transposed))
    return differentiated_as(portable, fast)(x, weights)


def stored_dot_general(x: Array, weights: Array, dimensions: Any, precision: Any = None) -> Array:
    """`matmul` as the `dot_general` of a `DenseGeneral` that sums over the last axes of `x`."""
    if _has_explicit_axes(x, weights):
        return dot_general(x, weights.astype(x.dtype), dimensions, precision=precision)
    summed = len(dimensions[0][0])
    batch, depth = x.shape[:-summed], math.prod(weights.shape[:summed])
    product = matmul(x.reshape(*batch, depth), weights.reshape(depth, -1), precision=precision)
    return product.reshape(batch + weights.shape[summed:])


def promote_all_but_kernel(x: Array, kernel: Array, bias: Any, *, dtype: Any) -> list[Any]:
    """As a Flax layer's `promote_dtype`, for a product that converts its weights as it reads."""
    dtype = canonicalize_dtype(x, kernel, bias, dtype=dtype)
    return [jnp.asarray(x, dtype), kernel, None if bias is None else jnp.asarray(bias, dtype)]


def _has_explicit_axes(*arrays: Array) -> bool:
    return any(jax.typeof(array).sharding.mesh.explicit_axes for array in arrays)


def _portable(x: Array, weights: Array, *, transposed: bool, precision: Any) -> Array:
    contracted = (((x.ndim - 1,), (int(transposed),)), ((), ()))
    return dot_general(x, weights.astype(x.dtype), contracted, precision=precision)


def _native(x: Array, weights: Array, *, transposed: bool) -> Array:
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    product = native.matmul(rows, weights, transposed=transposed)
    return product.reshape(*x.shape[:-1], product.shape[1]).astype(x.dtype)
