"""What the compiled loop carries, and the plain step that advances it.

A row's tokens so far, prompt included, are in `tokens[:total]`. Its cache holds the first `fed`
of them, which between steps is all but the last, unless recurrent state has had to go back after a
wrong draft. A step feeds what is missing and emits what
follows, so one step serves the compiled loop, the stream and the last token of a returned cache.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from flax_cached_attn.core.columns import first_columns, read_columns, with_width, write_columns
from flax_cached_attn.decoding.inspection import ModelInfo
from flax_cached_attn.decoding.result import FinishReason
from flax_cached_attn.decoding.runner import Outputs, Runner
from flax_cached_attn.model.programs import program
from flax_cached_attn.sampling.sampler import Sampler

RUNNING = -1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class LoopInputs:
    """What stays the same from step to step.

    Attributes:
        flush: Whether a row that has ended still feeds its last token, for a returned cache.
        drafter: The draft model. `num_drafts` without one means prompt lookup.
        min_confidence: The draft model stops after a token to which it gave less probability.
        prefilled: The outputs for the prompts' last tokens, if the loop draws the first tokens.
        info: The target's, and `draft_info` the draft model's.
    """

    runner: Runner
    sampler: Sampler
    flush: Bool[ArrayLike, ""]
    drafter: Runner | None = None
    min_confidence: Float[ArrayLike, ""] | None = None
    prefilled: Outputs | None = None
    num_drafts: int = dataclasses.field(default=0, metadata={"static": True})
    info: ModelInfo = dataclasses.field(metadata={"static": True})
    draft_info: ModelInfo | None = dataclasses.field(default=None, metadata={"static": True})

    def replace(self, **changes: Any) -> "LoopInputs":
        return dataclasses.replace(self, **changes)

    @property
    def row_arguments(self) -> list[Any]:
        """What each model is given for each row."""
        return [runner and runner.per_row for runner in (self.runner, self.drafter)]

    def with_row_arguments(self, arguments: list[Any]) -> "LoopInputs":
        drafter = self.drafter and self.drafter.replace(**arguments[1])
        return self.replace(runner=self.runner.replace(**arguments[0]), drafter=drafter)

    def select(self, rows: Int[np.ndarray, " n"]) -> "LoopInputs":
        chosen = self.with_row_arguments(jax.tree.map(lambda x: x[rows], self.row_arguments))
        return chosen.replace(sampler=self.sampler.select(rows))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class LoopState:
    """What changes. Log-probabilities and `aux` line up with `tokens`.

    Attributes:
        cache: A `PackedCache`, as is `draft_cache`.
        start: The length of each row's prompt.
        finish: A `FinishReason`, or `RUNNING`.
        steps: How many steps each row has made, which chooses its random numbers.
    """

    cache: Any = None
    draft_cache: Any = None
    tokens: Int[Array, "batch width"]
    logprobs: Float[Array, "batch width"]
    top_tokens: Int[Array, "batch width k"] | None = None
    top_logprobs: Float[Array, "batch width k"] | None = None
    aux: Any = None
    start: Int[Array, " batch"]
    total: Int[Array, " batch"]
    fed: Int[Array, " batch"]
    draft_fed: Int[Array, " batch"]
    finish: Int[Array, " batch"]
    drafted: Int[Array, " batch"]
    accepted: Int[Array, " batch"]
    steps: Int[Array, " batch"]

    @classmethod
    def of_prompts(
        cls, tokens: Int[Any, "batch width"], lengths: Int[Any, " batch"], aux: Any, top: int
    ) -> "LoopState":
        """Before the first token, for `[batch, ...]` arrays like `aux` and `top` likeliest tokens.

        It is on the host if the prompts are.
        """
        xp = np if isinstance(tokens, np.ndarray) and isinstance(lengths, np.ndarray) else jnp
        zeros, likeliest = xp.zeros_like(lengths), (*tokens.shape, top)
        return cls(
            tokens=tokens,
            logprobs=xp.zeros(tokens.shape, np.float32),
            top_tokens=xp.zeros(likeliest, np.int32) if top else None,
            top_logprobs=xp.zeros(likeliest, np.float32) if top else None,
            aux=jax.tree.map(lambda x: xp.zeros(tokens.shape + x.shape[1:], x.dtype), aux),
            start=lengths,
            total=lengths,
            fed=lengths,
            draft_fed=lengths,
            finish=zeros + RUNNING,
            drafted=zeros,
            accepted=zeros,
            steps=zeros,
        )

    def replace(self, **changes: Any) -> "LoopState":
        return dataclasses.replace(self, **changes)

    @property
    def columns(self) -> dict[str, Any]:
        """The fields that have a value for each token."""
        names = "tokens", "logprobs", "top_tokens", "top_logprobs", "aux"
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    @property
    def most_likely(self) -> int:
        """How many of the likeliest tokens it records."""
        return 0 if self.top_tokens is None else self.top_tokens.shape[2]

    @property
    def holds_its_tokens(self) -> Bool[Array, " batch"]:
        """Whether a row's cache has the keys of `tokens[:fed]`, and nothing else."""
        return (self.finish != FinishReason.NON_FINITE) & (self.fed <= self.total)

    def idle(self, rows: int) -> "LoopState":
        """On the host: one like this for so many rows, all of which have ended."""
        return jax.tree.map(lambda x: np.zeros((rows, *x.shape[1:]), x.dtype), self)

    def reporting(self, most_likely: int) -> "LoopState":
        """On the host: with room for more of the likeliest tokens."""
        wider = {}
        for name, dtype in (("top_tokens", np.int32), ("top_logprobs", np.float32)):
            wider[name] = np.zeros((*self.tokens.shape, most_likely), dtype)
            wider[name][..., : self.most_likely] = self.columns.get(name, 0)
        return self.replace(**wider)

    def answers(self, width: int, pad_id: Any) -> dict[str, Any]:
        """The `columns` of the new tokens alone, padded to this width."""

        def new_part(padding: Any, array: Any) -> Any:
            part = read_columns(array, self.start, min(width, array.shape[1]))
            return with_width(first_columns(part, self.total - self.start, padding), width, padding)

        return {
            name: jax.tree.map(functools.partial(new_part, pad_id if "tokens" in name else 0), x)
            for name, x in self.columns.items()
        }

    def without_caches(self) -> "LoopState":
        return self.replace(cache=None, draft_cache=None)

    @property
    def running(self) -> Bool[Array, " batch"]:
        return self.finish == RUNNING

    def busy(self, flush: Bool[ArrayLike, ""]) -> Bool[Array, " batch"]:
        """The rows that the next step has something to feed."""
        return self.running | (flush & (self.fed < self.total))

    def is_out_of_room(self, inputs: LoopInputs, room: Any) -> Bool[Array, ""]:
        """Whether the next step could take a row past `room` tokens."""
        return (self.busy(inputs.flush) & (self.total + inputs.num_drafts >= room)).any()

    def remaining(self, sampler: Sampler) -> Int[Array, " batch"]:
        limit = sampler.rows.max_new_tokens.astype(jnp.int32)
        return jnp.where(self.running, self.start + limit - self.total, 0)


