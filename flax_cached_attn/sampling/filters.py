"""Top-k and top-p filtering of logits whose peak is 0. Nothing is sorted."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from flax_cached_attn.kernels.logits import OnLogits
from flax_cached_attn.kernels.native.logits import keep_likeliest

Logits = Float[Array, "batch vocab"]


def top_k(logits: Logits, k: Int[Array, "batch 1"], backend: str) -> Logits:
    """Keeps the `k` likeliest tokens and any that tie with the last of them; 0 keeps all."""
    return _TOP_K.run(backend, logits, k)


def top_p(logits: Logits, top_p: Float[Array, "batch 1"], backend: str) -> Logits:
    """Keeps the likeliest tokens until their mass reaches `top_p`. The peak of `logits` is 0."""
    return _TOP_P.run(backend, logits, top_p)


def _top_k(logits: Logits, k: Int[Array, "batch 1"]) -> Logits:
    wanted = jnp.where(k == 0, logits.shape[1], k)
    return jnp.where(logits < _cut(logits, 1, wanted), -jnp.inf, logits)


def _top_p(logits: Logits, top_p: Float[Array, "batch 1"]) -> Logits:
    weights = jnp.exp(logits)
    wanted = jnp.maximum(top_p * weights.sum(-1, keepdims=True), 1)
    least = _cut(logits, weights, wanted)
    tied = logits == least

    def first_few() -> Array:
        above = jnp.where(logits > least, weights, 0).sum(-1, keepdims=True)
        earlier = (jnp.cumsum(tied, axis=-1) - 1).astype(weights.dtype)
        return tied & ((earlier == 0) | (above + earlier * weights < wanted))

    def if_needed() -> Array:
        return lax.cond((tied.sum(-1) > 1).any(), first_few, lambda: tied)

    kept = (logits > least) | lax.platform_dependent(cuda=first_few, default=if_needed)
    return jnp.where(kept | (top_p >= 1), logits, -jnp.inf)


def _cut(logits: Logits, weights: Any, wanted: Any) -> Float[Array, "batch 1"]:
    """The greatest logit such that those at or above it weigh `wanted`.

    No logit is positive, so their magnitudes order as their bits do, and the answer is found bit
    by bit. On a GPU, where each round of a loop and each branch is a trip to the host, it is found
    four bits at a time with no loop.
    """
    depth = lax.bitcast_convert_type(jnp.abs(logits), jnp.int32)

    def refine(step: Array, known: Array) -> Array:
        trial = known | (jnp.int32(1 << 30) >> jnp.int32(step))
        enough = jnp.where(depth < trial, weights, 0).sum(-1, keepdims=True) >= wanted
        return jnp.where(enough, known, trial)

    def by_bits(known: Array) -> Array:
        return lax.fori_loop(0, 31, refine, known)

    def by_digits(known: Array) -> Array:
        for shift in range(28, -1, -4):
            digits = jnp.arange(1, 8 if shift == 28 else 16, dtype=jnp.int32)[None]
            below = depth[:, None] < (known | (digits << shift))[..., None]
            masses = jnp.where(below, jnp.broadcast_to(weights, depth.shape)[:, None], 0).sum(-1)
            known |= (masses < wanted).sum(-1, keepdims=True, dtype=jnp.int32) << shift
        return known

    nothing = jnp.zeros_like(depth[:, :1])
    found = lax.platform_dependent(nothing, cuda=by_digits, default=by_bits)
    infinity = np.float32(np.inf).view(np.int32)
    return -lax.bitcast_convert_type(jnp.minimum(found, infinity), jnp.float32)


_TOP_K = OnLogits(functools.partial(keep_likeliest, by_mass=False), _top_k)
_TOP_P = OnLogits(functools.partial(keep_likeliest, by_mass=True), _top_p)
