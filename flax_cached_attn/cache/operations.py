"""Pure functions on a whole model's `"cache"` collection."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from flax_cached_attn._checks import as_array, count, integers, is_traced, per_row, to_host
from flax_cached_attn._sharding import layout_for
from flax_cached_attn.cache import counters
from flax_cached_attn.cache.entry import BAD_ARGUMENT, Cache, Entry, entries, map_entries
from flax_cached_attn.errors import CacheError


def cache_lengths(cache: Cache) -> Int[Array, "*batch"]:
    """How many tokens each row has been fed. A ring counts those that it has forgotten too.

    Raises:
        CacheError: The cache has an axis from `vmap`, along which the lengths differ. If they are
            traced, such a row gets -1.
    """
    path, entry = next(iter(entries(cache).items()))
    if not entry.marker.ndim:
        return jnp.array(entry.index)  # a copy, so that it outlives the donation of the cache
    # An axis from `vmap` looks like a stack of layers, but those agree, unless one has a fault.
    stack, first = tuple(range(entry.marker.ndim)), entry.index[(0,) * entry.marker.ndim]
    valid = entry.fault == 0
    longest = jnp.where(valid, entry.index, 0).max(stack, keepdims=True)
    differs = (valid & (entry.index != longest)).any(stack)
    if not is_traced(differs) and to_host(differs).any():
        raise CacheError(
            f"The lengths{counters.place(path)} disagree along a leading axis: "
            f"{to_host(entry.index).tolist()}. For a cache that `vmap` returned, call the cache "
            "functions under `vmap` too, as in `jax.vmap(cache_lengths)(cache)`. In an `nn.scan` "
            "stack, every layer must be given the same `lengths`."
        )
    return jnp.where(differs, -1, first)


def with_lengths(cache: Cache, lengths: Any) -> Any:
    """Tells every layer how many of each row's tokens are real in the next `apply`.

    Args:
        cache: The collection.
        lengths: A scalar or `[*batch]`. Rows are padded on the right; 0 leaves a row as it is.
    """
    lengths = integers("lengths", lengths)
    if not is_traced(lengths) and (lengths < 0).any():
        raise ValueError(f"`lengths` cannot be negative; got {lengths.tolist()}.")
    # 0 stands for "not set", which a traced -1 must not turn into.
    pending = jnp.where(lengths < 0, -1, lengths + 1).astype(jnp.int32)

    def change(path: str, entry: Entry) -> Entry:
        spread = jnp.broadcast_to(per_row("lengths", pending, entry.batch), entry.index.shape)
        return entry.replace(pending=jnp.zeros_like(entry.pending) + spread)

    return map_entries(change, cache)


def rewind(cache: Cache, n: Any) -> Any:
    """Drops each row's last `n` tokens, a scalar or `[*batch]`. No key is moved.

    A ring can always go back by its `rewind_slack` from the furthest that it has been.
    """
    n = integers("n", n)
    if not is_traced(n) and (n < 0).any():
        raise ValueError(f"`rewind` drops tokens, so `n` cannot be negative; got {n.tolist()}.")

    def change(path: str, entry: Entry) -> Entry:
        amount = per_row("n", n, entry.batch)
        moved = counters.retreat(entry.replace(key=None, value=None), amount)
        if not is_traced(moved.fault) and (bad := to_host(moved.fault != entry.fault)).any():
            held = to_host(entry.index)[bad][0]
            wanted = np.broadcast_to(amount, bad.shape)[bad][0]
            remedy = (
                f"it holds {held}"
                if wanted > held
                else "its ring has overwritten keys that would be needed; raise `rewind_slack`"
            )
            raise CacheError(
                f"{counters.row_name(entry, bad)} cannot be rewound by {wanted} tokens"
                f"{counters.place(path)}: {remedy}."
            )
        return moved.replace(key=entry.key, value=entry.value)

    return map_entries(change, cache)


def reset(cache: Cache, rows: Any) -> Any:
    """Empties the rows where `rows`, a boolean scalar or `[*batch]`, is set. No key is moved."""
    rows = as_array(rows)
    if rows.dtype != bool:
        raise TypeError(
            f"`rows` must be a boolean mask with one value per row, but its dtype is {rows.dtype}."
        )

    def change(path: str, entry: Entry) -> Entry:
        chosen = jnp.broadcast_to(per_row("rows", rows, entry.batch), entry.index.shape)
        old = {"index": entry.index, "fault": entry.fault, "oldest": entry.oldest}
        return entry.replace(**jax.tree.map(lambda leaf: jnp.where(chosen, 0, leaf), old))

    return map_entries(change, cache)


def select_rows(cache: Cache, rows: Any) -> Any:
    """A cache of the rows with these indices, which may reorder, drop or repeat them."""

    def change(path: str, entry: Entry) -> Entry:
        chosen, exists = _row_numbers(rows, entry)
        axis = entry.marker.ndim
        at = (slice(None),) * axis + (chosen,)
        taken = entry.map_rows(
            lambda x: (
                jnp.asarray(x)
                .at[at]
                .get(mode="clip", out_sharding=layout_for(x, axis, len(chosen)))
            )
        )
        exists = exists.reshape((1,) * axis + (-1,) + (1,) * (len(entry.batch) - 1))
        return taken.replace(fault=jnp.where(exists, taken.fault, BAD_ARGUMENT))

    return map_entries(change, cache)


def insert_rows(cache: Cache, rows: Any, other: Cache) -> Any:
    """Replaces row `rows[i]` with row `i` of `other`, whose capacity may differ.

    A traced index past the last row is skipped, so a fixed-size `other` can be used in part.
    """
    sources = entries(other)
    check_same_layers(entries(cache), sources, "`other` does not fit `cache`")

    def change(path: str, entry: Entry) -> Entry:
        chosen, exists = _row_numbers(rows, entry)
        source = sources[path]
        if source.batch != (len(chosen), *entry.batch[1:]):
            raise ValueError(f"`rows` names {len(chosen)} rows, but `other` has {source.batch}.")
        if not is_traced(chosen) and len(set(chosen.tolist())) < len(chosen):
            raise ValueError(f"`rows` names a row twice: {chosen.tolist()}.")
        if entry.kind == "linear":
            source = _resized(source, entry.capacity, path)
        at = (slice(None),) * entry.marker.ndim + (jnp.where(exists, chosen, entry.batch[0]),)

        def put(old: Array, new: Array) -> Array:
            layout = layout_for(old, entry.marker.ndim, entry.batch[0])
            return jnp.asarray(old).at[at].set(new, mode="drop", out_sharding=layout)

        return entry.map_rows(put, source)

    return map_entries(change, cache)


def resize_cache(cache: Cache, max_length: int) -> Any:
    """The same content with another capacity. Rings keep their size."""
    max_length = count("max_length", max_length)
    return map_entries(
        lambda path, entry: _resized(entry, max_length, path) if entry.kind == "linear" else entry,
        cache,
    )


def check_cache(cache: Cache) -> None:
    """Raises what traced code could only flag.

    Raises:
        CacheOverflowError: A row ran out of capacity or positions.
        CacheError: A row was rewound too far, or layers disagree on its length.
    """
    if is_traced(cache):
        raise TypeError("`check_cache` reads values; call it outside `jit`, on the returned cache.")
    found = entries(cache)
    for path, entry in found.items():
        counters.raise_fault(entry, path)
    expected = to_host(cache_lengths(cache))
    for path, entry in found.items():
        for held in to_host(entry.index).reshape(-1, *entry.batch):
            if not np.array_equal(held, expected):
                raise CacheError(
                    f"Layers disagree on the lengths: '{path}' holds {held.tolist()}, and "
                    f"'{next(iter(found))}' holds {expected.tolist()}. Each layer must be called "
                    "once per pass, with the same `lengths`; `with_lengths` sets them for all."
                )


def check_same_layers(expected: dict[str, Entry], actual: dict[str, Entry], problem: str) -> None:
    """Raises unless two caches differ only in their rows and their linear capacity."""

    def describe(entry: Entry | None) -> str:
        if entry is None:
            return "nothing"
        words = [f"{entry.kind} stacked {entry.marker.shape}" if entry.marker.ndim else entry.kind]
        words += [f"{entry.capacity} slots"] if entry.window else []
        for stored in filter(None, (entry.key, entry.value)):
            words.append(f"{stored.data.dtype}{list(stored.data.shape[-2:])}")
        return ", ".join(words)

    for path in sorted(expected.keys() | actual.keys()):
        wanted, got = describe(expected.get(path)), describe(actual.get(path))
        if wanted != got:
            raise CacheError(
                f"{problem}{counters.place(path)}: expected {wanted}; found {got}. "
                "A cache serves only the model that made it."
            )


def _resized(entry: Entry, capacity: int, path: str) -> Entry:
    extra, axis = capacity - entry.capacity, entry.index.ndim
    if extra == 0:
        return entry

    def resize(leaf: Array) -> Array:
        widths = [(0, extra * (i == axis), 0) for i in range(leaf.ndim)]
        return jax.lax.pad(leaf, jnp.zeros((), leaf.dtype), widths)

    resized = entry.map_slots(resize)
    if extra > 0:
        return resized
    counters.check_room(resized, 0, path)
    fault = counters.flagged(entry.fault, jnp.where(entry.index > capacity, entry.index, 0))
    return resized.replace(fault=fault, index=jnp.minimum(entry.index, capacity))


def _row_numbers(rows: Any, entry: Entry) -> tuple[Any, Any]:
    """Indices into the first batch axis, made non-negative, and which of them exist."""
    rows = integers("rows", rows)
    if rows.ndim > 1 or not entry.batch:
        raise ValueError(
            f"`rows` must list indices into the first batch axis; it has shape {rows.shape}, and "
            f"the cache's batch has shape {entry.batch}."
        )
    size, rows = entry.batch[0], rows.reshape(-1)
    exists = (rows >= -size) & (rows < size)
    if not is_traced(rows) and not exists.all():
        raise IndexError(f"`rows` holds {rows[~exists][0]}, but the cache has {size} rows.")
    return rows % size, exists
