"""Copies a row's state out of a cache and back, for the prefix cache.

Linear layers are copied in pages of a fixed number of slots, so that prompts which begin alike
share their pages and one compiled program serves every length. A snapshot holds the rest of a row:
its rings and its recurrent state, copied whole.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from flax_cached_attn.cache.entry import OPTIONAL, Cache, Entry
from flax_cached_attn.cache.leaves import entries, map_entries
from flax_cached_attn.cache.storage import overwrite, slots_of
from flax_cached_attn.model.programs import program

PAGE = 64

# By a layer's path: its keys and values, with one row.
Page = dict[str, Any]
# By a layer's path: its `Entry.snapshot`, with one row.
Snapshot = dict[str, dict[str, Any]]


class Summary(NamedTuple):
    """What decides whether and how a row can be reused.

    Attributes:
        valid: Whether it has no fault and no NaN. No part of another row is safe to reuse: within
            a chunk, a NaN reaches earlier tokens too.
        shortest: The fewest tokens to which every layer can cut it back.
        prefix: Where its bidirectional prefix or its last block ends.
    """

    valid: Bool[Array, ""]
    shortest: Int[Array, ""]
    prefix: Int[Array, ""]


def sizes(cache: Cache) -> tuple[int, int]:
    """The bytes of one row's page, and those of its snapshot without the counters."""
    page = snapshot = 0
    for entry in entries(cache).values():
        if entry.resizable:
            page += _nbytes(entry.stored) // entry.batch[0] // entry.capacity * PAGE
        content = list(map(entry.snapshot().get, entry.content_fields))
        snapshot += _nbytes(content) // entry.batch[0]
    return page, snapshot


@program()
def summarize(cache: Cache, row: Int[Array, ""]) -> Summary:
    layers = [_one_row(entry, row) for entry in entries(cache).values()]
    layers = [entry.tracking(*OPTIONAL) for entry in layers]
    # Only the token after a block shows that it has ended there.
    least = [jnp.maximum(x.shortest(), x.prefix + (x.block_id > 0)).max() for x in layers]
    return Summary(
        valid=jnp.stack([entry.is_valid().all() for entry in layers]).all(),
        shortest=jnp.stack(least).max(),
        prefix=jnp.stack([entry.prefix.max() for entry in layers]).max(),
    )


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
def take_snapshot(cache: Cache, row: Int[Array, ""]) -> Snapshot:
    return {path: _one_row(entry, row).snapshot() for path, entry in entries(cache).items()}


@program(donate_argnums=0, keep_unused=True)
def put_snapshots(cache: Cache, snapshots: list[Snapshot], lengths: Int[Array, " batch"]) -> Any:
    """Restores one snapshot to each row and sets its length. A row of length 0 stays as it is."""

    def put(path: str, entry: Entry) -> Entry:
        rows = [snapshot.get(path, {}) for snapshot in snapshots]
        # A snapshot may come from a cache that has had prefixes, though this one has not, or the
        # other way round.
        entry = entry.tracking(*(name for name in OPTIONAL if any(name in row for row in rows)))
        none = dict.fromkeys(entry.tracked, jnp.zeros((*entry.marker.shape, 1), jnp.int32))
        rows = [none | row for row in rows]
        return entry.restored(_joined(rows, entry), jnp.broadcast_to(lengths, entry.index.shape))

    return map_entries(put, cache)


def _one_row(entry: Entry, row: Int[Array, ""]) -> Any:
    return entry.map_rows(lambda x: jax.lax.dynamic_slice_in_dim(x, row, 1, entry.marker.ndim))


def _nbytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def _joined(rows: list[Any], entry: Entry) -> Any:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, entry.marker.ndim), *rows)
