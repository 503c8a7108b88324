"""The speculative step: the target checks a draft in one prefill, and each row keeps its own.

The acceptance rule is that of Leviathan, Kalman and Matias (2023), which leaves the target's
distribution exactly as it is.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from flax_cached_attn.cache.operations import rewind, taken_back
from flax_cached_attn.core.columns import read_columns, write_columns
from flax_cached_attn.decoding.proposals import Proposal, propose
from flax_cached_attn.decoding.state import LoopInputs, LoopState, emit
from flax_cached_attn.sampling.draws import draw
from flax_cached_attn.sampling.sampler import Sampler


def check_width(num_drafts: int, is_recurrent: bool) -> int:
    """The most tokens that the check of a draft feeds."""
    return num_drafts * (2 if is_recurrent else 1) + 1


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
    width, unfed = (
        drafts.shape[1] + 1,
        jnp.where(state.busy(inputs.flush), state.total - state.fed, 0),
    )
    # Recurrent state cannot go back to the middle of a pass. After a wrong draft it goes back to
    # the start, and what was accepted is fed again with the next check.
    refeeds = inputs.info.is_recurrent and inputs.num_drafts > 0
    size = check_width(inputs.num_drafts, True) if refeeds else width
    counts = jnp.minimum(counts, size - unfed)
    proposal, tokens = (
        proposal._replace(counts=counts),
        write_columns(state.tokens, state.total, drafts),
    )
    chunk, fed = read_columns(tokens, state.fed, size), state.fed + unfed + counts
    outputs, cache = inputs.runner.feed_packed(state.cache, chunk, unfed + counts, last_only=False)
    if refeeds:
        outputs = outputs.map(lambda x: read_columns(x, jnp.maximum(unfed - 1, 0), width))
    known = state.total[:, None] + jnp.arange(width, dtype=jnp.int32)[None]
    process = jax.vmap(sampler.process, (1, None, 1, 1, 1), 1)
    processed = process(outputs.logits, tokens, known, known - state.start[:, None], allowed)

    def compare() -> tuple[Array, Array]:
        chosen = sampler.peak(processed).token
        return _leading(chosen[:, :-1] == drafts, counts), chosen

    accepted, chosen = sampler.either(
        lambda: _accept_or_redraw(sampler, state.steps, processed, proposal), compare
    )
    after = emit(sampler, state, chosen, accepted + 1, outputs, processed)
    if not inputs.num_drafts:
        # These tokens were forced, so only a row that has ended can have been fed too many.
        return after.replace(cache=cache, fed=fed)

    kept = jnp.where(state.running, after.total - 1, fed)
    if refeeds:
        kept = jnp.where(kept == fed, fed, state.fed)
    after = after.replace(
        cache=cache.changed(taken_back, fed - kept, state.cache.cache),
        fed=kept,
        drafted=state.drafted + counts,
        accepted=state.accepted + jnp.minimum(accepted, after.total - state.total),
    )
    if inputs.draft_info is None or inputs.draft_info.is_recurrent:
        return after
    wrong = jnp.where(state.running, jnp.maximum(after.draft_fed - (after.total - 1), 0), 0)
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
    remaining = jnp.where(rejected[:, None], excess, following)
    last = draw(sampler.keys(steps), jnp.log(remaining), sampler.backend)
    return accepted, write_columns(jnp.pad(drafts, ((0, 0), (0, 1))), accepted, last[:, None])
