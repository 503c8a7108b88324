"""A softmax over keys that lie in several places, as sums over each part that are then merged."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from flax_cached_attn.kernels.call import Call

Einsum = Callable[[str, Array, Array], Array]


class Sums(NamedTuple):
    """A softmax-weighted sum over some keys. `weight` and `total` are relative to `exp(peak)`."""

    peak: Float[Array, "batch kv_heads rows 1"]
    weight: Float[Array, "batch kv_heads rows 1"]
    total: Float[Array, "batch kv_heads rows value_dim"]

    @classmethod
    def of(
        cls,
        scores: Float[Array, "batch kv_heads rows slots"],
        visible: Bool[Array, "batch #kv_heads #rows slots"],
        value_scale: Float[Array, "batch kv_heads 1 slots"] | float,
        weigh: Callable[[Array], Array],
    ) -> "Sums":
        """Over the visible keys. `weigh` multiplies their weights by their values."""
        lowest = jnp.finfo(scores.dtype).min
        scores = jnp.where(visible, scores, lowest)
        peak = scores.max(-1, keepdims=True, initial=lowest)
        weights = jnp.where(visible, jnp.exp(scores - peak), 0)
        total = weigh(jnp.where(visible, weights * value_scale, 0))
        return cls(peak, weights.sum(-1, keepdims=True), total)

    def merged(self, other: "Sums") -> "Sums":
        peak = jnp.maximum(self.peak, other.peak)
        a, b = jnp.exp(self.peak - peak), jnp.exp(other.peak - peak)
        return Sums(peak, a * self.weight + b * other.weight, a * self.total + b * other.total)

    def normalized(self) -> Float[Array, "batch kv_heads rows value_dim"]:
        """Zeros for a query that sees no key."""
        return self.total / jnp.where(self.weight == 0, 1, self.weight)


def over_prompts(
    call: Call,
    einsum: Einsum,
    query: Float[Array, "batch kv_heads rows key_dim"],
    queries: Int[Array, " queries"],
) -> Sums:
    """The sums over `call.prompts`, for the consecutive queries with these numbers."""
    prompts = call.prompts
    assert prompts is not None

    def scale_of(scale: Float[Array, "prompts kv_heads slots"] | None) -> Array | float:
        return 1.0 if scale is None else scale.repeat(len(query) // len(scale), 0)[:, :, None]

    def weigh(weights: Array) -> Array:
        return by_prompt(einsum, "bkrs,bksd->bkrd", weights, prompts.value.data)

    scores = by_prompt(einsum, "bkrd,bksd->bkrs", query, prompts.key.data)
    scores = call.capped(scores * (scale_of(prompts.key.scale) * call.scale))
    if call.bias is not None:
        scores += bias_for_prompts(call, queries).reshape(scores.shape)
    return Sums.of(scores, prompts.filled[:, None, None], scale_of(prompts.value.scale), weigh)


def by_prompt(
    einsum: Einsum,
    subscripts: str,
    x: Float[Array, "batch kv_heads rows _"],
    stored: Float[Array, "prompts kv_heads slots dim"],
) -> Float[Array, "batch kv_heads rows _"]:
    """One matmul for each prompt, whose rows are those of all the batch rows that continue it."""
    (batch, kv_heads, rows, width), prompts = x.shape, len(stored)
    x = x.reshape(prompts, -1, kv_heads, rows, width).swapaxes(1, 2)
    y = einsum(subscripts, x.reshape(prompts, kv_heads, -1, width), stored)
    y = y.reshape(prompts, kv_heads, batch // prompts, rows, -1).swapaxes(1, 2)
    return y.reshape(batch, kv_heads, rows, -1)


def bias_for_prompts(
    call: Call, queries: Int[Array, " queries"]
) -> Float[Array, "batch heads queries slots"]:
    assert call.prompts is not None
    from_the_start = dataclasses.replace(call, offsets=call.offsets + call.prompts.lengths)
    return from_the_start.bias_at(queries, jnp.arange(call.prompts.slots, dtype=jnp.int32))
