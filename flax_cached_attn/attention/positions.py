"""What a `Positions` layer does: absolute positions that follow the cache."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped

from flax_cached_attn.attention import segments, stand_ins
from flax_cached_attn.attention.layer_cache import LayerCache, Mode
from flax_cached_attn.attention.runs import Run
from flax_cached_attn.cache import counters
from flax_cached_attn.cache.entry import OUT_OF_STEP, Counter, flagged_over_note
from flax_cached_attn.core.checks import count, is_traced, to_host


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
    entry = cache.read(Counter, batch, time, size=limit) if cached else None
    entry = cache.begin(entry, shape, cached, mode, lengths, segment_ids)
    segment_ids = segments.checked(segment_ids, shape, cached)
    run = Run.of(entry, lengths, shape)
    before = Counter.empty(batch, size=limit) if entry is None else entry

    steps = jnp.arange(time, dtype=jnp.int32).reshape((1,) * len(batch) + (-1,))
    if segment_ids is None:
        positions, start, counts = before.index[..., None] + steps, before, run.lengths
        # A new entry is traced under `jit`, but it is known to be empty.
        if entry is None and not is_traced(counts) and limit and counts.max(initial=0) > limit:
            raise counters.overflow(before, counts, cache.path)
        counters.check_room(before, counts, cache.path)
    else:
        positions = segments.positions(run.to_left(segment_ids), before.index)
        start, skipped = counters.before_last_segment(before, positions, run.lengths, cache.path)
        counts = run.lengths - skipped
    after = counters.advance(start, jnp.asarray(counts), time)
    if cached:
        cache.write(before if cache.only_allocates else after)
    if limit is not None:
        failed = after.fault != 0
        if cached and cache.is_direct and not cache.peeks:
            _flag_attention(cache, failed)
        # Padding may run past the table, and must still look something up.
        is_lost = failed[..., None] & run.is_real_on_the_left
        positions = jnp.where(is_lost, limit, jnp.minimum(positions, limit - 1))
    positions = run.back(positions)
    return stand_ins.positions(positions) if cached and cache.flags.marks else positions


def _flag_attention(cache: LayerCache, rows: Bool[Array, "*batch"]) -> None:
    """Positions cannot be NaN, and a lookup may just clamp them. So attention gives the NaN."""

    def change(fault: Int[Array, "*stack_and_batch"]) -> Array:
        if fault.shape[fault.ndim - rows.ndim :] != rows.shape:
            return fault
        new = jnp.broadcast_to(jnp.where(rows, OUT_OF_STEP, 0), fault.shape)
        return flagged_over_note(fault, new)

    if is_traced(rows) or to_host(rows).any():
        cache.change_attention_faults(change)
