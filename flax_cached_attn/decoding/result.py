"""What generation returns."""

import dataclasses
import enum
from typing import Any

import jax
from jaxtyping import Array, Bool, Float, Int


class FinishReason(enum.IntEnum):
    """Why a row ended."""

    LENGTH = 0
    """It reached `max_new_tokens`."""
    EOS = 1
    """It gave an `eos_id`."""
    NON_FINITE = 2
    """Its logits held NaN or infinity, or a traced input was invalid. No token was drawn."""
    STOP = 3
    """Its text reached a stop string, or its grammar was complete."""
    ERROR = 4
    """An engine could not go on with it. Its last update's `error` says why."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Generation:
    """The result of `generate`; a pytree.

    Attributes:
        tokens: New tokens only: the EOS is kept, and `pad_id` follows it.
        lengths: How many, counting the EOS.
        logprobs: Theirs, as `logprobs_mode` says; 0 after the end.
        finish_reason: `FinishReason` codes.
        reused: Prompt tokens that a prefix cache supplied.
        drafted: Tokens that a draft proposed.
        accepted: Those of them that are in `tokens`.
        cache: With `return_cache`, one that holds the prompt and every returned token.
        top_tokens: With `top_logprobs=k`, the `k` likeliest tokens at each step, best first.
        top_logprobs: Theirs.
        aux: With `has_aux`, what the model gave at the position that predicted each token.
    """

    tokens: Int[Array, "batch max_new_tokens"]
    lengths: Int[Array, " batch"]
    logprobs: Float[Array, "batch max_new_tokens"]
    finish_reason: Int[Array, " batch"]
    reused: Int[Array, " batch"]
    drafted: Int[Array, " batch"]
    accepted: Int[Array, " batch"]
    cache: Any = None
    top_tokens: Int[Array, "batch max_new_tokens k"] | None = None
    top_logprobs: Float[Array, "batch max_new_tokens k"] | None = None
    aux: Any = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Beams:
    """The result of `beam_search`, best first; a pytree.

    Attributes:
        tokens: New tokens only: the EOS is kept, and `pad_id` follows it.
        lengths: How many, counting the EOS.
        scores: The sum of log-probabilities over `length ** length_penalty`. `-inf` where there
            are fewer sequences than beams, and NaN for a prompt whose logits were not finite.
        finish_reason: `FinishReason` codes: `EOS`, `LENGTH` or, for every beam of a prompt whose
            logits were not finite, `NON_FINITE`.
    """

    tokens: Int[Array, "batch beam max_new_tokens"]
    lengths: Int[Array, "batch beam"]
    scores: Float[Array, "batch beam"]
    finish_reason: Int[Array, "batch beam"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Scores:
    """The result of `score`; a pytree.

    Attributes:
        logprobs: Of each token of a continuation; 0 after its end.
        is_greedy: Whether greedy decoding would give the continuation.
        entropy: With `entropy=True`, that of the distribution from which each token is drawn.
        aux: With `has_aux`, what the model gave at the position that predicts each token.
    """

    logprobs: Float[Array, "batch longest"]
    is_greedy: Bool[Array, " batch"]
    entropy: Float[Array, "batch longest"] | None = None
    aux: Any = None


# Serialized programs name these types, so the names must not change. No type has static fields.
for _result in (Generation, Beams, Scores):
    jax.export.register_pytree_node_serialization(
        _result,
        serialized_name=f"flax_cached_attn.{_result.__name__}",
        serialize_auxdata=lambda static_fields: b"",
        deserialize_auxdata=lambda serialized: (),
    )
