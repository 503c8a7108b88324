"""Copies into and out of large arrays, at a cost that follows what is copied.

XLA on a CPU may convert a whole bfloat16 array to float32 in order to index it, so these too have
native forms.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, Shaped

from flax_cached_attn.kernels import native
from flax_cached_attn.kernels.gradients import differentiated_as
from flax_cached_attn.kernels.native.choice import native_or


def write(
    buffer: Shaped[Array, "batch capacity *rest"],
    tokens: Shaped[Array, "batch time *rest"],
    offsets: Int[Array, " batch"],
    lengths: Int[Array, " batch"],
    *,
    wrap: bool,
    backend: str = "auto",
) -> Shaped[Array, "batch capacity *rest"]:
    """Puts token `t < lengths` of each row in slot `offsets + t`, modulo the capacity if `wrap`.

    Without `wrap`, the caller sees to it that the real tokens fit.
    """
    portable = _wrapped if wrap else _in_line
    if backend not in ("auto", "native") or not native.status().automatic:
        return portable(buffer, tokens, offsets, lengths)
    kernel = differentiated_as(portable, lambda *args: native_or(portable, native.write, *args))
    return kernel(buffer, tokens, offsets, lengths)


def take(table: Shaped[Array, "rows *rest"], ids: Int[Array, "*ids"]) -> Array:
    """`table[ids]`, with the ids clamped to the table."""
    if not native.status().automatic or not table.size:
        return _take(table, ids)
    kernel = differentiated_as(_take, lambda *args: native_or(_take, native.take, *args))
    return kernel(table, ids.astype(jnp.int32))


def _take(table: Array, ids: Array) -> Array:
    return jnp.take(table, ids, axis=0, mode="clip")


def _in_line(buffer: Array, tokens: Array, offsets: Array, lengths: Array) -> Array:
    capacity = buffer.shape[1]
    width = min(tokens.shape[1], capacity)

    def one_row(buffer: Array, tokens: Array, offset: Array, length: Array) -> Array:
        # A padded chunk may reach past the end though its real tokens fit. The update would then
        # be moved back onto older tokens, so move it ourselves and keep what is not ours.
        start = jnp.clip(offset, 0, capacity - width)
        source = jnp.arange(width, dtype=jnp.int32) - (offset - start)
        real = ((source >= 0) & (source < length)).reshape(-1, *[1] * (buffer.ndim - 1))
        moved = tokens if tokens.shape[0] == 1 else jnp.take(tokens, source, axis=0, mode="clip")
        block = jnp.where(real, moved, lax.dynamic_slice_in_dim(buffer, start, width))
        return lax.dynamic_update_slice_in_dim(buffer, block, start, axis=0)

    if len(buffer) == 1:
        return one_row(buffer[0], tokens[0], offsets[0], lengths[0])[None]
    return jax.vmap(one_row)(buffer, tokens, offsets, lengths)


def _wrapped(buffer: Array, tokens: Array, offsets: Array, lengths: Array) -> Array:
    capacity = buffer.shape[1]

    def one_row(buffer: Array, tokens: Array, offset: Array, length: Array) -> Array:
        source = jnp.arange(len(tokens), dtype=jnp.int32)
        survives = (source < length) & (source >= length - capacity)
        slots = jnp.where(survives, (offset + source) % capacity, capacity + source)
        return buffer.at[slots].set(tokens, mode="drop", unique_indices=True)

    return jax.vmap(one_row)(buffer, tokens, offsets, lengths)
