"""Copies into and out of large arrays, at a cost that follows what is copied.

On a CPU, XLA in older JAX converts a whole bfloat16 array to float32 in order to index it. The
native forms avoid that, and so does moving such floats as integers.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, Shaped

from flax_cached_attn.kernels import native
from flax_cached_attn.kernels.call import SHORT_CHUNK
from flax_cached_attn.kernels.gradients import differentiated_as
from flax_cached_attn.kernels.lowering import Target, by_target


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
    plain = functools.partial(_write, wrap=wrap)
    is_native, is_converted = native.is_allowed(backend), _is_converted(buffer)

    def choose(target: Target) -> Callable[..., Array]:
        if target.is_one_cpu and is_native:
            return native.write
        if target.platform == "cpu" and is_converted:
            return _write_as_integers
        # A GPU's compiler copies the cache in order to read a block of it and write it back.
        return jax.vmap(_write_by_slots) if target.platform == "cuda" else plain

    kernel = differentiated_as(plain, functools.partial(by_target, choose))
    return kernel(buffer, tokens, offsets, lengths)


def take(
    table: Shaped[Array, "rows *rest"], ids: Int[Array, "*ids"], backend: str = "auto"
) -> Array:
    """`table[ids]`, with the ids clamped to the table."""
    if not native.is_allowed(backend) or not table.size:
        return _take(table, ids)
    kernel = differentiated_as(_take, functools.partial(by_target, _choose_take))
    return kernel(table, ids.astype(jnp.int32))


def slots_on_a_cpu(buffer: Array, start: Int[Array, ""], size: int) -> Array:
    """`buffer[:, start : start + size]`, inside a loop."""
    if not _is_converted(buffer):
        return lax.dynamic_slice_in_dim(buffer, start, size, axis=1)
    # Tied to `start`, or the view as integers is moved out of the loop and becomes a copy.
    buffer, start = lax.optimization_barrier((buffer, start))
    return lax.dynamic_slice_in_dim(_bits(buffer), start, size, axis=1).view(buffer.dtype)


def _choose_take(target: Target) -> Callable[..., Array]:
    return native.take if target.is_one_cpu else _take


def _take(table: Array, ids: Array) -> Array:
    return jnp.take(table, ids, axis=0, mode="clip")


def _write(buffer: Array, tokens: Array, offsets: Array, lengths: Array, *, wrap: bool) -> Array:
    def by_blocks(buffer: Array, tokens: Array, offset: Array, length: Array) -> Array:
        for start, real, moved in _blocks(len(buffer), tokens, offset, length, wrap):
            block = jnp.where(real, moved, lax.dynamic_slice_in_dim(buffer, start, len(moved)))
            buffer = lax.dynamic_update_slice_in_dim(buffer, block, start, axis=0)
        return buffer

    if buffer.shape[0] == 1:
        return by_blocks(buffer[0], tokens[0], offsets[0], lengths[0])[None]
    # Reading a few slots of every row makes the TPU compiler transpose the whole cache, so a
    # short chunk is written without.
    one_row = _write_by_slots if tokens.shape[1] <= SHORT_CHUNK else by_blocks
    return jax.vmap(one_row)(buffer, tokens, offsets, lengths)


def _write_by_slots(buffer: Array, tokens: Array, offset: Array, length: Array) -> Array:
    capacity, source = len(buffer), jnp.arange(len(tokens), dtype=jnp.int32)
    survives = (source < length) & (source >= length - capacity)
    slots = jnp.where(survives, (offset + source) % capacity, capacity + source)
    return buffer.at[slots].set(tokens, mode="drop", unique_indices=True)


def _blocks(
    capacity: int, tokens: Array, offset: Array, length: Array, wrap: bool
) -> list[tuple[Array, Array, Array]]:
    """The updates of one row: the first slot of each, which slots change, and to what.

    A padded chunk may reach past the end though its real tokens fit. An update would then be moved
    back onto older tokens, so it is moved here, and what is not ours is kept.
    """
    width = min(len(tokens), capacity)
    first = jnp.maximum(length - capacity, 0)  # earlier tokens would only be overwritten
    slot = (offset + first) % capacity if wrap else offset
    blocks = []
    for origin in (slot, slot - capacity) if wrap and width > 1 else (slot,):
        start = jnp.clip(origin, 0, capacity - width)
        source = jnp.arange(width, dtype=jnp.int32) + (start - origin + first)
        real = ((source >= first) & (source < length)).reshape(-1, *[1] * (tokens.ndim - 1))
        blocks.append((start, real, tokens if len(tokens) == 1 else _take(tokens, source)))
    return blocks


def _write_as_integers(buffer: Array, tokens: Array, offsets: Array, lengths: Array) -> Array:
    """Token by token, because such an update is in place only if it reads nothing of `buffer`."""

    def one_row(row: Array, buffer: Array) -> Array:
        def one_token(t: Array, buffer: Array) -> Array:
            corner = [
                row,
                (offsets[row] + t) % buffer.shape[1],
                *[jnp.int32(0)] * (buffer.ndim - 2),
            ]
            token = _bits(tokens[row, t][None, None])
            return lax.dynamic_update_slice(_bits(buffer), token, corner).view(buffer.dtype)

        return lax.fori_loop(jnp.int32(0), lengths[row], one_token, buffer)

    return lax.fori_loop(jnp.int32(0), jnp.int32(buffer.shape[0]), one_row, buffer)


def _is_converted(array: Array) -> bool:
    narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
    return narrow and array.dtype != jnp.float16 and jax.__version_info__ < (0, 12, 1)


def _bits(array: Array) -> Array:
    return array.view(f"uint{8 * array.dtype.itemsize}")
