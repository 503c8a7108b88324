"""Pure functions on a whole model's cache: linen's `"cache"` collection, or NNX's state."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from flax_cached_attn.cache import counters
from flax_cached_attn.cache.entry import (
    BAD_ARGUMENT,
    OPTIONAL,
    OUT_OF_STEP,
    Cache,
    Entry,
    Linear,
    OwnState,
    StaticKeys,
    by_rows,
    flagged,
    flagged_over_note,
)
from flax_cached_attn.cache.forked import Forked
from flax_cached_attn.cache.hidden_note import HiddenNote
from flax_cached_attn.cache.leaves import entries, map_entries
from flax_cached_attn.core.checks import as_array, count, integers, is_traced, per_row, to_host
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
        return entry.replace(pending=jnp.zeros_like(entry.index) + spread)

    return map_entries(change, cache)


def with_attention_mask(cache: Cache, mask: Any) -> Any:
    """Tells every layer which of the tokens of the next `apply` are real.

    Padding is not stored, and takes up no positions. Outputs stay in their columns.

    Args:
        cache: The collection.
        mask: `[*batch, time]`, with 1 for each real token and 0 for padding. A row's real tokens
            must be one run, so its padding may be on the left, on the right or on both sides.
    """
    mask = as_array(mask)
    batch = next(iter(entries(cache).values())).batch
    if mask.ndim == 0 or mask.shape[:-1] != batch or mask.shape[-1] == 0:
        raise ValueError(
            f"`mask` has shape {mask.shape}; expected the cache's batch shape, {batch}, and then "
            "one axis for the tokens of the next call."
        )
    # Any other value than 0 and 1, as in a mask that is added to the scores, spoils its row's run.
    pending = (mask == 1).astype(np.int32) + 2 * ((mask != 0) & (mask != 1)).astype(np.int32)
    if not is_traced(pending) and (broken := counters.run_in(pending)[0] < 0).any():
        raise ValueError(
            "`mask` must be 1 for one run of real tokens in each row, and 0 for the padding around "
            f"it; a row is {mask[broken][0].tolist()!s:.200}. `prefill` takes a mask with gaps."
        )

    def change(path: str, entry: Entry) -> Entry:
        spread = jnp.broadcast_to(pending, (*entry.index.shape, pending.shape[-1]))
        return entry.replace(pending=jnp.zeros_like(entry.index)[..., None] + spread)

    return map_entries(change, cache)


def without_pending(cache: Cache) -> Any:
    """Refuses a cache that has lengths or a mask pending, or flags its rows under `jit`.

    Generation takes padding from its own arguments, and would ignore what the cache was told.
    """

    def change(path: str, entry: Entry) -> Entry:
        if is_traced(entry.pending) and not entry.has_pending_mask:
            fault = jnp.where(entry.pending != 0, BAD_ARGUMENT, 0)
            return entry.replace(fault=flagged_over_note(entry.fault, fault))
        if entry.has_pending_mask or to_host(entry.pending).any():
            raise CacheError(
                "`cache` comes from `with_lengths` or `with_attention_mask`, which are for `apply` "
                "and `step`. Pass the cache as it was, and `prompt_lengths` or `attention_mask`."
            )
        return entry

    return map_entries(change, cache)


def with_fault(cache: Cache, rows: Bool[Array, "*batch"], fault: int) -> Any:
    """Flags these rows in every layer."""

    def change(path: str, entry: Entry) -> Entry:
        new = jnp.broadcast_to(jnp.where(rows, fault, 0), entry.fault.shape)
        return entry.replace(fault=flagged_over_note(entry.fault, new))

    return map_entries(change, cache)


def rows_out_of_step(cache: Cache) -> Bool[Array, " batch"]:
    """The rows that have no fault, but other lengths in some layers than in others."""
    # Cross-attention's count only places its bias, and it may have counted padding.
    found = [entry for entry in entries(cache).values() if not isinstance(entry, StaticKeys)]
    found = found or list(entries(cache).values())
    size = found[0].batch[0]
    lengths = jnp.concatenate([entry.index.reshape(-1, size) for entry in found])
    faults = jnp.concatenate([entry.fault.reshape(-1, size) for entry in found])
    return (lengths != lengths[:1]).any(0) & (faults == 0).all(0)


def with_prefix_lengths(cache: Cache, prefix_lengths: Any) -> Any:
    """Tells every self-attention layer how many of each empty row's first tokens see one another.

    The model need not pass `prefix_lengths` then. The cache gains a leaf for each such layer.
    """
    lengths = integers("prefix_lengths", prefix_lengths)

    def change(path: str, entry: Entry) -> Entry:
        if not entry.holds_keys:
            return entry
        return counters.with_prefix(entry, per_row("prefix_lengths", lengths, entry.batch), path)

    return map_entries(change, cache)


def with_block_ids(cache: Cache, block_ids: Int[Array, "*batch time"] | None) -> Any:
    """Gives every self-attention layer the `block_ids` of the next call; `None` takes them back."""

    def change(path: str, entry: Entry) -> Entry:
        if block_ids is None or not entry.holds_keys:
            return entry.replace(next_blocks=None)
        spread = jnp.broadcast_to(block_ids, (*entry.index.shape, block_ids.shape[-1]))
        return entry.replace(next_blocks=spread)

    return map_entries(change, cache)


def recording_blocks(cache: Cache) -> Any:
    """With the leaves that its self-attention layers would gain with their first block."""
    return map_entries(lambda _, x: x.tracking(*OPTIONAL) if x.holds_keys else x, cache)


def taken_back(cache: Cache, n: Int[Array, " batch"], before: Cache) -> Any:
    """`rewind`, for rows that go back either nowhere or to where they were in `before`.

    Recurrent state, which cannot be rewound, is taken from there.
    """
    earlier = entries(before)

    def change(path: str, entry: Entry) -> Entry:
        amount = jnp.broadcast_to(n, entry.index.shape)
        if not isinstance(entry, OwnState):
            return entry.rewind(amount)
        return entry.map_rows(functools.partial(by_rows, amount == 0), earlier[path])

    return map_entries(change, cache)


def rewind(cache: Cache, n: Any) -> Any:
    """Drops each row's last `n` tokens, a scalar or `[*batch]`. No key is moved.

    A ring can always go back by its `rewind_slack` from the furthest that it has been. Recurrent
    state cannot go back, nor can a row go back past the end of its prefix or its last block.
    """
    n = integers("n", n)
    if not is_traced(n) and (n < 0).any():
        raise ValueError(f"`rewind` drops tokens, so `n` cannot be negative; got {n.tolist()}.")

    def change(path: str, entry: Entry) -> Entry:
        amount = per_row("n", n, entry.batch)
        if entry.rewind_limit == 0 and not entry.holds_keys and not is_traced(n) and n.any():
            raise CacheError(
                f"The cache cannot be rewound{counters.place(path)}: {entry.why_not_rewound()}."
            )
        moved, fails = _rewound(entry.only_counters(), amount)
        if not is_traced(fails) and (bad := to_host(fails)).any():
            held = to_host(entry.index)[bad][0]
            wanted = np.broadcast_to(amount, bad.shape)[bad][0]
            prefix = 0 if entry.prefix is None else to_host(entry.prefix)[bad][0]
            if wanted > held:
                cause = f"it holds {held}"
            elif held - wanted < prefix:
                cause = (
                    f"its first {prefix} of {held} end with a prefix (`prefix_lengths`) or a "
                    "block, whose tokens have seen one another; `reset` the row and feed it again"
                )
            else:
                cause = entry.why_not_rewound()
            raise CacheError(
                f"{counters.row_name(entry, bad)} cannot be rewound by {wanted} tokens"
                f"{counters.place(path)}: {cause}."
            )
        return moved.replace(**entry.fields(entry.content_fields))

    return map_entries(change, cache)


@jax.jit
def _rewound(entry: Entry, count: Int[Array, "*batch"]) -> tuple[Entry, Bool[Array, "*rows"]]:
    """Also gives the rows that cannot go back so far. Tokens that a mask hid can be dropped."""
    note = HiddenNote.among(entry.fault)
    entry = entry.replace(fault=entry.fault - note.code)
    moved = entry.rewind(jnp.broadcast_to(count, entry.index.shape))
    fault = flagged(moved.fault, note.cut_to(moved.index).code)
    return moved.replace(fault=fault), moved.fault != entry.fault


def reset(cache: Cache, rows: Any) -> Any:
    """Empties the rows where `rows`, a boolean scalar or `[*batch]`, is set. No key is moved."""
    rows = as_array(rows)
    if rows.dtype != bool:
        raise TypeError(
            f"`rows` must be a boolean mask with one value per row, but its dtype is {rows.dtype}."
        )

    def change(path: str, entry: Entry) -> Entry:
        return entry.reset(jnp.broadcast_to(per_row("rows", rows, entry.batch), entry.index.shape))

    return map_entries(change, cache)


def select_rows(cache: Cache, rows: Any) -> Any:
    """A cache of the rows with these indices, which may reorder, drop or repeat them."""

    def change(path: str, entry: Entry) -> Entry:
        chosen, exists = _row_numbers(rows, entry)
        taken, axis = entry.select(chosen), entry.marker.ndim
        exists = exists.reshape((1,) * axis + (-1,) + (1,) * (len(entry.batch) - 1))
        # With a marker of its own it shares no array, so a `step` on it leaves the original.
        fault = jnp.where(exists, taken.fault, BAD_ARGUMENT)
        return taken.replace(fault=fault, marker=jnp.copy(entry.marker))

    return map_entries(change, cache)


def sharing_prompts(cache: Cache, copies: int, capacity: int) -> Any:
    """`copies` adjacent rows for each of these, with room for `capacity` more tokens.

    In a linear layer they share the keys that the row holds. Any other layer's part is copied.
    """

    def change(path: str, entry: Entry) -> Entry:
        if isinstance(entry, Linear):
            return Forked.of(entry, copies, capacity)
        return entry.map_rows(lambda leaf: leaf.repeat(copies, entry.marker.ndim))

    return map_entries(change, cache)


def unshared(cache: Cache, capacity: int) -> Any:
    """The ordinary form of what `sharing_prompts` made, with this capacity."""
    return map_entries(lambda _, x: x.unshared(capacity) if isinstance(x, Forked) else x, cache)


def insert_rows(cache: Cache, rows: Any, other: Cache) -> Any:
    """Replaces row `rows[i]` with row `i` of `other`, whose capacity may differ.

    A traced index past the last row is skipped, so a fixed-size `other` can be used in part.
    """
    sources = entries(other)
    check_same_layers(entries(cache), sources, "`other` does not fit `cache`")

    def change(path: str, entry: Entry) -> Entry:
        chosen, exists = _row_numbers(rows, entry)
        source = sources[path]
        if entry.has_pending_mask or source.has_pending_mask:
            raise CacheError("Call `with_attention_mask` after `insert_rows`, not before it.")
        if source.batch != (len(chosen), *entry.batch[1:]):
            raise ValueError(f"`rows` names {len(chosen)} rows, but `other` has {source.batch}.")
        if not is_traced(chosen) and len(set(chosen.tolist())) < len(chosen):
            raise ValueError(f"`rows` names a row twice: {chosen.tolist()}.")
        if entry.resizable:
            source = _resized(source, entry.limit, path)
        return entry.insert(jnp.where(exists, chosen, entry.batch[0]), source)

    return map_entries(change, cache)


def resize_cache(cache: Cache, max_length: int) -> Any:
    """The same content with another capacity. Rings and static keys keep their size."""
    max_length = count("max_length", max_length)
    return map_entries(lambda path, entry: _resized(entry, max_length, path), cache)


def check_cache(cache: Cache) -> None:
    """Raises what traced code could only flag.

    Raises:
        CacheOverflowError: A row ran out of capacity or positions.
        CacheError: A row was rewound too far, or layers disagree on its length.
    """
    if is_traced(cache):
        raise TypeError("`check_cache` reads values; call it outside `jit`, on the returned cache.")
    found = entries(cache)
    # Layers fall out of step because of another fault, which then says more.
    for path in sorted(found, key=lambda path: (to_host(found[path].fault) == OUT_OF_STEP).any()):
        counters.raise_fault(found[path], path)
    expected = to_host(cache_lengths(cache))
    for path, entry in found.items():
        for held in to_host(entry.index).reshape(-1, *entry.batch):
            if not np.array_equal(held, expected):
                raise CacheError(
                    f"Layers disagree on the lengths: '{path}' holds {held.tolist()}, and "
                    f"'{next(iter(found))}' holds {expected.tolist()}. Each layer must be called "
                    "once per pass, with the same `lengths`; `with_lengths` sets them for all."
                )


def check_kind(
    entry: Entry, path: str, batch: tuple[int, ...], kind: type[Entry], **fields: Any
) -> None:
    """Raises unless a layer's entry has this batch shape, kind and static fields."""
    if (
        isinstance(entry, kind)
        and entry.index.shape == batch
        and entry.fields(tuple(fields)) == fields
    ):
        return
    wanted = ", ".join(f"{name}={value}" for name, value in fields.items())
    raise CacheError(
        f"The cache does not fit{counters.place(path)}: it is {entry.describe()} with batch shape "
        f"{entry.index.shape}, and this call needs {kind.__name__}({wanted}) with batch shape "
        f"{batch}. Make one for this model and batch with `init_cache`, or choose rows with "
        "`select_rows`."
    )


def check_same_layers(expected: dict[str, Entry], actual: dict[str, Entry], problem: str) -> None:
    """Raises unless two caches differ only in their rows and their linear capacity."""

    def describe(entry: Entry | None) -> str:
        if entry is None:
            return "nothing"
        return entry.describe() + (f", stacked {entry.marker.shape}" if entry.marker.ndim else "")

    for path in sorted(expected.keys() | actual.keys()):
        wanted, got = describe(expected.get(path)), describe(actual.get(path))
        if wanted != got:
            raise CacheError(
                f"{problem}{counters.place(path)}: expected {wanted}; found {got}. "
                "A cache serves only the model that made it."
            )


def _resized(entry: Entry, capacity: Any, path: str) -> Entry:
    resized = entry.resized(capacity)
    if resized.limit != entry.limit and capacity < entry.limit:
        counters.check_room(resized.replace(index=entry.index, fault=entry.fault), 0, path)
    return resized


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
