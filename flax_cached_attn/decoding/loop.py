"""The compiled programs of a generation, between its prefill and its result."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from flax_cached_attn.cache.operations import insert_rows, resize_cache
from flax_cached_attn.core.sharding import while_loop
from flax_cached_attn.decoding import proposals, speculative
from flax_cached_attn.decoding.columns import read_columns
from flax_cached_attn.decoding.proposals import Proposal
from flax_cached_attn.decoding.result import FinishReason, Generation
from flax_cached_attn.decoding.state import RUNNING, LoopInputs, LoopState, plain_step, sample
from flax_cached_attn.model.programs import program
from flax_cached_attn.sampling.sampler import Sampler

Step = Callable[[LoopInputs, LoopState], LoopState]


class Progress(NamedTuple):
    """What the host wants to know. It is a copy, which outlives the donation of the state."""

    state: LoopState
    done: Bool[Array, ""]
    out_of_room: Bool[Array, ""]


@program()
def begin(
    sampler: Sampler,
    prompts: Int[Array, "prompts width"],
    lengths: Int[Array, " prompts"],
    logits: Float[Array, "prompts vocab"],
    rows: Int[Array, " batch"],
) -> tuple[LoopState, Progress]:
    """The state after the first token, but for its caches. Row `i` follows prompt `rows[i]`."""
    tokens, lengths, zeros = prompts[rows], lengths[rows], jnp.zeros_like(rows)
    top = (*tokens.shape, sampler.top_logprobs)
    state = LoopState(
        tokens=tokens,
        logprobs=jnp.zeros(tokens.shape, jnp.float32),
        top_tokens=jnp.zeros(top, jnp.int32),
        top_logprobs=jnp.zeros(top, jnp.float32),
        start=lengths,
        total=lengths,
        fed=lengths,
        draft_fed=lengths,
        finish=zeros + RUNNING,
        drafted=zeros,
        accepted=zeros,
        steps=zeros,
    )
    state = sample(sampler, state, logits[rows])
    return state, _progress(state)


@program(donate_argnums=1)
def decode(
    inputs: LoopInputs,
    state: LoopState,
    steps: Int[Array, ""],
    room: Int[Array, ""],
    least_busy: Int[Array, ""],
) -> tuple[LoopState, Progress]:
    """Makes up to `steps` steps, while no row could pass `room` tokens.

    After the first step it goes on only while `least_busy` rows are busy.
    """

    def out_of_room(state: LoopState) -> Array:
        return (state.busy(inputs.flush) & (state.total + inputs.num_drafts >= room)).any()

    def goes_on(made: Array, state: LoopState) -> Array:
        enough = state.busy(inputs.flush).sum(dtype=jnp.int32) >= jnp.where(made, least_busy, 1)
        return enough & ~out_of_room(state) & (made < steps)

    def repeat(step: Step, condition: Callable[[LoopState], Any], carry: Any) -> Any:
        return while_loop(
            lambda carry: goes_on(*carry) & condition(carry[1]),
            lambda carry: (carry[0] + 1, step(inputs, carry[1])),
            carry,
        )

    def has_match(state: LoopState) -> Array:
        return proposals.look_up(inputs, state).counts.any()

    def by_turns(carry: Any) -> Any:
        # Two loops in place of a branch, at which XLA may copy the cache.
        carry = repeat(plain_step, lambda state: ~has_match(state), carry)
        return repeat(speculative.speculative_step, has_match, carry)

    if inputs.num_drafts and inputs.drafter is None:
        run = functools.partial(while_loop, lambda carry: goes_on(*carry), by_turns)
    else:
        step = plain_step if inputs.drafter is None else speculative.speculative_step
        run = functools.partial(repeat, step, lambda state: True)
    _, state = run((jnp.int32(0), state))
    return state, _progress(state, inputs.flush, out_of_room(state))


@program(donate_argnums=1)
def propose(inputs: LoopInputs, state: LoopState, forced: Proposal) -> tuple[LoopState, Proposal]:
    """The first half of a speculative step, after which the host checks its constraints."""
    return proposals.propose(inputs, state, forced)


@program(donate_argnums=1)
def verify(
    inputs: LoopInputs,
    state: LoopState,
    proposal: Proposal,
    allowed: UInt32[Array, "batch drafts+1 words"],
) -> tuple[LoopState, Progress]:
    """The second half."""
    state = speculative.verify(inputs, state, proposal, allowed)
    return state, _progress(state)


@program(donate_argnums=0)
def replace_rows(state: LoopState, rows: Int[Array, " n"], new: LoopState) -> LoopState:
    """Puts row `i` of `new` in row `rows[i]`, unless that is past the last."""
    old = state.without_caches()
    small = jax.tree.map(lambda x, y: x.at[rows].set(y, mode="drop"), old, new.without_caches())

    def inserted(held: Any, other: Any) -> Any:
        return held and held.changed(insert_rows, rows, other.cache)

    draft_cache = inserted(state.draft_cache, new.draft_cache)
    return small.replace(cache=inserted(state.cache, new.cache), draft_cache=draft_cache)


@program()
def end_rows(finish: Int[Array, " batch"], chosen: Bool[Array, " batch"]) -> Int[Array, " batch"]:
    return jnp.where(chosen & (finish == RUNNING), int(FinishReason.LENGTH), finish)


@program(static=(1, 2, 3))
def grow(state: LoopState, width: int, capacity: int, draft_capacity: int) -> LoopState:
    small = jax.tree.map(
        lambda x: _resized(x, width, 1) if x.ndim > 1 else x, state.without_caches()
    )
    draft_cache = state.draft_cache and state.draft_cache.changed(resize_cache, draft_capacity)
    return small.replace(cache=state.cache.changed(resize_cache, capacity), draft_cache=draft_cache)


@program()
def conclude(state: LoopState, reused: Int[Array, " batch"], pad_id: Int[Array, ""]) -> Generation:
    """The result, with as many columns as the state has."""
    lengths, width = state.total - state.start, state.tokens.shape[1]

    def new_part(array: Array, padding: Any) -> Array:
        # The last column is always padding, as every row has a prompt.
        real = jnp.arange(width)[None] < lengths[:, None]
        real = real.reshape(real.shape + (1,) * (array.ndim - 2))
        return jnp.where(real, read_columns(array, state.start, width), padding)

    has_top = state.top_tokens.shape[2] > 0
    return Generation(
        tokens=new_part(state.tokens, pad_id),
        lengths=lengths,
        logprobs=new_part(state.logprobs, 0),
        finish_reason=state.finish,
        reused=reused,
        drafted=state.drafted,
        accepted=state.accepted,
        top_tokens=new_part(state.top_tokens, pad_id) if has_top else None,
        top_logprobs=new_part(state.top_logprobs, 0) if has_top else None,
    )


@program(static=(1, 2), limit=32)
def resized(arrays: Any, size: int, axis: int) -> Any:
    """Cuts an axis to `size`, or repeats its end. No other program depends on that size."""
    return jax.tree.map(lambda x: _resized(x, size, axis) if x.ndim > axis else x, arrays)


def _resized(array: Array, size: int, axis: int) -> Array:
    if array.shape[axis] >= size:
        return jax.lax.slice_in_dim(array, 0, size, axis=axis)
    extra = [(0, (size - array.shape[axis]) * (i == axis)) for i in range(array.ndim)]
    return jnp.pad(array, extra, mode="edge" if array.size else "constant")


def _progress(state: LoopState, flush: Any = False, out_of_room: Any = False) -> Progress:
    copy = jax.tree.map(jnp.copy, state.without_caches())
    return Progress(copy, ~state.busy(flush).any(), jnp.asarray(out_of_room))
