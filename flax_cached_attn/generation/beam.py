"""Beam search, with the scores of transformers."""

import dataclasses
from typing import Any, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from flax_cached_attn.cache.lockstep import Lockstep
from flax_cached_attn.cache.operations import cache_lengths
from flax_cached_attn.core.checks import as_array, count, is_traced, to_host
from flax_cached_attn.core.sharding import keeping_layout, while_loop
from flax_cached_attn.decoding.beam_cache import follow_parents
from flax_cached_attn.decoding.columns import read_columns, write_columns
from flax_cached_attn.decoding.loop import resized
from flax_cached_attn.decoding.pacing import Pace
from flax_cached_attn.decoding.result import Beams
from flax_cached_attn.decoding.runner import Runner
from flax_cached_attn.decoding.sizes import bucket
from flax_cached_attn.generation.batch import Batch, with_batch
from flax_cached_attn.generation.driver import Driver
from flax_cached_attn.generation.options import BeamOptions, Integers, TokenIds, with_options
from flax_cached_attn.model.programs import program
from flax_cached_attn.model.protocol import Variables
from flax_cached_attn.sampling.sampler import Sampler


@overload
def beam_search(
    model: Any,
    variables: Variables,
    prompts: TokenIds,
    max_new_tokens: Integers,
    **options: Unpack[BeamOptions],
) -> Beams: ...
@overload
def beam_search(
    model: Any, prompts: TokenIds, max_new_tokens: Integers, **options: Unpack[BeamOptions]
) -> Beams: ...
@with_options  # type: ignore[misc]
def beam_search(
    model: Any,
    variables: Variables | None,
    prompts: TokenIds,
    max_new_tokens: Integers,
    **options: Unpack[BeamOptions],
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
    return with_batch(_beam_search, model, variables, prompts, max_new_tokens, options)


def _beam_search(batch: Batch) -> Beams:
    limits, given = batch.sampler.rows.max_new_tokens, batch.options["length_penalty"]
    count("max_new_tokens", int(limits.min()))
    new, penalty = int(limits.max()), as_array(given).astype(np.float32)
    if penalty.ndim or not (is_traced(penalty) or np.isfinite(penalty)):
        raise ValueError(f"`length_penalty` must be one finite number, got {given!r}.")
    driver, prompts, beams = Driver(batch), batch.prompts, batch.copies
    model, runner, sampler = driver.target, driver.inputs.runner, driver.inputs.sampler
    width, lengths = bucket(model.held + prompts.longest + new), prompts.lengths
    cache, logits, *_ = model.prefill(prompts)
    cache = Lockstep.of_agreeing(model.widened(cache, width, beams))
    search = _start(sampler, logits, prompts.padded_tokens(width), lengths, penalty, beams)

    # It goes in runs short enough to be interrupted.
    pace, left = Pace(), new - 1
    traced, as_before = is_traced(runner, sampler, cache, search), keeping_layout((search, cache))
    while True:
        steps = left if traced else pace.steps
        arguments = (
            runner,
            sampler,
            cache,
            search,
            lengths,
            penalty,
            np.int32(steps),
            model.info.backend,
        )
        search, cache = as_before(_search(*arguments))
        if (left := left - steps) <= 0:
            break
        pace.wait_for(search.open)
        if not to_host(search.open).any():
            break
    found = resized(_new_tokens(search.finished, lengths, sampler.pad_id), new, 2)
    return batch.placement.hand_back(found)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class _Search:
    """Live beams with their summed log-probabilities, and the best finished ones."""

    tokens: Int[Array, "batch beam width"]
    sums: Float[Array, "batch beam"]
    parents: Int[Array, "batch beam"]
    finished: Beams
    open: Bool[Array, " batch"]
    step: Int[Array, ""]


@program(static=(5,))
def _start(
    sampler: Sampler,
    logits: Float[Array, "batch vocab"],
    prompts: Int[Array, "batch width"],
    lengths: Int[Array, " batch"],
    penalty: Float[Array, ""],
    beams: int,
) -> _Search:
    """The search after its first token."""
    batch = len(prompts)
    tokens = jnp.repeat(prompts[:, None], beams, axis=1)
    nothing, zeros = jnp.full((batch, beams), -jnp.inf, jnp.float32), jnp.zeros_like(tokens[..., 0])
    search = _Search(
        tokens=tokens,
        sums=nothing.at[:, 0].set(0),  # at first, all beams are the same one
        parents=zeros,
        finished=Beams(tokens=tokens, lengths=zeros, scores=nothing),
        open=jnp.ones(batch, bool),
        step=jnp.int32(0),
    )
    return _extend(sampler, lengths, penalty, search, jnp.repeat(logits, beams, axis=0))


@program(static=(7,), donate_argnums=2)
def _search(
    runner: Runner,
    sampler: Sampler,
    held: Lockstep,
    search: _Search,
    lengths: Int[Array, " batch"],
    penalty: Float[Array, ""],
    steps: Int[Array, ""],
    backend: str,
) -> tuple[_Search, Any]:
    """Makes up to `steps` steps, while the search of some prompt is open."""
    batch, beams, width = search.tokens.shape
    shared, last_step = cache_lengths(held.cache) - (search.step - 1), search.step + steps

    def step(carry: tuple[_Search, Any]) -> tuple[_Search, Any]:
        search, held = carry
        parents = (search.parents + beams * jnp.arange(batch, dtype=jnp.int32)[:, None]).ravel()
        held = held.changed(follow_parents, parents, shared, search.step - 1, backend)
        at = jnp.repeat(lengths, beams) + search.step - 1
        last = read_columns(search.tokens.reshape(-1, width), at, 1)
        logits, held = runner.feed_in_lockstep(held, last, jnp.ones_like(at))
        return _extend(sampler, lengths, penalty, search, logits[:, 0]), held

    def goes_on(carry: tuple[_Search, Any]) -> Array:
        return carry[0].open.any() & (carry[0].step < last_step)

    return while_loop(goes_on, step, (search, held))


def _extend(
    sampler: Sampler,
    start: Array,
    penalty: Array,
    search: _Search,
    logits: Float[Array, "rows vocab"],
) -> _Search:
    batch, beams, width = search.tokens.shape
    vocabulary, length = logits.shape[-1], search.step + 1
    known = jnp.repeat(start, beams) + search.step
    logprobs = sampler.process(
        jax.nn.log_softmax(logits), search.tokens.reshape(-1, width), known, known * 0 + search.step
    )
    eos_ids, limits = sampler.rows.eos_ids[::beams], sampler.rows.max_new_tokens[::beams]
    alive = search.sums[..., None] > -jnp.inf
    sums = jnp.where(alive, search.sums[..., None] + logprobs.reshape(batch, beams, -1), -jnp.inf)
    broken = search.open & ~(sums < jnp.inf).all((1, 2))

    # Enough candidates that `beams` of them go on even if every EOS is among the best.
    wanted = min((1 + eos_ids.shape[1]) * beams, beams * vocabulary)
    sums, choices = lax.top_k(sums.reshape(batch, -1), wanted)
    parents, new = choices // vocabulary, choices % vocabulary
    tokens = _take(search.tokens, parents).reshape(-1, width)
    tokens = write_columns(tokens, jnp.repeat(start, wanted) + search.step, new.reshape(-1, 1))
    tokens = tokens.reshape(batch, wanted, width)
    ends = (new[..., None] == eos_ids[:, None]).any(-1) | (length == limits[:, None])

    counted = ends & (jnp.arange(wanted)[None] < beams) & search.open[:, None]
    scores = jnp.where(counted, sums / length.astype(jnp.float32) ** penalty, -jnp.inf)
    ended = Beams(tokens=tokens, lengths=jnp.full_like(new, length), scores=scores)
    pool = jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), search.finished, ended)
    best = lax.top_k(pool.scores, beams)[1]
    finished = jax.tree.map(lambda x: _take(x, best), pool)
    scores = jnp.where(broken[:, None], jnp.nan, finished.scores)

    sums, going = lax.top_k(jnp.where(ends, -jnp.inf, sums), beams)
    # Sums only fall, so a live beam does best at the length that its penalty favours most.
    favoured = jnp.where(penalty > 0, limits, length).astype(jnp.float32)
    return _Search(
        tokens=_take(tokens, going),
        sums=sums,
        parents=_take(parents, going),
        finished=dataclasses.replace(finished, scores=scores),
        open=search.open & (sums[:, 0] / favoured**penalty > scores[:, -1]),
        step=length,
    )


def _take(array: Array, beams: Int[Array, "batch n"]) -> Array:
    return array[jnp.arange(len(array))[:, None], beams]


@program()
def _new_tokens(found: Beams, start: Int[Array, " batch"], pad_id: Int[Array, ""]) -> Beams:
    lengths, width = jnp.where(found.scores > -jnp.inf, found.lengths, 0), found.tokens.shape[-1]
    tokens = jax.vmap(read_columns, (1, None, None), 1)(found.tokens, start, width)
    real = jnp.arange(width)[None, None] < lengths[..., None]
    return Beams(tokens=jnp.where(real, tokens, pad_id), lengths=lengths, scores=found.scores)
