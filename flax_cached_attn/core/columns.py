"""Reads and writes a run of columns that begins at another place in each row."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Shaped

from flax_cached_attn.core.checks import is_traced


def read_columns(
    array: Shaped[Any, "batch width *rest"], first: Int[Any, " batch"], count: int
) -> Shaped[Any, "batch count *rest"]:
    """Columns past the end repeat the last. NumPy arrays give a NumPy array."""
    xp = np if isinstance(array, np.ndarray) and isinstance(first, np.ndarray) else jnp
    columns = first[:, None] + xp.arange(count, dtype=np.int32)[None]
    if xp is np:
        return array[np.arange(len(array))[:, None], columns.clip(0, array.shape[1] - 1)]
    columns = columns.reshape(columns.shape + (1,) * (array.ndim - 2))
    return jnp.take_along_axis(array, columns, axis=1, mode="clip")


def write_columns(
    array: Shaped[Array, "batch width *rest"],
    first: Int[Array, " batch"],
    new: Shaped[Array, "batch count *rest"],
) -> Shaped[Array, "batch width *rest"]:
    """Columns past the end are dropped."""
    if new.shape == (1, 1):  # For a GPU, XLA turns a scatter to one place into three kernels.
        is_new = jnp.arange(array.shape[1], dtype=jnp.int32)[None] == first[:, None]
        return jnp.where(is_new, new.astype(array.dtype), array)
    columns = first[:, None] + jnp.arange(new.shape[1], dtype=jnp.int32)[None]
    return jnp.asarray(array).at[jnp.arange(len(array))[:, None], columns].set(new, mode="drop")


def with_width(array: Shaped[Any, "batch old *rest"], width: int, padding: Any = 0) -> Any:
    """Cuts the second axis, or pads it."""
    if array.shape[1] >= width:
        return array if array.shape[1] == width else array[:, :width]
    if isinstance(array, np.ndarray) and not is_traced(padding):
        # For the small arrays of a warm call, this is quicker than `np.pad`.
        wider = np.full((len(array), width, *array.shape[2:]), padding, array.dtype)
        wider[:, : array.shape[1]] = array
        return wider
    widths = [(0, 0), (0, width - array.shape[1]), *[(0, 0)] * (array.ndim - 2)]
    return jnp.pad(array, widths, constant_values=padding)


def first_columns(
    array: Shaped[Any, "batch width *rest"], lengths: Int[Any, " batch"], padding: Any = 0
) -> Any:
    """The array with `padding` after each row's first `lengths` columns."""
    xp = np if isinstance(array, np.ndarray) and not is_traced(lengths, padding) else jnp
    real = xp.arange(array.shape[1], dtype=np.int32)[None] < lengths[:, None]
    real = real.reshape(real.shape + (1,) * (array.ndim - 2))
    return xp.where(real, array, xp.asarray(padding, array.dtype))
