"""Reorders a cache when beams change places."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from flax_cached_attn.cache.entry import Cache, Entry, OwnState
from flax_cached_attn.cache.forked import Forked
from flax_cached_attn.cache.leaves import entries, map_entries
from flax_cached_attn.cache.operations import cache_lengths
from flax_cached_attn.cache.storage import overwrite, slots_of

# Slots moved at a time.
_BLOCK = 32


def follow_parents(
    cache: Cache,
    parents: Int[Array, " rows"],
    shared: Int[Array, " rows"],
    generated: Int[Array, ""],
    backend: str,
) -> Any:
    """Makes each row its parent's.

    Beams share their prompt and their source, so only later slots are moved, and no static keys.
    Recurrent state is moved whole.
    """

    def move_state(path: str, entry: Entry) -> Entry:
        return entry.select(parents) if isinstance(entry, OwnState) else entry

    def move_block(number: Array, cache: Cache) -> Any:
        def move(path: str, entry: Any) -> Entry:
            if not entry.holds_keys:
                return entry
            # A ring holds only its latest tokens, and no slot may be moved twice.
            done = jnp.maximum(generated - entry.capacity, 0) + number * _BLOCK
            offsets = done + (jnp.zeros_like(shared) if isinstance(entry, Forked) else shared)
            size = min(_BLOCK, entry.capacity)
            counts = jnp.clip(cache_lengths(cache) - shared - done, 0, size)
            slots = (offsets[:, None] + jnp.arange(size, dtype=jnp.int32)[None]) % entry.capacity
            # Fused with the write, the read would need a copy of the whole cache.
            moved = lax.optimization_barrier(slots_of(entry, parents, slots, backend))
            return overwrite(entry, moved, offsets, counts, backend)

        return map_entries(move, cache)

    capacity = max((e.capacity for e in entries(cache).values() if e.holds_keys), default=0)
    blocks = (jnp.minimum(generated, capacity) + _BLOCK - 1) // _BLOCK
    return lax.fori_loop(jnp.int32(0), blocks, move_block, map_entries(move_state, cache))
