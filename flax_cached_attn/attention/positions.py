"""What a `Positions` layer does: absolute positions that follow the cache."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

from flax_cached_attn.attention import segments, stand_ins
from flax_cached_attn.attention.layer_cache import LayerCache, Mode, call_lengths
from flax_cached_attn.cache import counters
from flax_cached_attn.cache.entry import Counter
from flax_cached_attn.core.checks import count, is_traced


def token_shape(x: Shaped[Array, "..."]) -> tuple[int, ...]:
    """The `[*batch, time]` of token ids, or of float features with one more axis."""
    if jnp.ndim(x) == 0:
        raise ValueError("`Positions` takes `[batch, time]` ids or features, got a scalar.")
    has_features = jnp.ndim(x) > 1 and jnp.issubdtype(x.dtype, jnp.inexact)
    return x.shape[:-1] if has_features else x.shape


def positions_of(
    cache: LayerCache,
    shape: tuple[int, ...],
    limit: int | None,
    mode: Mode,
    lengths: Any,
    segment_ids: Any,
) -> Int[Array, "*batch time"]:
    """The positions of a call's tokens, which have this shape. The cache counts them in."""
    batch, time = shape[:-1], shape[-1]
    limit = None if limit is None else count("limit", limit)
    cached = cache.is_used(mode, time)
    segment_ids = segments.checked(segment_ids, shape, cached)
    entry = cache.read(Counter, batch, time, size=limit) if cached else None
    if cached:
        cache.require_entry(entry, mode)
    else:
        cache.audit_uncached(mode, time)
    lengths = call_lengths(entry, lengths, batch, time)
    before = Counter.empty(batch, size=limit) if entry is None else entry

    steps = jnp.arange(time, dtype=jnp.int32).reshape((1,) * len(batch) + (-1,))
    if cached and cache.flags.stand_ins:
        return stand_ins.POSITIONS.bind(before.index[..., None] + steps)
    real = steps < lengths[..., None]
    if segment_ids is None:
        positions, needed = before.index[..., None] + steps, lengths
    else:
        positions = segments.positions(segment_ids)
        needed = jnp.where(real, positions + 1, 0).max(-1)
    # A new entry is traced under `jit`, but it is known to be empty.
    if entry is None and not is_traced(needed) and needed.max(initial=0) > (limit or time):
        raise counters.overflow(before, needed, cache.path)
    counters.check_room(before, needed, cache.path)
    after = counters.advance(before, jnp.asarray(needed), time)
    if cached:
        cache.write(before if cache.only_allocates else after)

    if limit is None:
        return positions
    # Padding may run past the table, and must still look something up.
    return jnp.where((after.fault != 0)[..., None] & real, limit, jnp.minimum(positions, limit - 1))
