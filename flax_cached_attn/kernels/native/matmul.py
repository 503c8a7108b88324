"""The C++ matmul, as a JAX function."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


def matmul(
    x: Float[Array, "batch rows depth"],
    weights: Array,
    layer: Int[Array, ""] | None,
    *,
    groups: int,
    columns: int,
    transposed: bool,
    rounded: bool = False,
    narrow: bool = False,
) -> Float[Array, "groups rows columns"]:
    """Multiplies by each matrix of one layer. Runs of `groups / batch` matrices share an input.

    Whatever its shape, `weights` is read as `[layers, groups, depth, columns]`, or with the last
    two swapped if `transposed`.

    `rounded` says that the model multiplies in bfloat16, to which float32 weights are then rounded.
    If `narrow`, `x` may be rounded too: to bfloat16 for float weights, and for int8 weights to
    integers of 16 bits or, if `rounded`, of 8.
    """
    if x.dtype != jnp.bfloat16 or x.shape[2] % 2 or weights.dtype == jnp.int8:
        x = x.astype(jnp.float32)
    output = jax.ShapeDtypeStruct((groups, x.shape[1], columns), jnp.float32)
    options = {"transposed": transposed, "rounded": rounded, "narrow": narrow}
    return jax.ffi.ffi_call("fca_matmul", output)(
        x, weights, np.int32(0) if layer is None else layer, **options
    )


def experts(
    x: Float[Array, "rows depth"],
    weights: Array,
    ids: Int[Array, " rows"],
    *,
    columns: int,
    **options: bool,
) -> Float[Array, "rows columns"]:
    """Each row times the matrix that its id names, or else zeros. It has `matmul`'s options."""
    output = jax.ShapeDtypeStruct((len(x), columns), jnp.float32)
    return jax.ffi.ffi_call("fca_experts", output)(x, weights, ids, **options)
