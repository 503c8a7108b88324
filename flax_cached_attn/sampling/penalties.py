"""Changes to logits that depend on a row's options and its tokens so far."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, UInt32

Logits = Float[Array, "batch vocab"]


def add_bias(logits: Logits, ids: Int[Array, "batch n"], bias: Float[Array, "batch n"]) -> Logits:
    return logits.at[_where(logits, ids, ids >= 0)].add(bias, mode="drop")


def ban(logits: Logits, ids: Int[Array, "batch n"], chosen: Bool[Array, "batch #n"]) -> Logits:
    return logits.at[_where(logits, ids, chosen & (ids >= 0))].set(-jnp.inf, mode="drop")


def penalize_repeats(
    logits: Logits,
    tokens: Int[Array, "batch width"],
    lengths: Int[Array, " batch"],
    penalty: Float[Array, "batch 1"],
) -> Logits:
    seen = _where(logits, tokens, jnp.arange(tokens.shape[1])[None] < lengths[:, None])
    old = logits[seen]
    return logits.at[seen].set(jnp.where(old < 0, old * penalty, old / penalty), mode="drop")


def penalize_answer(
    logits: Logits,
    tokens: Int[Array, "batch width"],
    in_answer: Bool[Array, "batch width"],
    presence: Float[ArrayLike, "#batch 1"],
    frequency: Float[ArrayLike, "#batch 1"],
) -> Logits:
    """Subtracts `presence` once from each token of the answer, and `frequency` each time."""
    seen = _where(logits, tokens, in_answer)
    logits = logits.at[seen].set(logits[seen] - presence, mode="drop")
    return logits.at[seen].add(-jnp.broadcast_to(frequency, tokens.shape), mode="drop")


def ban_repeated_ngrams(
    logits: Logits,
    tokens: Int[Array, "batch width"],
    lengths: Int[Array, " batch"],
    size: Int[Array, "batch 1"],
) -> Logits:
    """Bans each token that once followed the row's last `size - 1` tokens."""
    columns, lengths = jnp.arange(tokens.shape[1], dtype=jnp.int32)[None], lengths[:, None]

    def compare(back: Array, follows: Array) -> Array:
        recent = jnp.take_along_axis(tokens, lengths - back, axis=1, mode="clip")
        return follows & ((back >= size) | (jnp.roll(tokens, back, axis=1) == recent))

    candidates = (size > 0) & (columns >= size - 1) & (columns < lengths)
    longest = jnp.minimum(size.max(), tokens.shape[1])
    return ban(logits, tokens, lax.fori_loop(jnp.int32(1), longest, compare, candidates))


def keep_allowed(logits: Logits, allowed: UInt32[Array, "batch words"]) -> Logits:
    """Token `t` is allowed if bit `t % 32` of word `t // 32` is set."""
    bits = (allowed[..., None] >> jnp.arange(32, dtype=jnp.uint32)[None, None]) & jnp.uint32(1)
    return jnp.where(bits.reshape(len(logits), -1)[:, : logits.shape[1]] != 0, logits, -jnp.inf)


def _where(logits: Logits, ids: Array, chosen: Array) -> tuple[Array, Array]:
    """An index of the chosen ids in each row. The others are out of range."""
    return jnp.arange(len(logits))[:, None], jnp.where(chosen, ids, logits.shape[1])
