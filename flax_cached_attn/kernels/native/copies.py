"""The C++ copies into and out of large arrays, as JAX functions."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int, Shaped


def write(
    buffer: Shaped[Array, "..."],
    tokens: Shaped[Array, "batch time ..."],
    offsets: Int[Array, " batch"],
    lengths: Int[Array, " batch"],
    layer: Int[Array, ""] | None = None,
) -> Shaped[Array, "..."]:
    """Writes in place into `[*layers, batch, capacity, ...]`. `layer` counts through `layers`."""
    output = jax.ShapeDtypeStruct(buffer.shape, buffer.dtype)
    return jax.ffi.ffi_call("fca_write", output, input_output_aliases={0: 0})(
        buffer, tokens, offsets, lengths, np.int32(0) if layer is None else layer
    )


def zeros(types: Sequence[Any]) -> Sequence[Array]:
    """Arrays of these shapes and dtypes. On Linux, a page takes memory only once it is written."""
    return jax.ffi.ffi_call("fca_zeros", [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types])()


def take(table: Shaped[Array, "rows *rest"], ids: Int[Array, "*ids"]) -> Array:
    output = jax.ShapeDtypeStruct((ids.size, *table.shape[1:]), table.dtype)
    rows = jax.ffi.ffi_call("fca_take", output)(table, ids.ravel())
    return rows.reshape(ids.shape + table.shape[1:])
