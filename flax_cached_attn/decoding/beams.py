"""The compiled programs of beam search."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from flax_cached_attn.cache.operations import cache_lengths
from flax_cached_attn.cache.packed import PackedCache
from flax_cached_attn.core.columns import read_columns, write_columns
from flax_cached_attn.core.sharding import while_loop
from flax_cached_attn.decoding.beam_cache import follow_parents
from flax_cached_attn.decoding.result import Beams, FinishReason
from flax_cached_attn.decoding.runner import Runner
from flax_cached_attn.model.programs import program
from flax_cached_attn.sampling.sampler import Sampler


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Search:
    """Live beams with their summed log-probabilities, and the best finished ones."""

    tokens: Int[Array, "batch beam width"]
    sums: Float[Array, "batch beam"]
    parents: Int[Array, "batch beam"]
    finished: Beams
    open: Bool[Array, " batch"]
    step: Int[Array, ""]


@program(static=(5,))
def start(
    sampler: Sampler,
    logits: Float[Array, "batch vocab"],
    prompts: Int[Array, "batch width"],
    lengths: Int[Array, " batch"],
    penalty: Float[Array, ""],
    beams: int,
) -> Search:
    """The search after its first token."""
    batch = len(prompts)
    tokens = jnp.repeat(prompts[:, None], beams, axis=1)
    nothing, zeros = jnp.full((batch, beams), -jnp.inf, jnp.float32), jnp.zeros_like(tokens[..., 0])
    search = Search(
        tokens=tokens,
        sums=nothing.at[:, 0].set(0),  # at first, all beams are the same one
        parents=zeros,
        finished=Beams(tokens=tokens, lengths=zeros, scores=nothing, finish_reason=zeros),
        open=jnp.ones(batch, bool),
        step=jnp.int32(0),
    )
    return _extend(sampler, lengths, penalty, search, jnp.repeat(logits, beams, axis=0))


@program(static=(7,), donate_argnums=2)
def search_on(
    runner: Runner,
    sampler: Sampler,
    held: PackedCache,
    search: Search,
    lengths: Int[Array, " batch"],
    penalty: Float[Array, ""],
    steps: Int[Array, ""],
    backend: str,
) -> tuple[Search, Any]:
    """Makes up to `steps` steps, while the search of some prompt is open."""
    batch, beams, width = search.tokens.shape
    shared, last_step = cache_lengths(held.cache) - (search.step - 1), search.step + steps

    def step(carry: tuple[Search, Any]) -> tuple[Search, Any]:
        search, held = carry
        parents = (search.parents + beams * jnp.arange(batch, dtype=jnp.int32)[:, None]).ravel()
        held = held.changed(follow_parents, parents, shared, search.step - 1, backend)
        at = jnp.repeat(lengths, beams) + search.step - 1
        last = read_columns(search.tokens.reshape(-1, width), at, 1)
        (logits, _), held = runner.feed_packed(held, last, jnp.ones_like(at))
        return _extend(sampler, lengths, penalty, search, logits[:, 0]), held

    def goes_on(carry: tuple[Search, Any]) -> Array:
        return carry[0].open.any() & (carry[0].step < last_step)

    return while_loop(goes_on, step, (search, held))


def _extend(
    sampler: Sampler,
    prompt_lengths: Array,
    penalty: Array,
    search: Search,
    logits: Float[Array, "rows vocab"],
) -> Search:
    batch, beams, width = search.tokens.shape
    vocabulary, length = logits.shape[-1], search.step + 1
    known = jnp.repeat(prompt_lengths, beams) + search.step
    logprobs = sampler.process(
        jax.nn.log_softmax(logits), search.tokens.reshape(-1, width), known, known * 0 + search.step
    )
    eos_ids, limits = sampler.rows.eos_ids[::beams], sampler.rows.max_new_tokens[::beams]
    alive = search.sums[..., None] > -jnp.inf
    sums = jnp.where(alive, search.sums[..., None] + logprobs.reshape(batch, beams, -1), -jnp.inf)
    broken = search.open & ~((sums < jnp.inf).all((1, 2)) & jnp.isfinite(penalty))

    # Enough candidates that `beams` of them go on even if every EOS is among the best.
    wanted = min((1 + eos_ids.shape[1]) * beams, beams * vocabulary)
    sums, choices = lax.top_k(sums.reshape(batch, -1), wanted)
    parents, new = choices // vocabulary, choices % vocabulary
    tokens = _take(search.tokens, parents).reshape(-1, width)
    tokens = write_columns(
        tokens, jnp.repeat(prompt_lengths, wanted) + search.step, new.reshape(-1, 1)
    )
    tokens = tokens.reshape(batch, wanted, width)
    is_eos = (new[..., None] == eos_ids[:, None]).any(-1)
    ends = is_eos | (length == limits[:, None])

    counted = ends & (jnp.arange(wanted)[None] < beams) & search.open[:, None]
    scores = jnp.where(counted, sums / length.astype(jnp.float32) ** penalty, -jnp.inf)
    ended = Beams(
        tokens=tokens,
        lengths=jnp.full_like(new, length),
        scores=scores,
        finish_reason=jnp.where(is_eos, jnp.int32(FinishReason.EOS), int(FinishReason.LENGTH)),
    )
    pool = jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), search.finished, ended)
    best = lax.top_k(pool.scores, beams)[1]
    finished = jax.tree.map(lambda x: _take(x, best), pool)
    scores = jnp.where(broken[:, None], jnp.nan, finished.scores)

    sums, going = lax.top_k(jnp.where(ends, -jnp.inf, sums), beams)
    # Sums only fall, so a live beam does best at the length that its penalty favours most.
    favoured = jnp.where(penalty > 0, limits, length).astype(jnp.float32)
    return Search(
        tokens=_take(tokens, going),
        sums=sums,
        parents=_take(parents, going),
        finished=dataclasses.replace(finished, scores=scores),
        open=search.open & (sums[:, 0] / favoured**penalty > scores[:, -1]),
        step=length,
    )


def _take(array: Array, beams: Int[Array, "batch n"]) -> Array:
    return array[jnp.arange(len(array))[:, None], beams]
