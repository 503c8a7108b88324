"""Attention for few queries, in XLA operations that read the cache once, where it lies.

For a matmul with each KV head, the compiler would transpose the whole cache. So the cache is
viewed as `[batch, slots, kv_heads * dim]`, and each query is zero but for its own head's columns.
The spare arithmetic costs little in a step that is bound by memory.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Shaped

from flax_cached_attn.kernels.call import Call, Stored
from flax_cached_attn.kernels.lowering import Target
from flax_cached_attn.kernels.partial_sums import Einsum, Sums, over_prompts
from flax_cached_attn.kernels.reference import real_queries
from flax_cached_attn.kernels.sums import summed_product


def attend(call: Call, target: Target) -> Float[Array, "batch time heads value_dim"]:
    """One pass over every slot.

    Stale values are multiplied by a weight of zero and not masked, since a mask would be a copy of
    them. That is exact because the cache stores only finite values.
    """
    (batch, time, heads, _), kv_heads = call.query.shape, call.kv_heads
    by_sums = target.converts_in_memory(call.key.data.dtype, call.operand_dtype)
    einsum = einsum_in(call.operand_dtype, call)

    def scale_of(stored: Stored) -> Array | float:
        if stored.scale is None:
            return 1.0
        return stored.scale.swapaxes(1, 2)[:, :, None].astype(call.score_dtype)

    # The rows of a KV head are the tokens of each of its query heads.
    query = call.query.swapaxes(1, 2).reshape(batch, kv_heads, -1, call.query.shape[-1])
    queries, slots = (jnp.arange(size, dtype=jnp.int32) for size in (time, call.capacity))
    visible = call.visible(queries, slots)
    visible = jnp.broadcast_to(visible, (batch, heads, time, call.capacity))
    visible = visible.reshape(*query.shape[:-1], call.capacity)

    scores = _score_by_sums(call, query) if by_sums else score(einsum, query, call.key.data)
    scores = call.capped(scores * (scale_of(call.key) * call.scale))
    if call.bias is not None:
        scores += call.bias_at(queries, slots).reshape(-1, *scores.shape[1:])
    lowest = jnp.finfo(scores.dtype).min
    scores = jnp.where(visible, scores, lowest)
    # As one fused kernel, so wide a softmax takes JAX 0.12 over a minute to compile.
    peak = lax.optimization_barrier(scores.max(-1, keepdims=True, initial=lowest))
    if call.sinks is not None:
        sinks = call.sinks.astype(scores.dtype).repeat(time).reshape(1, kv_heads, -1, 1)
        peak = jnp.maximum(peak, sinks)
    weights = jnp.where(visible, jnp.exp(scores - peak), 0)
    weight = weights.sum(-1, keepdims=True)
    if call.sinks is not None:
        weight += jnp.exp(sinks - peak)
    weights = jnp.where(visible, weights * scale_of(call.value), 0)
    total = _weigh_by_sums(call, weights) if by_sums else weigh(einsum, weights, call.value.data)
    sums = Sums(peak, weight, total)
    if call.prompts is not None:
        sums = sums.merged(over_prompts(call, einsum, query, queries))
    output = sums.normalized().reshape(batch, heads, time, -1)
    return jnp.where(real_queries(call), output.swapaxes(1, 2), 0).astype(call.query.dtype)


def score(
    einsum: Einsum,
    query: Float[Array, "batch kv_heads rows dim"],
    key: Float[Array, "batch slots kv_heads dim"],
) -> Float[Array, "batch kv_heads rows slots"]:
    batch, kv_heads, rows, _ = query.shape
    spread = jnp.where(_own_head(kv_heads), query[:, :, :, None], 0)
    scores = einsum("brd,bsd->brs", spread.reshape(batch, kv_heads * rows, -1), _joined(key))
    return scores.reshape(batch, kv_heads, rows, -1)


def weigh(
    einsum: Einsum,
    weights: Float[Array, "batch kv_heads rows slots"],
    value: Float[Array, "batch slots kv_heads dim"],
) -> Float[Array, "batch kv_heads rows dim"]:
    batch, kv_heads, rows, slots = weights.shape
    total = einsum("brs,bsd->brd", weights.reshape(batch, -1, slots), _joined(value))
    total = total.reshape(batch, kv_heads, rows, kv_heads, -1)
    return jnp.where(_own_head(kv_heads), total, 0).sum(3)


def einsum_in(operand: jnp.dtype, call: Call) -> Einsum:
    """The call's matmul, on operands of this type."""

    def einsum(subscripts: str, x: Array, y: Array) -> Array:
        options = {"precision": call.precision, "preferred_element_type": call.score_dtype}
        return jnp.einsum(subscripts, x.astype(operand), y.astype(operand), **options)

    return einsum


def _own_head(kv_heads: int) -> Bool[np.ndarray, "1 kv_heads 1 kv_heads 1"]:
    return np.eye(kv_heads, dtype=bool)[None, :, None, :, None]


def _joined(x: Shaped[Array, "batch slots kv_heads dim"]) -> Shaped[Array, "batch slots width"]:
    return x.reshape(*x.shape[:2], -1)


def _score_by_sums(call: Call, query: Array) -> Array:
    query, key = query.astype(call.score_dtype)[:, None], call.key.data[:, :, :, None]
    return summed_product(query, key, axis=4).transpose(0, 2, 3, 1)


def _weigh_by_sums(call: Call, weights: Array) -> Array:
    weights, value = weights.transpose(0, 3, 1, 2)[..., None], call.value.data[:, :, :, None]
    return summed_product(weights, value, axis=1)
