"""Moves a row's counters. What cannot be done raises if it is concrete, and is flagged if not."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from flax_cached_attn._checks import is_traced, to_host
from flax_cached_attn.cache.entry import BAD_ARGUMENT, LEFT_BEHIND, REWOUND_TOO_FAR, Entry
from flax_cached_attn.errors import CacheError, CacheOverflowError

# A further value of `Entry.fault`: a key or value was too large for the cache's type.
OUT_OF_RANGE = -4
_NO_LIMIT = np.iinfo(np.int32).max


def lengths_of_call(entry: Entry | None, lengths: Any, batch: tuple[int, ...], time: int) -> Any:
    """The call's own `lengths`, else those left by `with_lengths`, else every token."""
    if lengths is None and entry is None:
        # An export with a symbolic batch size has no NumPy form.
        symbolic = any(map(jax.export.is_symbolic_dim, (*batch, time)))
        return (jnp if symbolic else np).full(batch, time, np.int32)
    if lengths is None:
        assert entry is not None
        if is_traced(entry.pending):
            return jnp.where(entry.pending == 0, time, entry.pending - 1)
        pending = to_host(entry.pending)
        lengths = np.where(pending == 0, time, pending - 1).astype(np.int32)
    if not is_traced(lengths) and ((lengths < 0) | (lengths > time)).any():
        raise ValueError(
            f"`lengths` counts each row's real tokens in this call, so it must be between 0 and "
            f"{time}; got {lengths.tolist()}."
        )
    return lengths


def check_room(entry: Entry, lengths: Any, path: str) -> None:
    """Raises if concrete values show that `advance` would flag an overflow."""
    if entry.limit is None or is_traced(entry.index, entry.fault, lengths):
        return
    needed = np.where(to_host(entry.fault) == 0, to_host(entry.index) + lengths, 0)
    if needed.size and needed.max() > entry.limit:
        raise overflow(entry, needed, path)


def advance(entry: Entry, lengths: Int[Array, "*batch"], time: int) -> Entry:
    """Counts in `lengths` more tokens. A row with a fault, old or new, stays where it is."""
    fits = lengths <= (_NO_LIMIT if entry.limit is None else entry.limit) - entry.index
    needed = jnp.maximum(entry.index + lengths, entry.index)
    fault = jnp.where((lengths < 0) | (lengths > time), BAD_ARGUMENT, jnp.where(fits, 0, needed))
    # An overflowed row keeps counting, so that the error can name the whole capacity needed.
    still = jnp.where(entry.fault > 0, jnp.maximum(entry.fault + lengths, entry.fault), entry.fault)
    fault = jnp.where(entry.fault == 0, fault, still)
    index = jnp.where(fault == 0, needed, entry.index)
    oldest = None if entry.oldest is None else jnp.maximum(entry.oldest, index - entry.capacity)
    return entry.replace(
        index=index, fault=fault, oldest=oldest, pending=jnp.zeros_like(entry.pending)
    )


def can_return_to(entry: Entry, length: Any) -> Bool[Array, "*rows"]:
    """Whether the keys that a token at position `length` attends to are all still held."""
    if entry.window is None:
        return length >= 0
    whole = (entry.oldest == 0) | (length - entry.window + 1 >= entry.oldest)
    return (length == 0) | ((length > 0) & whole)


@jax.jit
def retreat(entry: Entry, count: Int[Array, "*batch"]) -> Entry:
    """Counts out the last `count` tokens. Give it an entry without its keys, or they are copied."""
    count = jnp.broadcast_to(count, entry.index.shape)
    target = entry.index - count
    fault = jnp.where(can_return_to(entry, target), 0, REWOUND_TOO_FAR)
    fault = flagged(entry.fault, jnp.where(count < 0, BAD_ARGUMENT, fault))
    index = jnp.where(fault == 0, target, entry.index)
    oldest = None if entry.oldest is None else jnp.where(index == 0, 0, entry.oldest)
    return entry.replace(index=index, fault=fault, oldest=oldest)


def flagged(old: Int[Array, "*rows"], new: Any) -> Int[Array, "*rows"]:
    """A row keeps its first fault."""
    return jnp.where(old == 0, new, old).astype(jnp.int32)


def flag_out_of_range(entry: Entry, rows: Bool[Array, "*rows"]) -> Entry:
    return entry.replace(fault=flagged(entry.fault, jnp.where(rows, OUT_OF_RANGE, 0)))


def overflow(entry: Entry, needed: np.ndarray, path: str) -> CacheOverflowError:
    most = int(needed.max())
    row = row_name(entry, needed == most)
    if entry.key is None:
        cause = f"{row} needs {most} positions, but the model has {entry.limit}"
        remedy = "Use a shorter sequence or a larger position table."
    else:
        cause = f"{row} needs a capacity of {most}"
        cause += f", but the cache has {entry.limit}" if most > entry.capacity else ""
        remedy = f"Use `max_length={most}` or more; `resize_cache` grows a cache before it is full."
    return CacheOverflowError(f"{cause}{place(path)}. {remedy}", needed=most)


def raise_fault(entry: Entry, path: str) -> None:
    """Raises the error that a flag stands for, if any row has one."""
    fault = to_host(entry.fault)
    if (fault > 0).any():
        raise overflow(entry, fault, path)
    causes = {
        REWOUND_TOO_FAR: "was rewound past its start, or further than its ring's `rewind_slack`",
        BAD_ARGUMENT: "was given a length, count or row number that is out of range",
        LEFT_BEHIND: "came in a cache that had nothing for one of the model's layers",
    }
    if entry.key is not None:
        causes[OUT_OF_RANGE] = (
            f"had a key or value too large for a {entry.key.data.dtype} cache; use a "
            "`cache_dtype` with more range, such as bfloat16 or int8"
        )
    if fault.any():
        cause = causes.get(int(fault.min()), "is damaged")
        row = row_name(entry, fault == fault.min())
        raise CacheError(f"{row} {cause}{place(path)}. It gives NaN until it is `reset`.")


def row_name(entry: Entry, chosen: np.ndarray) -> str:
    """Names the first row for which `chosen` is set."""
    row = np.unravel_index(chosen.argmax(), chosen.shape)[entry.marker.ndim :]
    return f"Row {', '.join(map(str, row))}" if row else "The sequence"


def place(path: str) -> str:
    return f" (at '{path.rstrip('/')}')" if path else ""
