"""The state of a generation, and the plain step that advances it.

A row's tokens so far, prompt included, are in `tokens[:total]`. Its cache holds the first `fed`
of them, which between steps is all but the last. A step feeds what is missing and emits what
follows, so one step serves the compiled loop, the stream and the last token of a returned cache.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from flax_cached_attn.generation.result import FinishReason
from flax_cached_attn.generation.runner import Runner
from flax_cached_attn.generation.sampling import Logits, Sampler

RUNNING = -1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """What stays the same from step to step.

    Attributes:
        flush: Whether a row that has ended still feeds its last token, for a returned cache.
        backend: The model's, for moving beams.
        drafter: The draft model. `num_drafts` without one means prompt lookup.
        vocabulary: The target's. `draft_vocabulary` may be padded to another size.
    """

    runner: Runner
    sampler: Sampler
    eos_ids: Int[Array | np.ndarray, " ids"]
    max_new_tokens: Int[ArrayLike, ""]
    flush: Bool[ArrayLike, ""]
    drafter: Runner | None = None
    backend: str = dataclasses.field(default="auto", metadata={"static": True})
    num_drafts: int = dataclasses.field(default=0, metadata={"static": True})
    vocabulary: int = dataclasses.field(default=0, metadata={"static": True})
    draft_vocabulary: int = dataclasses.field(default=0, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class State:
    """What changes. `start` is the prompt's length; `logprobs` lines up with `tokens`."""

    cache: Any
    draft_cache: Any
    tokens: Int[Array, "batch width"]
    logprobs: Float[Array, "batch width"]
    start: Int[Array, " batch"]
    total: Int[Array, " batch"]
    fed: Int[Array, " batch"]
    draft_fed: Int[Array, " batch"]
    finish: Int[Array, " batch"]
    drafted: Int[Array, " batch"]
    accepted: Int[Array, " batch"]
    step: Int[Array, ""]

    def replace(self, **changes: Any) -> "State":
        return dataclasses.replace(self, **changes)

    @property
    def running(self) -> Bool[Array, " batch"]:
        return self.finish == RUNNING

    def busy(self, job: Job) -> Bool[Array, " batch"]:
        """The rows that the next step has something to feed."""
        return self.running | (job.flush & (self.fed < self.total))

    def remaining(self, job: Job) -> Int[Array, " batch"]:
        return jnp.where(self.running, self.start + job.max_new_tokens - self.total, 0)


def window(array: Array, first: Int[Array, " batch"], width: int) -> Array:
    """`width` columns of each row, from its own `first`. Those past the end repeat the last."""
    columns = first[:, None] + jnp.arange(width, dtype=jnp.int32)[None]
    return jnp.take_along_axis(array, columns, axis=1, mode="clip")


def placed(array: Array, first: Int[Array, " batch"], new: Array) -> Array:
    """`array` with `new` in each row from its own `first`, as far as that fits."""
    columns = first[:, None] + jnp.arange(new.shape[1], dtype=jnp.int32)[None]
    return jnp.asarray(array).at[jnp.arange(len(array))[:, None], columns].set(new, mode="drop")


def plain_step(job: Job, state: State) -> State:
    lengths = state.busy(job).astype(jnp.int32)
    logits, cache = job.runner.feed(state.cache, window(state.tokens, state.fed, 1), lengths)
    return sample(job, state.replace(cache=cache, fed=state.fed + lengths), logits[:, 0])


def sample(job: Job, state: State, logits: Logits) -> State:
    """Emits one token for each running row."""
    processed = job.sampler.process(logits, state.tokens, state.total)
    token = job.sampler.choose(processed, state.step)
    one = jnp.ones_like(token)
    return emit(job, state, token[:, None], one, logits[:, None], processed[:, None])


def emit(
    job: Job,
    state: State,
    tokens: Int[Array, "batch n"],
    counts: Int[Array, " batch"],
    raw: Float[Array, "batch n vocab"],
    processed: Float[Array, "batch n vocab"],
) -> State:
    """Appends each row's first `counts` tokens, or those up to whatever ends the row."""
    normaliser = jax.nn.logsumexp(raw, axis=-1)
    logprobs = jnp.take_along_axis(raw, tokens[..., None], axis=-1)[..., 0] - normaliser
    broken = ~(jnp.isfinite(normaliser) & jnp.isfinite(jax.nn.logsumexp(processed, axis=-1)))
    is_eos = (tokens[..., None] == job.eos_ids[None, None]).any(-1)

    def first(flags: Array) -> Array:
        columns = jnp.arange(flags.shape[1], dtype=jnp.int32)[None]
        return jnp.where(flags, columns, flags.shape[1]).min(-1)

    remaining = state.remaining(job)
    offered = jnp.minimum(counts, remaining)
    counts = jnp.minimum(offered, jnp.minimum(first(broken), first(is_eos) + 1))
    finish = jnp.select(
        [~state.running, first(is_eos) < counts, counts < offered, counts == remaining],
        [
            state.finish,
            int(FinishReason.EOS),
            int(FinishReason.NON_FINITE),
            int(FinishReason.LENGTH),
        ],
        RUNNING,
    )
    return state.replace(
        tokens=placed(state.tokens, state.total, tokens),
        logprobs=placed(state.logprobs, state.total, logprobs),
        total=state.total + counts,
        finish=finish.astype(jnp.int32),
        step=state.step + 1,
    )
