"""Where speculative tokens come from: a draft model, the row's own text, or a constraint."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from flax_cached_attn.cache.operations import taken_back
from flax_cached_attn.core.columns import read_columns, write_columns
from flax_cached_attn.core.sharding import while_loop
from flax_cached_attn.decoding.state import LoopInputs, LoopState
from flax_cached_attn.sampling.row_options import ALL_ALLOWED

# Prompt lookup takes the longest match in this range. One token predicts too little to pay.
_SHORTEST_MATCH, _LONGEST_MATCH = 2, 6


class Proposal(NamedTuple):
    """Each row's first `counts` tokens, with the logits that they were drawn from, if any."""

    tokens: Int[Array, "batch drafts"]
    counts: Int[Array, " batch"]
    logits: Float[Array, "batch drafts vocab"] | None = None


def propose(
    inputs: LoopInputs, state: LoopState, forced: Proposal | None = None
) -> tuple[LoopState, Proposal]:
    """The next drafts. A row's begin with the tokens that are `forced` on it."""
    if inputs.drafter is not None:
        return _ask_model(inputs, state, forced)
    found = look_up(inputs, state)
    if forced is None:
        return state, found
    tokens = jnp.where(forced.counts[:, None] > 0, forced.tokens, found.tokens)
    return state, Proposal(tokens, jnp.where(forced.counts > 0, forced.counts, found.counts))


def look_up(inputs: LoopInputs, state: LoopState) -> Proposal:
    tokens, total = state.tokens, state.total[:, None]
    width = tokens.shape[1]
    ends = jnp.arange(width, dtype=jnp.int32)[None]
    matching, length = ends < total - 1, jnp.zeros_like(tokens)
    for back in range(_LONGEST_MATCH):
        recent = jnp.take_along_axis(tokens, total - 1 - back, axis=1, mode="clip")
        matching &= (ends >= back) & (jnp.roll(tokens, back, axis=1) == recent)
        length += matching.astype(length.dtype)
    best = (length * width + ends).max(-1, keepdims=True)  # the longest, then the latest
    source = best % width + 1
    # A match that runs into the present is a cycle, which goes on as it began.
    steps = jnp.arange(inputs.num_drafts, dtype=jnp.int32)[None] % jnp.maximum(total - source, 1)
    drafts = jnp.take_along_axis(tokens, source + steps, axis=1, mode="clip")
    matched = best[:, 0] // width >= _SHORTEST_MATCH
    return Proposal(drafts, jnp.where(matched, _allowance(inputs, state), 0))


def _allowance(inputs: LoopInputs, state: LoopState) -> Int[Array, " batch"]:
    """How many drafts a row has room for, beside the token that the target adds."""
    return jnp.clip(state.remaining(inputs.sampler) - 1, 0, inputs.num_drafts)


class _Drafting(NamedTuple):
    number: Int[Array, ""]
    state: LoopState
    counts: Int[Array, " batch"]
    logits: Float[Array, "drafts batch vocab"]


def _ask_model(
    inputs: LoopInputs, state: LoopState, forced: Proposal | None
) -> tuple[LoopState, Proposal]:
    sampler, drafter, info = inputs.sampler, inputs.drafter, inputs.draft_info
    assert drafter is not None and info is not None

    def extend(drafting: _Drafting, width: int = 1) -> _Drafting:
        number, state, counts, drawn_from = drafting
        known = state.total + number
        lengths = jnp.where(number < counts, known - state.draft_fed, 0)
        unseen = read_columns(state.tokens, state.draft_fed, width)
        unseen = jnp.where(unseen < info.vocabulary, unseen, 0)
        (logits, _), cache = drafter.feed_packed(state.draft_cache, unseen, lengths)
        # Negative padding cuts off the ids that only the draft has.
        extra = [(0, 0, 0), (0, inputs.info.vocabulary - info.vocabulary, 0)]
        logits = lax.pad(logits[:, 0], jnp.float32(-jnp.inf), extra)
        # A constraint's mask holds for the next token only.
        mask = sampler.rows.allowed
        mask = None if mask is None else jnp.where(number == 0, mask, ALL_ALLOWED)
        processed = sampler.process(logits, state.tokens, known, known - state.start, mask)
        # Any proposal keeps the result exact, so a draft that has failed only guesses.
        processed = jnp.where(sampler.peak(processed).is_usable[:, None], processed, 0)
        token = sampler.choose(processed, state.steps, 2 + number)
        is_free = jnp.ones_like(counts, bool) if forced is None else number >= forced.counts
        if forced is not None:
            token = jnp.where(is_free, token, forced.tokens[:, number])
        if inputs.min_confidence is not None:
            chance = jnp.take_along_axis(jax.nn.softmax(logits), token[:, None], axis=1)[:, 0]
            unsure = is_free & (chance < inputs.min_confidence)
            counts = jnp.where(unsure, jnp.minimum(counts, number + 1), counts)
        state = state.replace(
            tokens=write_columns(state.tokens, known, token[:, None]),
            draft_cache=cache,
            draft_fed=state.draft_fed + lengths,
        )
        return _Drafting(number + 1, state, counts, drawn_from.at[number].set(processed))

    logits = jnp.zeros((inputs.num_drafts, len(state.tokens), inputs.info.vocabulary), jnp.float32)
    first = _Drafting(jnp.int32(0), state.replace(cache=None), _allowance(inputs, state), logits)
    # After a fully accepted round the draft model has not yet seen its own last token.
    first = extend(first, width=inputs.num_drafts + 1 if info.is_recurrent else 2)
    _, own, counts, logits = while_loop(lambda x: (x.number < x.counts).any(), extend, first)
    if info.is_recurrent:  # It forgets all of its drafts, and is fed the accepted ones next time.
        guessed, sure = own.draft_fed - first.state.draft_fed, first.state.draft_cache.cache
        cache = own.draft_cache.changed(taken_back, guessed, sure)
        own = own.replace(draft_cache=cache, draft_fed=first.state.draft_fed)
    drafts = read_columns(own.tokens, own.total, inputs.num_drafts)
    return own.replace(cache=state.cache), Proposal(drafts, counts, logits.swapaxes(0, 1))
