"""Moves a row's counters. What cannot be done raises if it is concrete, and is flagged if not."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from flax_cached_attn.cache.entry import (
    BAD_ARGUMENT,
    HIDDEN,
    LEFT_BEHIND,
    NO_LIMIT,
    NO_SOURCE,
    OPTIONAL,
    OUT_OF_RANGE,
    OUT_OF_STEP,
    PAST_A_TABLE,
    REWOUND_TOO_FAR,
    SAW_HIDDEN,
    SPLIT_BLOCK,
    Entry,
    flagged,
)
from flax_cached_attn.core.checks import as_array, is_traced, numpy_for, to_host
from flax_cached_attn.errors import CacheError, CacheOverflowError

AnyEntry = TypeVar("AnyEntry", bound=Entry)


def real_run(
    entry: Entry | None, lengths: Any, batch: tuple[int, ...], time: int
) -> tuple[Int[Any, "*batch"], Int[Any, "*batch"] | None]:
    """How many of each row's tokens are real, and the column of the first unless that is 0."""
    if entry is None or not entry.has_pending_mask:
        return _lengths_of_call(entry, lengths, batch, time), None
    if lengths is not None:
        raise ValueError(
            "This call has `lengths`, and its cache a mask from `with_attention_mask`. Give only "
            "the mask, which reaches every layer."
        )
    if entry.pending.shape[-1] != time:
        raise ValueError(
            f"`with_attention_mask` was given a mask for {entry.pending.shape[-1]} tokens, and "
            f"this call has {time}. It is for the next call's own tokens, not for earlier ones."
        )
    lengths, starts = run_in(as_array(entry.pending))
    return lengths, None if time == 1 else starts


def run_in(mask: Int[Any, "*batch time"]) -> tuple[Int[Any, "*batch"], Int[Any, "*batch"]]:
    """The length and the start of each row's run of ones. The length is -1 if it has a gap."""
    xp = numpy_for(mask)
    lengths, starts = mask.sum(-1, dtype=np.int32), mask.argmax(-1).astype(np.int32)
    steps = xp.arange(mask.shape[-1]).reshape((1,) * lengths.ndim + (-1,)) - starts[..., None]
    is_one_run = (mask == ((steps >= 0) & (steps < lengths[..., None]))).all(-1)
    return xp.where(is_one_run, lengths, np.int32(-1)), xp.asarray(starts)


def _lengths_of_call(entry: Entry | None, lengths: Any, batch: tuple[int, ...], time: int) -> Any:
    """The call's own `lengths`, else those left by `with_lengths`, else every token."""
    # The symbolic sizes of an export have no NumPy form, and cannot be checked until it is called.
    symbolic = any(map(jax.export.is_symbolic_dim, (*batch, time)))
    if lengths is None and entry is None:
        return (jnp if symbolic else np).full(batch, time, np.int32)
    if lengths is None:
        assert entry is not None
        if symbolic or is_traced(entry.pending):
            return jnp.where(entry.pending == 0, time, entry.pending - 1)
        pending = to_host(entry.pending)
        lengths = np.where(pending == 0, time, pending - 1).astype(np.int32)
    if jax.export.is_symbolic_dim(time):
        return jnp.asarray(lengths)
    if not is_traced(lengths) and ((lengths < 0) | (lengths > time)).any():
        raise ValueError(
            f"`lengths` counts each row's real tokens in this call, so it must be between 0 and "
            f"{time}; got {lengths.tolist()}."
        )
    return lengths


def check_room(entry: Entry, lengths: Any, path: str) -> None:
    """Raises if concrete values show that `advance` would flag an overflow or a split prefix."""
    if entry.limit is None and entry.prefix is None:
        return
    if is_traced(entry.index, entry.fault, entry.prefix, lengths):
        return
    needed = np.where(to_host(entry.fault) == 0, to_host(entry.index) + to_host(lengths), 0)
    if entry.limit is not None and needed.size and needed.max() > entry.limit:
        raise overflow(entry, needed, path)
    prefix = 0 if entry.prefix is None else to_host(entry.prefix)
    if (split := (needed > 0) & (needed < prefix)).any():
        raise CacheError(
            f"{row_name(entry, split)} has a prefix of {to_host(prefix)[split][0]} tokens, but "
            f"this call brings {needed[split][0]}{place(path)}. They all see one another, so feed "
            "them in one call."
        )


