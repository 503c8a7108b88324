"""Stores keys and values. Encoding (float or int8) is independent of placement."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from flax_cached_attn.cache.entry import Linear, Ring
from flax_cached_attn.kernels.call import Stored, is_at_most
from flax_cached_attn.kernels.copies import straight_copy, take, write


def allocate(like: Float[Array, "*batch time kv_heads dim"], capacity: int, dtype: Any) -> Stored:
    shape = (*like.shape[:-3], capacity, *like.shape[-2:])
    dtype = jax.dtypes.canonicalize_dtype(like.dtype if dtype is None else dtype)
    # `zeros_like` keeps how the keys are split over devices.
    data = jnp.zeros_like(like, dtype, shape=shape)
    return Stored(data, jnp.zeros_like(data[..., 0], jnp.float32) if dtype == jnp.int8 else None)


def with_finite_values(
    key: Float[Array, "batch time kv_heads key_dim"],
    value: Float[Array, "batch time kv_heads value_dim"],
    dtype: Any = None,
) -> tuple[Array, Array]:
    """Where a key or a value would not be finite in `dtype`, the key gets a NaN and the value 0.

    Whatever attends to it is NaN, where an infinite key could pass unseen as a weight of zero.
    Once it is stale, a weight of zero hides it, so that kernels need not mask the values.
    """
    if dtype == jnp.int8:  # its codes are finite, and its scales carry a NaN
        return key, value
    fine = _fits(value, dtype)
    # One NaN in a key is enough. With no reduction, this joins the kernels on either side of it.
    matched = fine if fine.shape == key.shape else fine.all(-1, keepdims=True)
    return jnp.where(_fits(key, dtype) & matched, key, jnp.nan), jnp.where(fine, value, 0)


def out_of_range(
    key: Float[Array, "batch time kv_heads key_dim"],
    value: Float[Array, "batch time kv_heads value_dim"],
    dtype: Any,
) -> Bool[Array, "batch time"] | None:
    """The tokens that are finite but too large for `dtype`; `None` if none can be."""
    if dtype == jnp.int8 or all(
        float(jnp.finfo(x.dtype).max) <= 1.01 * float(jnp.finfo(dtype).max) for x in (key, value)
    ):
        return None

    def both_fit(dtype: Any) -> Bool[Array, "batch time kv_heads"]:
        return _fits(key, dtype).all(-1) & _fits(value, dtype).all(-1)

    return (both_fit(None) & ~both_fit(dtype)).any(-1)


def _fits(x: Float[Array, "*shape"], dtype: Any) -> Bool[Array, "*shape"]:
    most = min(float(jnp.finfo(x.dtype).max), float(jnp.finfo(dtype or x.dtype).max))
    return jnp.abs(x) <= most


def encode(tokens: Float[Array, "batch time kv_heads dim"], dtype: jnp.dtype) -> Stored:
    """int8 is symmetric, so an element is off by at most 1/254 of its vector's largest."""
    if dtype != jnp.int8:
        return Stored(tokens.astype(dtype))
    exact = lax.stop_gradient(tokens).astype(jnp.float32)
    scale = jnp.abs(exact).max(-1, keepdims=True) / 127
    codes = jnp.round(exact / jnp.where(scale == 0, 1, scale))
    return Stored(codes.astype(jnp.int8), scale[..., 0], tokens - lax.stop_gradient(tokens))


def append(
    entry: Linear | Ring,
    old: Stored,
    tokens: Float[Array, "batch time kv_heads dim"],
    offsets: Int[Array, " batch"],
    lengths: Int[Array, " batch"],
    backend: str,
) -> tuple[Stored, Stored, Int[Array, " batch"]]:
    """Writes each row's first `lengths` tokens after the `entry.offsets` that it holds.

    Returns:
        What the cache now holds; what this call's queries should read; and the position of the
        first query in that.
    """
    new = encode(tokens, old.data.dtype)
    window, time = entry.window, tokens.shape[1]
    put = functools.partial(
        write, offsets=offsets, lengths=lengths, wrap=window is not None, backend=backend
    )
    kept = jax.tree.map(put, old, Stored(new.data, new.scale))
    if window is None or is_at_most(time + window - 1, entry.capacity):
        return kept, Stored(kept.data, kept.scale, new.straight_through), offsets
    # So long a chunk may overwrite keys that its own first queries need.
    copy, offsets = straight_copy(old, new, offsets, lengths, window, backend)
    return kept, Stored(copy.data, copy.scale, new.straight_through), offsets


def slots_of(
    entry: Linear | Ring, rows: Int[Array, " n"], slots: Int[Array, "n width"], backend: str
) -> tuple[Stored, ...]:
    """The keys and values in these slots of these rows, as they are stored."""
    stack, rank = entry.marker.shape, entry.index.ndim
    layers = jnp.arange(math.prod(stack), dtype=jnp.int32).reshape(*stack, 1, 1)
    within = rows[:, None] * entry.capacity + jnp.minimum(slots, entry.capacity - 1)
    ids = layers * (entry.batch[0] * entry.capacity) + within[(None,) * len(stack)]
    return jax.tree.map(
        lambda leaf: take(leaf.reshape(-1, *leaf.shape[rank + 1 :]), ids, backend),
        entry.stored,
    )


def overwrite(
    entry: Linear | Ring,
    stored: tuple[Stored, ...],
    offsets: Int[Array, " batch"],
    lengths: Int[Array, " batch"],
    backend: str,
) -> Linear | Ring:
    """Puts what `slots_of` gave at these positions. The counters stay as they are."""

    def put(buffer: Array, tokens: Array) -> Array:
        # Layers of a stack are written as further rows.
        flat = (x.reshape(-1, *x.shape[entry.index.ndim :]) for x in (buffer, tokens))
        counts = (jnp.broadcast_to(x, entry.index.shape).ravel() for x in (offsets, lengths))
        return write(*flat, *counts, wrap=bool(entry.window), backend=backend).reshape(buffer.shape)

    return entry.with_stored(jax.tree.map(put, entry.stored, stored))
