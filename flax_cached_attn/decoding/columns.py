"""Reads and writes a run of columns that begins at another place in each row."""

import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped


def read_columns(
    array: Shaped[Array, "batch width *rest"], first: Int[Array, " batch"], count: int
) -> Shaped[Array, "batch count *rest"]:
    """Columns past the end repeat the last."""
    columns = first[:, None] + jnp.arange(count, dtype=jnp.int32)[None]
    columns = columns.reshape(columns.shape + (1,) * (array.ndim - 2))
    return jnp.take_along_axis(array, columns, axis=1, mode="clip")


def write_columns(
    array: Shaped[Array, "batch width *rest"],
    first: Int[Array, " batch"],
    new: Shaped[Array, "batch count *rest"],
) -> Shaped[Array, "batch width *rest"]:
    """Columns past the end are dropped."""
    columns = first[:, None] + jnp.arange(new.shape[1], dtype=jnp.int32)[None]
    return jnp.asarray(array).at[jnp.arange(len(array))[:, None], columns].set(new, mode="drop")
