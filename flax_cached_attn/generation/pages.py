"""Copies a row's state out of a cache and back, for the prefix cache.

Linear layers are copied in pages of a fixed number of slots, so that prompts which begin alike
share their pages and one compiled program serves every length. A ring is copied whole.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from flax_cached_attn.cache.entry import Cache, Entry, Ring
from flax_cached_attn.cache.leaves import entries, map_entries
from flax_cached_attn.cache.storage import overwrite, slots_of
from flax_cached_attn.generation.programs import program

PAGE = 64

# By a layer's path: its keys and values, with one row.
Page = dict[str, Any]


@program()
def valid_rows(cache: Cache) -> Bool[Array, " batch"]:
    """The rows with no fault, whose keys and values are all finite.

    No prefix of another row is safe to reuse: within a chunk, a NaN reaches earlier tokens too.
    """
    flags = []
    for entry in entries(cache).values():
        valid = entry.fault == 0
        for stored in entry.stored:
            numbers = stored.data if stored.scale is None else stored.scale
            finite = jnp.isfinite(numbers).all(tuple(range(entry.index.ndim + 1, numbers.ndim)))
            slots = jax.lax.broadcasted_iota(jnp.int32, finite.shape, entry.index.ndim)
            valid &= (finite | (slots >= entry.index[..., None])).all(-1)
        flags.append(valid.reshape(-1, *entry.batch))
    return jnp.concatenate(flags).all(0)


@program(static=(3,))
def take_page(cache: Cache, row: Int[Array, ""], number: Int[Array, ""], backend: str) -> Page:
    slots = number * PAGE + jnp.arange(PAGE, dtype=jnp.int32)
    return {
        path: slots_of(entry, row[None], slots[None], backend)
        for path, entry in entries(cache).items()
        if entry.resizable
    }


@program(static=(4,), donate_argnums=0)
def put_pages(
    cache: Cache,
    pages: list[Page],
    number: Int[Array, ""],
    lengths: Int[Array, " batch"],
    backend: str,
) -> Any:
    """Writes one page to each row, as much of it as lies within the row's first `lengths`."""
    offsets = jnp.full_like(lengths, number * PAGE)
    counts = jnp.clip(lengths - offsets, 0, PAGE)

    def put(path: str, entry: Any) -> Entry:
        if not entry.resizable:
            return entry
        return overwrite(
            entry, _joined([page[path] for page in pages], entry), offsets, counts, backend
        )

    return map_entries(put, cache)


@program()
def take_rings(cache: Cache, row: Int[Array, ""]) -> dict[str, Entry]:
    def one_row(entry: Entry) -> Entry:
        return entry.map_rows(lambda x: jax.lax.dynamic_slice_in_dim(x, row, 1, entry.marker.ndim))

    return {
        path: one_row(entry) for path, entry in entries(cache).items() if isinstance(entry, Ring)
    }


@program(donate_argnums=0, keep_unused=True)
def put_rings_and_lengths(
    cache: Cache, rings: list[dict[str, Entry]], lengths: Int[Array, " batch"]
) -> Any:
    def put(path: str, entry: Entry) -> Entry:
        index = jnp.broadcast_to(lengths, entry.index.shape)
        if isinstance(entry, Ring):
            parts = [(r[path].key, r[path].value, r[path].oldest) for r in rings]
            key, value, oldest = _joined(parts, entry)
            entry = entry.replace(key=key, value=value, oldest=jnp.where(index > 0, oldest, 0))
        return entry.replace(index=index)

    return map_entries(put, cache)


def _joined(rows: list[Any], entry: Entry) -> Any:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, entry.marker.ndim), *rows)
