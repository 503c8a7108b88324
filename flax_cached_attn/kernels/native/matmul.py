"""The C++ matrix products, as JAX functions."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def matmul(
    x: Float[Array, "rows depth"], weights: Float[Array, "_ _"], *, transposed: bool
) -> Float[Array, "rows columns"]:
    output = jax.ShapeDtypeStruct((x.shape[0], weights.shape[0 if transposed else 1]), jnp.float32)
    return jax.ffi.ffi_call("fca_matmul", output)(x, weights, transposed=transposed)
