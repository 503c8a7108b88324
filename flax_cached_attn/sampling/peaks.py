"""Reductions over the vocabulary."""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from flax_cached_attn.kernels.logits import OnLogits
from flax_cached_attn.kernels.native.logits import find_peak

Logits = Float[Array, "*batch vocab"]


@dataclasses.dataclass(frozen=True)
class Peak:
    """The greatest logit of each row, and the quantities that are measured from that logit.

    On a CPU one kernel gives every property, and XLA merges the calls that read the same logits.
    `token` and `logit` mean nothing for a row that holds NaN, which XLA's maximum may drop.

    Attributes:
        backend: The backend of the model's attention, which may rule out the native kernel.
    """

    logits: Logits
    backend: str

    @property
    def token(self) -> Int[Array, "*batch"]:
        """The first of the likeliest tokens."""
        return _TOKEN.run(self.backend, lax.stop_gradient(self.logits))

    @property
    def logit(self) -> Float[Array, "*batch"]:
        """The greatest logit, which has no gradient."""
        return _LOGIT.run(self.backend, lax.stop_gradient(self.logits))

    @property
    def log_mass(self) -> Float[Array, "*batch"]:
        """`log(sum(exp(logits - logit)))`, or NaN if the row is not usable.

        A log-probability is `(x - logit) - log_mass`. Adding the two terms first would lose the
        second beside large logits.
        """
        return _LOG_MASS.run(self.backend, self.logits)

    @property
    def is_usable(self) -> Bool[Array, "*batch"]:
        """Whether a token can be drawn: no logit is NaN or `inf`, and not all are `-inf`."""
        return _IS_USABLE.run(self.backend, lax.stop_gradient(self.logits))


def _token(logits: Logits) -> Int[Array, "*batch"]:
    """`argmax`, as two plain reductions, which XLA runs much faster on a CPU."""
    ids = lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)
    last = logits.shape[-1] - 1
    return jnp.where(logits == logits.max(-1, keepdims=True), ids, last).min(-1)


def _log_mass(logits: Logits) -> Float[Array, "*batch"]:
    greatest = lax.stop_gradient(logits).max(-1, keepdims=True)
    return jnp.log(jnp.exp(logits - greatest).sum(-1))


_TOKEN = OnLogits(lambda x: find_peak(x).token, _token)
_LOGIT = OnLogits(lambda x: find_peak(x).logit, lambda x: x.max(-1))
_LOG_MASS = OnLogits(lambda x: find_peak(x).log_mass, _log_mass)
_IS_USABLE = OnLogits(
    lambda x: jnp.isfinite(find_peak(x).logit),
    lambda x: (x < jnp.inf).all(-1) & (x > -jnp.inf).any(-1),
)
