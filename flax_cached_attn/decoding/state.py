"""What the compiled loop carries, and the plain step that advances it.

A row's tokens so far, prompt included, are in `tokens[:total]`. Its cache holds the first `fed`
of them, which between steps is all but the last. A step feeds what is missing and emits what
follows, so one step serves the compiled loop, the stream and the last token of a returned cache.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from flax_cached_attn.cache.lockstep import Lockstep
from flax_cached_attn.decoding.columns import read_columns, write_columns
from flax_cached_attn.decoding.result import FinishReason
from flax_cached_attn.decoding.runner import Runner
from flax_cached_attn.sampling.sampler import Logits, Sampler

RUNNING = -1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class LoopInputs:
    """What stays the same from step to step.

    Attributes:
        flush: Whether a row that has ended still feeds its last token, for a returned cache.
        drafter: The draft model. `num_drafts` without one means prompt lookup.
        min_confidence: The draft model stops after a token to which it gave less probability.
        vocabulary: The target's. `draft_vocabulary` may be padded to another size.
    """

    runner: Runner
    sampler: Sampler
    flush: Bool[ArrayLike, ""]
    drafter: Runner | None = None
    min_confidence: Float[ArrayLike, ""] | None = None
    num_drafts: int = dataclasses.field(default=0, metadata={"static": True})
    vocabulary: int = dataclasses.field(default=0, metadata={"static": True})
    draft_vocabulary: int = dataclasses.field(default=0, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class LoopState:
    """What changes. Log-probabilities line up with `tokens`.

    Attributes:
        cache: A `Lockstep`, as is `draft_cache`.
        start: The length of each row's prompt.
        finish: A `FinishReason`, or `RUNNING`.
        steps: How many steps each row has made, which chooses its random numbers.
    """

    cache: Any = None
    draft_cache: Any = None
    tokens: Int[Array, "batch width"]
    logprobs: Float[Array, "batch width"]
    top_tokens: Int[Array, "batch width k"]
    top_logprobs: Float[Array, "batch width k"]
    start: Int[Array, " batch"]
    total: Int[Array, " batch"]
    fed: Int[Array, " batch"]
    draft_fed: Int[Array, " batch"]
    finish: Int[Array, " batch"]
    drafted: Int[Array, " batch"]
    accepted: Int[Array, " batch"]
    steps: Int[Array, " batch"]

    def replace(self, **changes: Any) -> "LoopState":
        return dataclasses.replace(self, **changes)

    def holding(self, cache: Any, draft_cache: Any = None) -> "LoopState":
        """With caches that are empty, or as a prefill has left them."""
        draft_cache = draft_cache and Lockstep.of_agreeing(draft_cache)
        return self.replace(cache=Lockstep.of_agreeing(cache), draft_cache=draft_cache)

    def without_caches(self) -> "LoopState":
        return self.replace(cache=None, draft_cache=None)

    @property
    def running(self) -> Bool[Array, " batch"]:
        return self.finish == RUNNING

    def busy(self, flush: Bool[ArrayLike, ""]) -> Bool[Array, " batch"]:
        """The rows that the next step has something to feed."""
        return self.running | (flush & (self.fed < self.total))

    def remaining(self, sampler: Sampler) -> Int[Array, " batch"]:
        limit = sampler.rows.max_new_tokens.astype(jnp.int32)
        return jnp.where(self.running, self.start + limit - self.total, 0)


def plain_step(inputs: LoopInputs, state: LoopState) -> LoopState:
    lengths = state.busy(inputs.flush).astype(jnp.int32)
    last = read_columns(state.tokens, state.fed, 1)
    logits, cache = inputs.runner.feed_in_lockstep(state.cache, last, lengths)
    return sample(inputs.sampler, state.replace(cache=cache, fed=state.fed + lengths), logits[:, 0])


def sample(sampler: Sampler, state: LoopState, logits: Logits) -> LoopState:
    """Emits one token for each running row."""
    processed = sampler.process(logits, state.tokens, state.total, state.total - state.start)
    token = sampler.choose(processed, state.steps)
    one = jnp.ones_like(token)
    return emit(sampler, state, token[:, None], one, logits[:, None], processed[:, None])


def emit(
    sampler: Sampler,
    state: LoopState,
    tokens: Int[Array, "batch n"],
    counts: Int[Array, " batch"],
    raw: Float[Array, "batch n vocab"],
    processed: Float[Array, "batch n vocab"],
) -> LoopState:
    """Appends each row's first `counts` tokens, or those up to whatever ends the row."""
    normalizer = jax.nn.logsumexp(raw, axis=-1)
    logprobs = jnp.take_along_axis(raw, tokens[..., None], axis=-1)[..., 0] - normalizer
    broken = ~(jnp.isfinite(normalizer) & jnp.isfinite(jax.nn.logsumexp(processed, axis=-1)))
    is_eos = (tokens[..., None] == sampler.rows.eos_ids[:, None]).any(-1)

    def first(flags: Array) -> Array:
        columns = jnp.arange(flags.shape[1], dtype=jnp.int32)[None]
        return jnp.where(flags, columns, flags.shape[1]).min(-1)

    remaining = state.remaining(sampler)
    offered = jnp.minimum(counts, remaining)
    counts = jnp.minimum(offered, jnp.minimum(first(broken), first(is_eos) + 1))
    reasons = FinishReason.EOS, FinishReason.NON_FINITE, FinishReason.LENGTH
    finish = jnp.select(
        [~state.running, first(is_eos) < counts, counts < offered, counts == remaining],
        [state.finish, *map(int, reasons)],
        RUNNING,
    )
    new = {"tokens": tokens, "logprobs": logprobs}
    if sampler.top_logprobs:
        best, ids = lax.top_k(raw, sampler.top_logprobs)
        new |= {"top_tokens": ids, "top_logprobs": best - normalizer[..., None]}
    return state.replace(
        **{name: write_columns(getattr(state, name), state.total, x) for name, x in new.items()},
        total=state.total + counts,
        finish=finish.astype(jnp.int32),
        steps=state.steps + state.running.astype(jnp.int32),
    )
