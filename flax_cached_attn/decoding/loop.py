"""The compiled programs of a generation, between its prefill and its result."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, UInt32

from flax_cached_attn.cache.operations import resize_cache
from flax_cached_attn.cache.packed import PackedCache
from flax_cached_attn.core.columns import with_width
from flax_cached_attn.core.sharding import while_loop
from flax_cached_attn.decoding import proposals, sizes, speculative
from flax_cached_attn.decoding.caches import inserted, set_rows
from flax_cached_attn.decoding.counters_loop import while_loop_with_joined
from flax_cached_attn.decoding.proposals import Proposal
from flax_cached_attn.decoding.runner import Outputs
from flax_cached_attn.decoding.state import LoopInputs, LoopState, feed_last, plain_step, sample
from flax_cached_attn.model.programs import Program, program
from flax_cached_attn.sampling.sampler import Sampler

Step = Callable[[LoopInputs, LoopState], LoopState]
# The target's, and the draft model's.
Caches = tuple[PackedCache, PackedCache | None]


def _on_state(function: Callable[..., tuple[LoopState, Any]]) -> Program:
    """A program of `(inputs, caches, state, ...)` that uses up only the caches.

    The rest of the state is small, and the host may still be reading it.
    """

    @functools.wraps(function)
    def run(inputs: LoopInputs, caches: Caches, state: LoopState, *args: Any) -> Any:
        whole = state.replace(cache=caches[0], draft_cache=caches[1])
        state, result = function(inputs, whole, *args)
        return (state.cache, state.draft_cache), state.without_caches(), result

    del run.__wrapped__  # JAX would read the other signature.
    return program(donate_argnums=1)(run)


@program()
def begin(
    sampler: Sampler,
    prompts: Int[Array, "prompts width"],
    lengths: Int[Array, " prompts"],
    last: Outputs,
    rows: Int[Array, " batch"],
) -> LoopState:
    """The state after the first token, but for its caches. Row `i` follows prompt `rows[i]`."""
    last = last.map(lambda x: x[rows])
    state = LoopState.of_prompts(prompts[rows], lengths[rows], last.aux, sampler.top_logprobs)
    return sample(sampler, state, last.map(lambda x: x[:, None]))


@_on_state
def decode(
    inputs: LoopInputs,
    state: LoopState,
    steps: Int[Array, ""],
    room: Int[Array, ""],
    least_busy: Int[Array, ""],
) -> tuple[LoopState, None]:
    """Makes up to `steps` steps, while no row could pass `room` tokens.

    After the first step it goes on only while `least_busy` rows are busy.
    """

    # On an accelerator each counter would be a kernel of its own, and some a copy too.
    loop: Callable[..., Any] = while_loop
    if sizes.on_accelerator():
        loop = functools.partial(while_loop_with_joined, state.total)

    def goes_on(made: Array, state: LoopState) -> Array:
        enough = state.busy(inputs.flush).sum(dtype=jnp.int32) >= jnp.where(made, least_busy, 1)
        return enough & ~state.is_out_of_room(inputs, room) & (made < steps)

    def repeat(step: Step, condition: Callable[[LoopState], Any], carry: Any) -> Any:
        return loop(
            lambda carry: goes_on(*carry) & condition(carry[1]),
            lambda carry: (carry[0] + 1, step(inputs, carry[1])),
            carry,
        )

    def has_match(state: LoopState) -> Array:
        lags = state.busy(inputs.flush) & (state.total - state.fed > 1)
        return proposals.look_up(inputs, state).counts.any() | lags.any()

    def by_turns(carry: Any) -> Any:
        # Two loops in place of a branch, at which XLA may copy the cache.
        carry = repeat(plain_step, lambda state: ~has_match(state), carry)
        return repeat(speculative.speculative_step, has_match, carry)

    def from_prompts(carry: tuple[Array, LoopState, Outputs]) -> tuple[Array, LoopState, Outputs]:
        """A plain step. The first step feeds nothing, and samples from the prefill's outputs."""
        made, state, outputs = carry
        start = (state.fed < state.total).any(), state, outputs
        # The model runs in a loop of one round or none, since XLA may copy the cache at a branch.
        _, state, outputs = while_loop(
            lambda x: x[0], lambda x: (jnp.bool_(False), *feed_last(inputs, x[1])), start
        )
        return made + 1, sample(inputs.sampler, state, outputs), outputs

    if inputs.prefilled is not None:
        first = jnp.int32(0), state, inputs.prefilled.map(lambda x: x[:, None])
        return while_loop(lambda carry: goes_on(*carry[:2]), from_prompts, first)[1], None
    if inputs.num_drafts and inputs.drafter is None:
        run = functools.partial(while_loop, lambda carry: goes_on(*carry), by_turns)
    else:
        step = plain_step if inputs.drafter is None else speculative.speculative_step
        run = functools.partial(repeat, step, lambda state: True)
    return run((jnp.int32(0), state))[1], None


@_on_state
def propose(inputs: LoopInputs, state: LoopState, forced: Proposal) -> tuple[LoopState, Proposal]:
    """The first half of a speculative step, after which the host checks its constraints."""
    return proposals.propose(inputs, state, forced)


@_on_state
def verify(
    inputs: LoopInputs,
    state: LoopState,
    proposal: Proposal,
    allowed: UInt32[Array, "batch drafts+1 words"],
) -> tuple[LoopState, None]:
    """The second half."""
    return speculative.verify(inputs, state, proposal, allowed), None


@program(donate_argnums=0)
def replace_rows(
    caches: Caches, state: LoopState, rows: Int[Array, " n"], new_caches: Caches, new: LoopState
) -> tuple[Caches, LoopState]:
    """Puts new row `i` in row `rows[i]`, unless that is past the last."""
    target, draft = (inserted(old, rows, x) for old, x in zip(caches, new_caches, strict=True))
    return (target, draft), set_rows(state, rows, new)


@program(static=(2, 3))
def grow(
    caches: Caches, state: LoopState, width: int, capacities: tuple[int, ...]
) -> tuple[Caches, LoopState]:
    both = zip(caches, capacities, strict=True)
    target, draft = (packed and packed.changed(resize_cache, size) for packed, size in both)
    wider = jax.tree.map(lambda x: with_width(x, width), state.columns)
    return (target, draft), state.replace(**wider)  # type: ignore[return-value]
