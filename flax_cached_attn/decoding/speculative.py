"""The speculative step: the target checks a draft in one prefill, and each row keeps its own.

The acceptance rule is that of Leviathan, Kalman and Matias (2023), which leaves the target's
distribution exactly as it is.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from flax_cached_attn.cache.operations import rewind
from flax_cached_attn.decoding.columns import read_columns, write_columns
from flax_cached_attn.decoding.proposals import Proposal, propose
from flax_cached_attn.decoding.state import LoopInputs, LoopState, emit
from flax_cached_attn.sampling.draws import draw, greedy
from flax_cached_attn.sampling.sampler import Sampler


def speculative_step(inputs: LoopInputs, state: LoopState) -> LoopState:
    return verify(inputs, *propose(inputs, state))


def verify(
    inputs: LoopInputs,
    state: LoopState,
    proposal: Proposal,
    allowed: UInt32[Array, "batch drafts+1 words"] | None = None,
) -> LoopState:
    """Emits the drafts that the target accepts, and one token more."""
    sampler, (drafts, counts, _) = inputs.sampler, proposal
    width = drafts.shape[1] + 1
    tokens = write_columns(state.tokens, state.total, drafts)
    lengths = state.busy(inputs.flush).astype(jnp.int32) + counts
    chunk = read_columns(tokens, state.fed, width)
    raw, cache = inputs.runner.feed_in_lockstep(state.cache, chunk, lengths, last_only=False)
    known = state.total[:, None] + jnp.arange(width, dtype=jnp.int32)[None]
    process = jax.vmap(sampler.process, (1, None, 1, 1, 1), 1)
    processed = process(raw, tokens, known, known - state.start[:, None], allowed)

    def compare() -> tuple[Array, Array]:
        chosen = greedy(processed)
        return _leading(chosen[:, :-1] == drafts, counts), chosen

    accepted, chosen = sampler.either(
        lambda: _accept_or_redraw(sampler, state.steps, processed, proposal), compare
    )
    after = emit(sampler, state, chosen, accepted + 1, raw, processed)
    fed = state.fed + lengths
    if not inputs.num_drafts:
        # These tokens were forced, so only a row that has ended can have been fed too many.
        return after.replace(cache=cache, fed=fed)

    kept = jnp.where(state.running, after.total - 1, fed)
    after = after.replace(
        cache=cache.changed(rewind, fed - kept),
        fed=kept,
        drafted=state.drafted + counts,
        accepted=state.accepted + jnp.minimum(accepted, after.total - state.total),
    )
    if inputs.drafter is None:
        return after
    wrong = jnp.maximum(after.draft_fed - kept, 0)
    draft_cache = after.draft_cache.changed(rewind, wrong)
    return after.replace(draft_cache=draft_cache, draft_fed=after.draft_fed - wrong)


def _leading(good: Bool[Array, "batch drafts"], counts: Int[Array, " batch"]) -> Array:
    """How many of each row's first `counts` are good before one is not."""
    numbers = jnp.arange(good.shape[1], dtype=jnp.int32)[None]
    return jnp.minimum(jnp.where(good, good.shape[1], numbers).min(-1), counts)


def accepts(uniform: Array, target: Array, draft: Array) -> Array:
    """Keeps a draft with probability `min(1, target / draft)`."""
    return uniform * draft < target


def _accept_or_redraw(
    sampler: Sampler,
    steps: Int[Array, " batch"],
    logits: Float[Array, "batch drafts+1 vocab"],
    proposal: Proposal,
) -> tuple[Int[Array, " batch"], Int[Array, "batch drafts+1"]]:
    """How many drafts each row keeps, and those followed by one more token."""
    drafts, counts, draft_logits = proposal
    target = jax.nn.softmax(logits)
    if draft_logits is None:
        proposed = jax.nn.one_hot(drafts, logits.shape[-1], dtype=jnp.float32)
    else:
        proposed = jax.nn.softmax(draft_logits)
    chances = (
        jnp.take_along_axis(p, drafts[..., None], axis=-1)[..., 0]
        for p in (target[:, :-1], proposed)
    )
    accepted = _leading(accepts(sampler.keys(steps, 1).uniform(drafts.shape), *chances), counts)

    rows = jnp.arange(len(drafts))
    following = target[rows, accepted]
    excess = jnp.maximum(following - proposed[rows, jnp.minimum(accepted, drafts.shape[1] - 1)], 0)
    rejected = (accepted < counts) & (excess.sum(-1) > 0)
    last = draw(sampler.keys(steps), jnp.log(jnp.where(rejected[:, None], excess, following)))
    return accepted, write_columns(jnp.pad(drafts, ((0, 0), (0, 1))), accepted, last[:, None])
