"""Reorders a cache when beams change places."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from flax_cached_attn.cache.entry import Cache, Entry, map_entries
from flax_cached_attn.cache.operations import cache_lengths
from flax_cached_attn.cache.storage import overwrite, slots_of

# Slots moved at a time.
_BLOCK = 16


def follow_parents(cache: Cache, parents: Array, shared: Array, generated: Array) -> Any:
    """Makes each row its parent's. Beams share their prompt, so only later slots are moved."""

    def move_block(number: Array, cache: Cache) -> Any:
        offsets = shared + number * _BLOCK
        counts = jnp.clip(cache_lengths(cache) - offsets, 0, _BLOCK)
        slots = offsets[:, None] + jnp.arange(_BLOCK, dtype=jnp.int32)[None]

        def move(path: str, entry: Entry) -> Entry:
            if entry.kind != "linear":
                return entry
            return overwrite(entry, slots_of(entry, parents, slots), offsets, counts)

        return map_entries(move, cache)

    def move_ring(path: str, entry: Entry) -> Entry:
        if entry.window is None:
            return entry
        return entry.map_slots(lambda leaf: jnp.take(leaf, parents, entry.marker.ndim, mode="clip"))

    cache = lax.fori_loop(jnp.int32(0), (generated + _BLOCK - 1) // _BLOCK, move_block, cache)
    return map_entries(move_ring, cache)
