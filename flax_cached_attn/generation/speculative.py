"""The speculative step: the target checks a draft in one prefill, and each row keeps its own.

The acceptance rule is that of Leviathan, Kalman and Matias (2023), which leaves the target's
distribution exactly as it is.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from flax_cached_attn.cache.operations import rewind
from flax_cached_attn.generation import drafts as sources
from flax_cached_attn.generation.sampling import draw, greedy
from flax_cached_attn.generation.state import Job, State, emit, placed, window


def speculative_step(job: Job, state: State) -> State:
    if job.drafter is None:
        drafts, counts = sources.look_up(job, state)
        draft_logits = None
    else:
        counts = sources.allowance(job, state)
        state, drafts, draft_logits = sources.ask_model(job, state, counts)

    width = job.num_drafts + 1
    tokens = placed(state.tokens, state.total, drafts)
    lengths = state.busy(job).astype(jnp.int32) + counts
    chunk = window(tokens, state.fed, width)
    raw, cache = job.runner.feed(state.cache, chunk, lengths, last_only=False)
    known = state.total[:, None] + jnp.arange(width, dtype=jnp.int32)[None]
    processed = jax.vmap(job.sampler.process, (1, None, 1), 1)(raw, tokens, known)

    if job.sampler.key is None:
        chosen = greedy(processed)
        accepted = _leading(chosen[:, :-1] == drafts, counts)
    else:
        accepted, last = _accept_or_redraw(job, state, processed, draft_logits, drafts, counts)
        chosen = placed(jnp.pad(drafts, ((0, 0), (0, 1))), accepted, last[:, None])
    after = emit(job, state, chosen, accepted + 1, raw, processed)

    fed = state.fed + lengths
    kept = jnp.where(state.running, after.total - 1, fed)
    after = after.replace(
        cache=rewind(cache, fed - kept),
        fed=kept,
        drafted=state.drafted + counts,
        accepted=state.accepted + jnp.minimum(accepted, after.total - state.total),
    )
    if job.drafter is None:
        return after
    wrong = jnp.maximum(after.draft_fed - kept, 0)
    draft_cache = rewind(after.draft_cache, wrong)
    return after.replace(draft_cache=draft_cache, draft_fed=after.draft_fed - wrong)


def _leading(good: Bool[Array, "batch drafts"], counts: Int[Array, " batch"]) -> Array:
    """How many of each row's first `counts` are good before one is not."""
    numbers = jnp.arange(good.shape[1], dtype=jnp.int32)[None]
    return jnp.minimum(jnp.where(good, good.shape[1], numbers).min(-1), counts)


def accepts(uniform: Array, target: Array, draft: Array) -> Array:
    """Keeps a draft with probability `min(1, target / draft)`."""
    return uniform * draft < target


def _accept_or_redraw(
    job: Job,
    state: State,
    logits: Float[Array, "batch drafts+1 vocab"],
    draft_logits: Float[Array, "batch drafts vocab"] | None,
    drafts: Int[Array, "batch drafts"],
    counts: Int[Array, " batch"],
) -> tuple[Int[Array, " batch"], Int[Array, " batch"]]:
    """How many drafts each row keeps, and the token that follows them."""
    target = jax.nn.softmax(logits)
    if draft_logits is None:
        proposal = jax.nn.one_hot(drafts, logits.shape[-1], dtype=jnp.float32)
    else:
        proposal = jax.nn.softmax(draft_logits)
    chances = (
        jnp.take_along_axis(p, drafts[..., None], axis=-1)[..., 0]
        for p in (target[:, :-1], proposal)
    )
    uniform = jax.random.uniform(job.sampler.key_for(state.step, 1), drafts.shape, jnp.float32)
    accepted = _leading(accepts(uniform, *chances), counts)

    rows = jnp.arange(len(drafts))
    following = target[rows, accepted]
    excess = jnp.maximum(following - proposal[rows, jnp.minimum(accepted, job.num_drafts - 1)], 0)
    rejected = (accepted < counts) & (excess.sum(-1) > 0)
    weights = jnp.where(rejected[:, None], excess, following)
    return accepted, draw(job.sampler.key_for(state.step), jnp.log(weights))
