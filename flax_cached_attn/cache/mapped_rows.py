"""The entries of layers that a model maps over its rows, as with `nn.vmap` around a block.

Such a layer sees no batch axis, and the transform stacks its entry once for each row. That stack
differs from an entry with a batch axis only in its marker, so generation holds it as such an entry.
"""

from collections.abc import Callable, Collection

import jax.numpy as jnp

from flax_cached_attn.cache.entry import Cache, Entry
from flax_cached_attn.cache.leaves import entries, map_entries


def paths_in(cache: Cache, batch: int) -> frozenset[str]:
    """The layers that have no batch axis, and whose innermost stack has `batch` entries."""
    found = entries(cache).items()
    return frozenset(p for p, x in found if not x.batch and x.marker.shape[-1:] == (batch,))


def as_batch(cache: Cache, paths: Collection[str]) -> Cache:
    """The cache as generation holds it."""
    return _with_markers(cache, paths, lambda entry: entry.marker.shape[:-1])


def as_stack(cache: Cache, paths: Collection[str]) -> Cache:
    """The cache as the model has it."""
    return _with_markers(cache, paths, lambda entry: entry.index.shape)


def _with_markers(
    cache: Cache, paths: Collection[str], shape_for: Callable[[Entry], tuple[int, ...]]
) -> Cache:
    def marked(path: str, entry: Entry) -> Entry:
        if path not in paths:
            return entry
        return entry.replace(marker=jnp.zeros(shape_for(entry), jnp.int8))

    return map_entries(marked, cache) if paths else cache
