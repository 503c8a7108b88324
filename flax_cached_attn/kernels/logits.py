"""Chooses between XLA and a native kernel for work on rows of logits.

On a CPU, XLA makes each pass over all the rows in turn, and writes out what lies between them. A
native kernel makes all its passes over one row while the row is in the core's cache.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from flax_cached_attn.kernels import native
from flax_cached_attn.kernels.backend import XLA_ONLY
from flax_cached_attn.kernels.lowering import Target, by_target


@dataclasses.dataclass(frozen=True)
class OnLogits:
    """Two implementations of one function, whose first argument is the logits."""

    natively: Callable[..., Array]
    in_xla: Callable[..., Array]

    def run(self, backend: str, logits: Float[Array, "*batch vocab"], *others: Array) -> Array:
        """The `backend` is that of the model's attention layers."""
        # The kernel's result would lose the axes of a mesh that the logits' type names.
        is_split = jax.typeof(logits).sharding.mesh.explicit_axes
        if backend in XLA_ONLY or logits.dtype != jnp.float32 or is_split:
            return self.in_xla(logits, *others)
        return by_target(self, logits, *others)

    def __call__(self, target: Target) -> Callable[..., Array]:
        return self.natively if target.is_one_cpu and native.status().automatic else self.in_xla
