"""Top-k and top-p filtering of logits whose peak is 0. Nothing is sorted."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

Logits = Float[Array, "batch vocab"]


def top_k(logits: Logits, k: Int[Array, "batch 1"]) -> Logits:
    """Keeps the `k` likeliest tokens and any that tie with the last of them; 0 keeps all."""
    wanted = jnp.where(k == 0, logits.shape[1], k)
    return jnp.where(logits < _cut(logits, 1, wanted), -jnp.inf, logits)


def top_p(logits: Logits, top_p: Float[Array, "batch 1"]) -> Logits:
    """Keeps the likeliest tokens until their mass reaches `top_p`. The peak of `logits` is 0."""
    weights = jnp.exp(logits)
    wanted = jnp.maximum(top_p * weights.sum(-1, keepdims=True), 1)
    least = _cut(logits, weights, wanted)
    tied = logits == least

    def first_few() -> Array:
        above = jnp.where(logits > least, weights, 0).sum(-1, keepdims=True)
        earlier = jnp.cumsum(tied, axis=-1) - 1
        return tied & ((earlier == 0) | (above + earlier * weights < wanted))

    kept = (logits > least) | lax.cond((tied.sum(-1) > 1).any(), first_few, lambda: tied)
    return jnp.where(kept | (top_p >= 1), logits, -jnp.inf)


def _cut(logits: Logits, weights: Any, wanted: Any) -> Float[Array, "batch 1"]:
    """The greatest logit such that those at or above it weigh `wanted`.

    No logit is positive, so their magnitudes order as their bits do, and the answer is found bit
    by bit.
    """
    depth = lax.bitcast_convert_type(jnp.abs(logits), jnp.int32)

    def refine(step: Array, known: Array) -> Array:
        trial = known | (jnp.int32(1 << 30) >> step.astype(jnp.int32))
        enough = jnp.where(depth < trial, weights, 0).sum(-1, keepdims=True) >= wanted
        return jnp.where(enough, known, trial)

    found = lax.fori_loop(0, 31, refine, jnp.zeros((len(logits), 1), jnp.int32))
    infinity = np.float32(np.inf).view(np.int32)
    return -lax.bitcast_convert_type(jnp.minimum(found, infinity), jnp.float32)
