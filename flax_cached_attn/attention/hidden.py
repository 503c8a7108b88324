"""Tokens that a `mask` hides from every query of their own call, as a mask of padding does.

A mask lasts one call, and the tokens are stored all the same, so the next call would see them. The
layer therefore leaves a note in the row's `fault`, and everything treats that as a fault, except a
call that can still hide the tokens:

- A mask over the slots is the caller's own way to hide them, and ends the matter.
- A call with a mask over its own tokens does not see hidden tokens at the start of the row.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from flax_cached_attn.attention.layer_cache import AnyEntry, LayerCache
from flax_cached_attn.attention.runs import Run
from flax_cached_attn.attention.spans import Groups
from flax_cached_attn.cache import counters
from flax_cached_attn.cache.entry import HIDDEN
from flax_cached_attn.cache.hidden_note import HiddenNote
from flax_cached_attn.core.checks import is_traced, to_host


def before_call(
    cache: LayerCache,
    entry: AnyEntry,
    groups: Groups,
    run: Run,
    mask: Bool[Array, "*batch time #heads keys"] | None,
    is_over_new_tokens: bool,
) -> tuple[AnyEntry, Groups, HiddenNote | None]:
    """The entry and the groups for a call with this mask, and the note to leave after the call."""
    after = None
    if mask is not None and is_over_new_tokens:
        note, own = HiddenNote.among(entry.fault), _own_tokens(mask, run)
        after = _noted(note, own, entry.index)
        if groups.segment_ids is not None:  # The positions in a note would be out of date.
            after = HiddenNote(jnp.where(after.exists, HIDDEN, 0))
        elif cache.is_direct:
            goes_on = note.exists & _is_harmless(note, own, run)
            entry = entry.replace(fault=jnp.where(goes_on, 0, entry.fault))
            groups = dataclasses.replace(groups, hidden=note.leading)
    elif mask is not None and mask.shape[-1] > 1:
        entry = entry.replace(fault=entry.fault - HiddenNote.among(entry.fault).code)
    if not is_traced(entry.fault, run.lengths):
        is_fed = (to_host(entry.fault) <= HIDDEN) & (to_host(run.lengths) > 0)
        if is_fed.any():
            counters.raise_fault(entry.replace(fault=is_fed * HIDDEN), cache.path)
    return entry, groups, after


def _own_tokens(
    mask: Bool[Array, "*batch time #heads time"], run: Run
) -> Bool[Array, "*batch time"]:
    """The real tokens that no real query sees. The rows have been moved to the left."""
    real = run.is_real_on_the_left
    return real & ~(mask.any(-2) & real[..., None]).any(-2)


def _is_harmless(
    note: HiddenNote, hidden: Bool[Array, "*batch time"], run: Run
) -> Bool[Array, "*batch"]:
    """Whether a call that hides these of its own tokens can go on from a row with this note.

    It can also if it brings only padding, as it does for a row that has ended.
    """
    return note.is_leading | (hidden == run.is_real_on_the_left).all(-1)


def _noted(
    note: HiddenNote, hidden: Bool[Array, "*batch time"], held: Int[Array, "*batch"]
) -> HiddenNote:
    """The note after a call that hides these tokens, for rows that `held` so many before it."""
    count = hidden.sum(-1, dtype=jnp.int32)
    comes_first = (hidden[..., 1:] <= hidden[..., :-1]).all(-1)
    is_leading = comes_first & (held == note.leading)
    first = jnp.where(note.exists, note.first, held + hidden.argmax(-1).astype(jnp.int32))
    new = HiddenNote.of(jnp.where(is_leading, held + count, first), is_leading)
    return HiddenNote(jnp.where(count > 0, new.code, note.code))
