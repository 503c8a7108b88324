"""Beam search, with the scores of transformers."""

from typing import Any, overload

import jax
import numpy as np

from flax_cached_attn.core.checks import as_array, count, is_traced, numpy_for, to_host
from flax_cached_attn.core.columns import first_columns, read_columns
from flax_cached_attn.core.sharding import keeping_layout
from flax_cached_attn.decoding import beams, sizes
from flax_cached_attn.decoding.result import Beams, FinishReason
from flax_cached_attn.generation.batch import Batch, with_batch
from flax_cached_attn.generation.options import (
    BeamOptions,
    ContinuationOptions,
    GenerateOptions,
    TokenIds,
    with_options,
)
from flax_cached_attn.generation.pacing import SliceSizer
from flax_cached_attn.generation.prefiller import Prefiller, finish
from flax_cached_attn.model.protocol import Variables
from flax_cached_attn.sampling.options import Integers


@overload
def beam_search(
    model: Any,
    variables: Variables,
    prompts: TokenIds,
    max_new_tokens: Integers,
    **options: Any,
) -> Beams: ...
@overload
def beam_search(
    model: Any, prompts: TokenIds, max_new_tokens: Integers, **options: Any
) -> Beams: ...
@with_options(BeamOptions)  # type: ignore[misc]
def beam_search(
    model: Any,
    variables: Variables | None,
    prompts: TokenIds,
    max_new_tokens: Integers,
    **options: Any,
) -> Beams:
    """The `num_beams` best continuations of each prompt that a beam of that width finds.

    The search stops only when no live beam could still beat a finished one, which transformers
    calls `early_stopping="never"`. Penalties and processors act on log-probabilities.

    Args:
        model: A linen or NNX module, as for `generate`.
        variables: A linen model's variables. Leave it out for an NNX model.
        prompts: Non-empty lists of ids, or an array.
        max_new_tokens: The most tokens to add to a beam: one number, or one for each prompt.
    """
    own = BeamOptions(**options)
    shared = GenerateOptions.among(options, ContinuationOptions).replace(has_aux=own.has_aux)
    others = own.num_beams, own.length_penalty
    return with_batch(_beam_search, model, variables, prompts, max_new_tokens, shared, *others)


def _beam_search(batch: Batch, num_beams: int, length_penalty: Any) -> Beams:
    prompts, penalty = batch.prompts, as_array(length_penalty).astype(np.float32)
    width = sizes.copies_of_each("num_beams", num_beams, len(prompts), sizes.MAX_BEAMS)
    count("max_new_tokens", int(batch.limits.min()))
    if penalty.ndim or not (is_traced(penalty) or np.isfinite(penalty)):
        raise ValueError(f"`length_penalty` must be one finite number, got {length_penalty!r}.")
    model, new, lengths = Prefiller(batch), int(batch.limits.max()), prompts.lengths
    model.check(batch)
    parents, before = batch.parents.repeat(width), model.held + prompts.longest
    runner, sampler = model.prepared(batch.runner.select(parents)), batch.sampler.select(parents)
    work = model.prefill(batch.runner, prompts, sizes.bucket(before), batch.versions[0])
    cache, last, *_ = finish(work)
    longest = sizes.bucket(before + new)
    if width > 1 and model.shares(prompts, new):
        cache = model.forked(cache, batch.parents, sizes.own_slots(new), copies=width)
    else:
        cache = model.forked(cache, parents, longest)
    search = beams.start(
        sampler, last.logits, prompts.padded(longest).tokens, lengths, penalty, width
    )

    # It goes in runs short enough to be interrupted.
    sizer, left, as_before = SliceSizer(), new - 1, keeping_layout((search, cache))
    while left > 0:
        steps = np.int32(left if batch.traced else sizer.steps)
        fixed = lengths, penalty, steps, model.info.backend
        search, cache = as_before(beams.search_on(runner, sampler, cache, search, *fixed))
        if (left := left - int(steps)) > 0:
            sizer.wait_for(search.open)
            left *= bool(to_host(search.open).any())

    found = search.finished if batch.traced else jax.tree.map(to_host, search.finished)
    xp = numpy_for(found)
    counts = xp.where(found.scores > -np.inf, found.lengths, 0).reshape(-1)
    tokens = read_columns(found.tokens.reshape(len(parents), -1), lengths[parents], new)
    if model.checks_answers:
        rows = batch.of_prompts(parents)
        model.check_request(rows.runner, rows.prompts.extended(tokens, (counts - 1).clip(0)), 0)
    tokens = first_columns(tokens, counts, sampler.pad_id).reshape(len(prompts), width, new)
    reasons = xp.where(xp.isnan(found.scores), int(FinishReason.NON_FINITE), found.finish_reason)
    result = Beams(
        tokens=tokens, lengths=counts.reshape(-1, width), scores=found.scores, finish_reason=reasons
    )
    return batch.placement.hand_back(result)