def with_prefix(entry: Any, prefix_lengths: Any, path: str = "") -> Any:
    """Sets how many of each row's first tokens see one another.

    A row that holds tokens has had its prefix. It may be given the same again, or 0 for the same.
    """
    entry = entry.tracking("prefix")
    if not is_traced(prefix_lengths) and (np.asarray(prefix_lengths) < 0).any():
        raise ValueError(f"`prefix_lengths` cannot be negative; got {prefix_lengths}.")
    wanted = jnp.broadcast_to(jnp.asarray(prefix_lengths, jnp.int32), entry.index.shape)
    # A prefix of one token is the same as none.
    late = (entry.index > 0) & (wanted > 1) & (wanted != entry.prefix)
    if entry.block_id is not None:  # A block has moved the mark on.
        late &= (entry.block_id == 0) | (wanted > entry.prefix)
    if not is_traced(late) and (rows := to_host(late)).any():
        raise CacheError(
            f"{row_name(entry, rows)} is given a prefix of {to_host(wanted)[rows][0]} tokens, but "
            f"already holds tokens that were fed with another{place(path)}. A prefix must arrive "
            "in a row's first call; `reset` the row to start again."
        )
    fault = jnp.where(wanted < 0, BAD_ARGUMENT, jnp.where(late, SPLIT_BLOCK, 0))
    prefix = jnp.where(entry.index == 0, wanted, entry.prefix)
    return entry.replace(prefix=prefix, fault=flagged(entry.fault, fault))


def before_blocks(
    entry: AnyEntry, block_ids: Int[Array, "*batch time"], lengths: Any, path: str
) -> AnyEntry:
    """Faults the rows whose first new token would continue the block that they end with."""
    entry = entry.tracking(*OPTIONAL)
    is_open = (entry.index > 0) & (entry.index == entry.prefix) & (entry.block_id != 0)
    split = is_open & (block_ids[..., 0] == entry.block_id) & (lengths > 0)
    if not is_traced(split) and (rows := to_host(split)).any():
        raise CacheError(
            f"{row_name(entry, rows)} ends in a block that this call continues{place(path)}. Its "
            "tokens all see one another, so feed them in one call, or give a new block another id."
        )
    return entry.replace(fault=flagged(entry.fault, jnp.where(split, SPLIT_BLOCK, 0)))


def after_blocks(entry: Any, block_ids: Int[Array, "*batch time"], start: Array) -> Any:
    """Notes the last block among the tokens that each row has gained since it held `start`."""
    ends = start[..., None] + 1 + jax.lax.broadcasted_iota(jnp.int32, block_ids.shape, start.ndim)
    ends = jnp.where((block_ids > 0) & (ends <= entry.index[..., None]), ends, 0)
    last = jnp.take_along_axis(block_ids, ends.argmax(-1, keepdims=True), -1)[..., 0]
    is_last = (ends.max(-1) > 0) & (ends.max(-1) >= entry.prefix)
    marks = {"prefix": ends.max(-1), "block_id": last}
    return entry.replace(**{n: jnp.where(is_last, x, getattr(entry, n)) for n, x in marks.items()})


def advance(entry: AnyEntry, lengths: Int[Array, "*batch"], time: int) -> AnyEntry:
    """Counts in `lengths` more tokens. A row with a fault, old or new, stays where it is."""
    fits = lengths <= entry.room()
    needed = jnp.maximum(entry.index + lengths, entry.index)
    fault = jnp.where((lengths < 0) | (lengths > time), BAD_ARGUMENT, jnp.where(fits, 0, needed))
    if entry.prefix is not None:
        fault = flagged(fault, jnp.where((needed > 0) & (needed < entry.prefix), SPLIT_BLOCK, 0))
    # An overflowed row keeps counting, so that the error can name the whole capacity needed.
    still = jnp.where(entry.fault > 0, jnp.maximum(entry.fault + lengths, entry.fault), entry.fault)
    # A row that misses tokens because of a note must not go on from that note later.
    still = jnp.where((entry.fault <= HIDDEN) & (lengths != 0), SAW_HIDDEN, still)
    fault = jnp.where(entry.fault == 0, fault, still)
    index = jnp.where(fault == 0, needed, entry.index)
    return entry.grown_to(index).replace(fault=fault).with_nothing_pending()