# Loops that differ only in their sampler share one trace of the model.
_feed = program(inline=True)(Runner.feed_packed)


def plain_step(inputs: LoopInputs, state: LoopState) -> LoopState:
    return sample(inputs.sampler, *feed_last(inputs, state))


def feed_last(inputs: LoopInputs, state: LoopState) -> tuple[LoopState, Outputs]:
    """Feeds the last token of each busy row."""
    lengths = state.busy(inputs.flush).astype(jnp.int32)
    last = read_columns(state.tokens, state.fed, 1)
    outputs, cache = _feed(inputs.runner, state.cache, last, lengths)
    return state.replace(cache=cache, fed=state.fed + lengths), outputs


def sample(sampler: Sampler, state: LoopState, outputs: Outputs) -> LoopState:
    """Emits one token for each running row, given `[batch, 1]` outputs."""
    logits = outputs.logits[:, 0]
    processed = sampler.process(logits, state.tokens, state.total, state.total - state.start)
    token = sampler.choose(processed, state.steps)
    processed = outputs.logits if processed is logits else processed[:, None]  # to be checked once
    return emit(sampler, state, token[:, None], jnp.ones_like(token), outputs, processed)


def emit(
    sampler: Sampler,
    state: LoopState,
    tokens: Int[Array, "batch n"],
    counts: Int[Array, " batch"],
    outputs: Outputs,
    processed: Float[Array, "batch n vocab"],
) -> LoopState:
    """Appends each row's first `counts` tokens, or those up to whatever ends the row."""
    reported = sampler.reported(outputs.logits, processed)
    peak = sampler.peak(reported)
    greatest, log_mass = peak.logit[..., None], peak.log_mass[..., None]
    chosen = jnp.take_along_axis(reported, tokens[..., None], axis=-1)
    logprobs, broken = (chosen - greatest - log_mass)[..., 0], jnp.isnan(log_mass[..., 0])
    for logits in (x for x in (outputs.logits, processed) if x is not reported):
        broken |= ~sampler.peak(logits).is_usable
    is_eos = (tokens[..., None] == sampler.rows.eos_ids[:, None]).any(-1)

    def first(flags: Array) -> Array:
        columns = jnp.arange(flags.shape[1], dtype=jnp.int32)[None]
        return jnp.where(flags, columns, flags.shape[1]).min(-1)

    remaining = state.remaining(sampler)
    offered = jnp.minimum(counts, remaining)
    counts = jnp.minimum(offered, jnp.minimum(first(broken), first(is_eos) + 1))
    # Unlike `jnp.select`, this has no reduction, which would be one more kernel on a GPU.
    finish = jnp.where(counts == remaining, int(FinishReason.LENGTH), RUNNING)
    finish = jnp.where(counts < offered, int(FinishReason.NON_FINITE), finish)
    finish = jnp.where(first(is_eos) < counts, int(FinishReason.EOS), finish)
    finish = jnp.where(state.running, finish, state.finish)
    new = {"tokens": tokens, "logprobs": logprobs, "aux": outputs.aux}
    if state.top_tokens is not None:
        best, ids = lax.top_k(reported, state.top_tokens.shape[-1])
        new |= {"top_tokens": ids, "top_logprobs": best - greatest - log_mass}
    new = {name: new[name] for name in state.columns}
    return state.replace(
        **jax.tree.map(lambda old, x: write_columns(old, state.total, x), state.columns, new),
        total=state.total + counts,
        finish=finish.astype(jnp.int32),
        steps=state.steps + state.running.astype(jnp.int32),
    )
