"""Where speculative tokens come from: a smaller model, or the row's own text."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from flax_cached_attn._checks import count
from flax_cached_attn.generation.runner import Layout
from flax_cached_attn.generation.state import Job, State, placed, window
from flax_cached_attn.model import Method

# Prompt lookup takes the longest match in this range. One token predicts too little to pay.
_SHORTEST_MATCH, _LONGEST_MATCH = 2, 6
MAX_DRAFT_TOKENS = 1024
# Embedding tables are padded to a round size. Two that differ by more have other tokenizers.
_MOST_PADDING = 4096


@dataclasses.dataclass(frozen=True, eq=False)
class Draft:
    """A smaller model with the same tokenizer, which proposes `num_tokens` at a time.

    `method`, `model_kwargs` and `row_kwargs` are as for `generate`, and are this model's own.
    """

    model: nn.Module
    variables: Mapping[str, Any] = dataclasses.field(repr=False)
    num_tokens: int = 4
    _: dataclasses.KW_ONLY
    method: Method = None
    model_kwargs: Mapping[str, Any] | None = None
    row_kwargs: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        count("num_tokens", self.num_tokens, maximum=MAX_DRAFT_TOKENS)


@dataclasses.dataclass(frozen=True)
class PromptLookup:
    """Proposes the `num_tokens` that followed the row's last few tokens when they came before."""

    num_tokens: int = 4

    def __post_init__(self) -> None:
        count("num_tokens", self.num_tokens, maximum=MAX_DRAFT_TOKENS)


def check_pair(target: Layout, draft: Layout | None, num_tokens: int) -> None:
    if draft is not None and abs(draft.vocabulary - target.vocabulary) > _MOST_PADDING:
        raise ValueError(
            f"The draft model has a vocabulary of {draft.vocabulary} and the target one of "
            f"{target.vocabulary}, so their token ids differ. Use a draft with the same tokenizer."
        )
    for name, layout in (("target", target), ("draft", draft)):
        for path, entry in layout.entries.items() if layout else ():
            if entry.rewind_limit is not None and entry.rewind_limit < num_tokens:
                raise ValueError(
                    f"Rejecting {num_tokens} drafts rewinds the cache as far, but the {name}'s "
                    + (
                        f"ring at '{path}' has `rewind_slack={entry.rewind_limit}`. Raise that, "
                        "or lower `num_tokens`."
                        if entry.holds_keys
                        else f"recurrent state at '{path}' cannot be rewound. Use no `draft`."
                    )
                )


def allowance(job: Job, state: State) -> Int[Array, " batch"]:
    """How many drafts a row has room for, beside the token that the target adds."""
    return jnp.clip(state.remaining(job) - 1, 0, job.num_drafts)


def look_up(job: Job, state: State) -> tuple[Int[Array, "batch drafts"], Int[Array, " batch"]]:
    """Drafts from each row's own tokens, and how many it has."""
    tokens, total = state.tokens, state.total[:, None]
    width = tokens.shape[1]
    ends = jnp.arange(width, dtype=jnp.int32)[None]
    matching, length = ends < total - 1, jnp.zeros_like(tokens)
    for back in range(_LONGEST_MATCH):
        recent = jnp.take_along_axis(tokens, total - 1 - back, axis=1, mode="clip")
        matching &= (ends >= back) & (jnp.roll(tokens, back, axis=1) == recent)
        length += matching.astype(length.dtype)
    best = (length * width + ends).max(-1, keepdims=True)  # the longest, then the latest
    source = best % width + 1
    # A match that runs into the present is a cycle, which goes on as it began.
    steps = jnp.arange(job.num_drafts, dtype=jnp.int32)[None] % jnp.maximum(total - source, 1)
    drafts = jnp.take_along_axis(tokens, source + steps, axis=1, mode="clip")
    return drafts, jnp.where(best[:, 0] // width >= _SHORTEST_MATCH, allowance(job, state), 0)


def ask_model(
    job: Job, state: State, counts: Int[Array, " batch"]
) -> tuple[State, Int[Array, "batch drafts"], Float[Array, "batch drafts vocab"]]:
    """Drafts from the draft model, and the processed logits that they were drawn from."""

    def propose(state: State, number: Any, width: int = 1) -> tuple[State, Array]:
        assert job.drafter is not None
        known = state.total + number
        lengths = jnp.where(number < counts, known - state.draft_fed, 0)
        unseen = window(state.tokens, state.draft_fed, width)
        unseen = jnp.where(unseen < job.draft_vocabulary, unseen, 0)
        logits, cache = job.drafter.feed(state.draft_cache, unseen, lengths)
        # Negative padding cuts off the ids that only the draft has.
        extra = [(0, 0, 0), (0, job.vocabulary - job.draft_vocabulary, 0)]
        logits = lax.pad(logits[:, 0], jnp.float32(-jnp.inf), extra)
        logits = job.sampler.process(logits, state.tokens, known)
        # Any proposal keeps the result exact, so a draft that has failed only guesses.
        logits = jnp.where(jnp.isfinite(jax.nn.logsumexp(logits, -1, keepdims=True)), logits, 0)
        token = job.sampler.choose(logits, state.step, 2 + number)
        tokens = placed(state.tokens, known, token[:, None])
        fed = state.draft_fed + lengths
        return state.replace(tokens=tokens, draft_cache=cache, draft_fed=fed), logits

    # After a fully accepted round the draft model has not yet seen its own last token.
    own, first = propose(state.replace(cache=None), jnp.int32(0), width=2)
    own, rest = lax.scan(propose, own, jnp.arange(1, job.num_drafts, dtype=jnp.int32))
    logits = jnp.concatenate([first[None], rest]).swapaxes(0, 1)
    return own.replace(cache=state.cache), window(own.tokens, own.total, job.num_drafts), logits
