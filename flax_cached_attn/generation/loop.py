"""The compiled programs of a generation, between its prefill and its result."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from flax_cached_attn._sharding import while_loop
from flax_cached_attn.cache.operations import resize_cache
from flax_cached_attn.generation.drafts import look_up
from flax_cached_attn.generation.programs import program
from flax_cached_attn.generation.result import Generation
from flax_cached_attn.generation.speculative import speculative_step
from flax_cached_attn.generation.state import RUNNING, Job, State, plain_step, sample, window


class Progress(NamedTuple):
    """A copy of what the host wants to know, which outlives the donation of the state."""

    tokens: Int[Array, "batch width"]
    start: Int[Array, " batch"]
    total: Int[Array, " batch"]
    finish: Int[Array, " batch"]
    done: Bool[Array, ""]
    cramped: Bool[Array, ""]


@program()
def begin(
    job: Job,
    prompts: Int[Array, "prompts width"],
    lengths: Int[Array, " prompts"],
    logits: Float[Array, "prompts vocab"],
    rows: Int[Array, " batch"],
) -> tuple[State, Progress]:
    """The state after the first token, but for its caches. Row `i` follows prompt `rows[i]`."""
    lengths, zeros = lengths[rows], jnp.zeros_like(rows)
    state = State(
        cache=None,
        draft_cache=None,
        tokens=prompts[rows],
        logprobs=jnp.zeros((len(rows), prompts.shape[1]), jnp.float32),
        start=lengths,
        total=lengths,
        fed=lengths,
        draft_fed=lengths,
        finish=zeros + RUNNING,
        drafted=zeros,
        accepted=zeros,
        step=jnp.int32(0),
    )
    state = sample(job, state, logits[rows])
    return state, _progress(job, state, jnp.bool_(False))


@program(donate_argnums=1)
def decode(
    job: Job, state: State, steps: Int[Array, ""], room: Int[Array, ""]
) -> tuple[State, Progress]:
    """Makes up to `steps` steps, while a row is busy and none could pass `room` tokens."""
    first = state.step

    def cramped(state: State) -> Array:
        return (state.busy(job) & (state.total + job.num_drafts >= room)).any()

    def goes_on(state: State) -> Array:
        return state.busy(job).any() & ~cramped(state) & (state.step - first < steps)

    def repeat(step: Callable[[Job, State], State], condition: Any, state: State) -> State:
        return while_loop(
            lambda state: goes_on(state) & condition(state), functools.partial(step, job), state
        )

    def has_match(state: State) -> Array:
        return look_up(job, state)[1].any()

    def by_turns(job: Job, state: State) -> State:
        # Two loops in place of a branch, at which XLA may copy the cache.
        state = repeat(plain_step, lambda state: ~has_match(state), state)
        return repeat(speculative_step, has_match, state)

    step = speculative_step if job.drafter else by_turns if job.num_drafts else plain_step
    state = repeat(step, lambda state: True, state)
    return state, _progress(job, state, cramped(state))


@program(static=(1, 2, 3))
def grow(state: State, width: int, capacity: int, draft_capacity: int) -> State:
    extra = ((0, 0), (0, width - state.tokens.shape[1]))
    draft_cache = state.draft_cache and resize_cache(state.draft_cache, draft_capacity)
    return state.replace(
        cache=resize_cache(state.cache, capacity),
        draft_cache=draft_cache,
        tokens=jnp.pad(state.tokens, extra),
        logprobs=jnp.pad(state.logprobs, extra),
    )


@program()
def conclude(state: State, reused: Int[Array, " batch"], pad_id: Int[Array, ""]) -> Generation:
    """The result, with as many columns as the state has."""
    lengths, width = state.total - state.start, state.tokens.shape[1]
    # The last column is always padding, as every row has a prompt.
    real = jnp.arange(width)[None] < lengths[:, None]
    return Generation(
        tokens=jnp.where(real, window(state.tokens, state.start, width), pad_id),
        lengths=lengths,
        logprobs=jnp.where(real, window(state.logprobs, state.start, width), 0),
        finish_reason=state.finish,
        reused=reused,
        drafted=state.drafted,
        accepted=state.accepted,
    )


@program(static=(1,), limit=32)
def resized(arrays: Any, width: int) -> Any:
    """Cuts the last axis to `width`, or repeats its end. No other program depends on that size."""

    def resize(array: Array) -> Array:
        extra = [(0, 0)] * (array.ndim - 1) + [(0, max(width - array.shape[-1], 0))]
        return jnp.pad(array[..., :width], extra, mode="edge")

    return jax.tree.map(resize, arrays)


def _progress(job: Job, state: State, cramped: Array) -> Progress:
    copies = map(jnp.copy, (state.tokens, state.start, state.total, state.finish))
    return Progress(*copies, ~state.busy(job).any(), cramped)  # type: ignore[call-arg]
