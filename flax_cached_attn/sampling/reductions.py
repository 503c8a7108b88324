"""Reductions over the vocabulary.

On a CPU one kernel gives them all, and XLA merges the calls of it that read the same logits.

`greedy` and `greatest` mean nothing for a row that holds NaN, which XLA's maximum may drop on a
CPU. `is_usable` and `logsumexp` always notice it.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from flax_cached_attn.kernels.logits import OnLogits
from flax_cached_attn.kernels.native.logits import find_peak

Logits = Float[Array, "*batch vocab"]


def greedy(logits: Logits) -> Int[Array, "*batch"]:
    """The first of the likeliest tokens."""
    return _GREEDY.run(lax.stop_gradient(logits))


def greatest(logits: Logits) -> Float[Array, "*batch"]:
    return _GREATEST.run(logits)


def logsumexp(logits: Logits) -> Float[Array, "*batch"]:
    return _LOGSUMEXP.run(logits)


def is_usable(logits: Logits) -> Bool[Array, "*batch"]:
    """Whether a token can be drawn: no logit is NaN or `inf`, and not all are `-inf`."""
    return _IS_USABLE.run(lax.stop_gradient(logits))


def _greedy_in_xla(logits: Logits) -> Int[Array, "*batch"]:
    """`argmax`, as two plain reductions, which XLA runs much faster on a CPU."""
    ids = lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    last = logits.shape[-1] - 1
    return jnp.where(logits == logits.max(-1, keepdims=True), ids, last).min(-1)


_GREEDY = OnLogits(lambda x: find_peak(x).token, _greedy_in_xla)
_GREATEST = OnLogits(lambda x: find_peak(x).logit, lambda x: x.max(-1))
_LOGSUMEXP = OnLogits(lambda x: find_peak(x).logsumexp, lambda x: jax.nn.logsumexp(x, -1))
_IS_USABLE = OnLogits(
    lambda x: jnp.isfinite(find_peak(x).logit),
    lambda x: (x < jnp.inf).all(-1) & (x > -jnp.inf).any(-1),
)