def before_last_segment(
    entry: AnyEntry,
    positions: Int[Array, "*batch time"],
    lengths: Int[Array, "*batch"],
    path: str = "",
) -> tuple[AnyEntry, Int[Array, "*batch"]]:
    """The entry as each row's last segment finds it, and the column at which that segment starts.

    A row that starts again is emptied. If any of its segments would overflow, it gets that fault,
    and has no last segment.

    Args:
        entry: Before the call.
        positions: Each token's in its segment, of which the first continues the row.
        lengths: The real tokens.
        path: The layer's, for an error.
    """
    steps = jax.lax.broadcasted_iota(jnp.int32, positions.shape, positions.ndim - 1)
    real = steps < lengths[..., None]
    starts = jnp.where(real & (positions == 0), steps, 0).max(-1)
    starts = jnp.where((entry.fault == 0) & (lengths <= positions.shape[-1]), starts, 0)
    needed = jnp.where(real, positions + 1, 0).max(-1)
    check_room(entry, needed - entry.index, path)
    overflows = (entry.fault == 0) & (needed > (NO_LIMIT if entry.limit is None else entry.limit))
    entry = entry.reset((starts > 0) & ~overflows)
    fault = jnp.where(overflows, needed, entry.fault)
    return entry.replace(fault=fault), jnp.where(overflows, lengths, starts)


def flag_out_of_range(entry: AnyEntry, rows: Bool[Array, "*rows"]) -> AnyEntry:
    return entry.replace(fault=flagged(entry.fault, jnp.where(rows, OUT_OF_RANGE, 0)))


def overflow(entry: Entry, needed: np.ndarray, path: str) -> CacheOverflowError:
    most = int(needed.max())
    row = row_name(entry, needed == most)
    if entry.gives_positions:
        cause = f"{row} needs {most} positions, but the model has {entry.limit}"
        remedy = "Use a shorter sequence or a larger position table."
    else:
        cause = f"{row} needs a capacity of {most}"
        cause += f", but the cache has {entry.limit}" if most > (entry.limit or most) else ""
        remedy = f"Use `max_length={most}` or more; `resize_cache` grows a cache before it is full."
    return CacheOverflowError(f"{cause}{place(path)}. {remedy}", needed=most)


def raise_fault(entry: Entry, path: str) -> None:
    """Raises the error that a flag stands for, if any row has one."""
    fault = to_host(entry.fault)
    if (fault > 0).any():
        raise overflow(entry, fault, path)
    causes = {
        REWOUND_TOO_FAR: (
            "was rewound past its start, or past the end of its prefix or its last block"
            if entry.rewind_limit is None
            else f"was rewound past its start or too far: {entry.why_not_rewound()}"
        ),
        SPLIT_BLOCK: "was not given a whole prefix (`prefix_lengths`) or block in one call",
        NO_SOURCE: (
            "was not given the source of a `static_kv` layer with its first token, which `step` "
            "never reads"
        ),
        BAD_ARGUMENT: (
            "was given a length, count, row number or token id that is out of range (`sample` "
            "gives -1 for logits that are NaN), or a mask whose real tokens are not one run"
        ),
        SAW_HIDDEN: (
            "holds tokens that a `mask` hid. A mask lasts one call, so later tokens would see "
            "them; keep padding out of the cache with `with_attention_mask`"
        ),
        PAST_A_TABLE: "has more tokens than the table that the model's positions index",
        OUT_OF_STEP: "has different lengths in different layers",
        LEFT_BEHIND: "came in a cache that had nothing for one of the model's layers",
    }
    if entry.stored:
        causes[OUT_OF_RANGE] = (
            f"had a key or value too large for a {entry.stored[0].data.dtype} cache, or a latent "
            "one that is NaN; use a `cache_dtype` with more range, such as bfloat16 or int8"
        )
    if fault.any():
        cause = causes.get(SAW_HIDDEN if fault.min() <= HIDDEN else int(fault.min()), "is damaged")
        row = row_name(entry, fault == fault.min())
        raise CacheError(f"{row} {cause}{place(path)}. It gives NaN until it is `reset`.")


def row_name(entry: Entry, chosen: np.ndarray) -> str:
    """Names the first row for which `chosen` is set."""
    row = np.unravel_index(chosen.argmax(), chosen.shape)[entry.marker.ndim :]
    return f"Row {', '.join(map(str, row))}" if row else "The sequence"


def place(path: str) -> str:
    return f" (at '{path.rstrip('/')}')" if path else ""
