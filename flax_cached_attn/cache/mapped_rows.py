"""The entries of layers that a model maps over its rows, as with `nn.vmap` around a block.

Such a layer sees no batch axis, and the transform stacks its entry once for each row. That stack
differs from an entry with a batch axis only in its marker, so generation holds it as such an entry.
"""

from collections.abc import Collection

import jax.numpy as jnp

from flax_cached_attn.cache.entry import Cache, Entry
from flax_cached_attn.cache.leaves import entries, map_entries


def paths_in(cache: Cache, batch: int) -> frozenset[str]:
    """The layers that have no batch axis, and whose innermost stack has `batch` entries."""
    found = entries(cache).items()
    return frozenset(p for p, x in found if not x.batch and x.marker.shape[-1:] == (batch,))


def as_batch(cache: Cache, paths: Collection[str]) -> Cache:
    """The cache as generation holds it."""

    def held(path: str, entry: Entry) -> Entry:
        if path not in paths:
            return entry
        return entry.replace(marker=jnp.zeros(entry.marker.shape[:-1], jnp.int8))

    return map_entries(held, cache) if paths else cache


def as_stack(cache: Cache, paths: Collection[str]) -> Cache:
    """The cache as the model has it."""

    def stacked(path: str, entry: Entry) -> Entry:
        if path not in paths:
            return entry
        return entry.replace(marker=jnp.zeros(entry.index.shape, jnp.int8))

    return map_entries(stacked, cache) if paths else cache
