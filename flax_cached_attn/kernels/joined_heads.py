"""A short chunk on a GPU, in XLA operations that read the cache once, where it lies.

For a matmul with each KV head, the compiler would transpose the whole cache. So the cache is
viewed as `[batch, slots, kv_heads * dim]`, and each query is zero but for its own head's columns.
The spare arithmetic costs little in a step that is bound by memory.

Stale values are multiplied by a weight of zero and not masked, since a mask would be a copy of
them. That is exact because the cache stores only finite values.
"""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from flax_cached_attn.kernels.call import Call, Stored
from flax_cached_attn.kernels.lowering import Target
from flax_cached_attn.kernels.reference import real_queries
from flax_cached_attn.kernels.sums import summed_product


def attend(call: Call, target: Target) -> Float[Array, "batch time heads value_dim"]:
    (batch, time, heads, _), kv_heads = call.query.shape, call.kv_heads
    by_sums = target.converts_in_memory(call.key.data.dtype, call.operand_dtype)
    score, weigh = (_score_by_sums, _weigh_by_sums) if by_sums else (_score, _weigh)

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

    scores = call.capped(score(call, query) * (scale_of(call.key) * call.scale))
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
    total = weigh(call, jnp.where(visible, weights * scale_of(call.value), 0))
    output = (total / jnp.where(weight == 0, 1, weight)).reshape(batch, heads, time, -1)
    return jnp.where(real_queries(call), output.swapaxes(1, 2), 0).astype(call.query.dtype)


def _score(
    call: Call, query: Float[Array, "batch kv_heads rows dim"]
) -> Float[Array, "batch kv_heads rows slots"]:
    batch, kv_heads, rows, _ = query.shape
    spread = jnp.where(_own_head(call), query[:, :, :, None], 0).reshape(batch, kv_heads * rows, -1)
    return _matmul(call, "brd,bsd->brs", spread, call.key).reshape(batch, kv_heads, rows, -1)


def _weigh(
    call: Call, weights: Float[Array, "batch kv_heads rows slots"]
) -> Float[Array, "batch kv_heads rows dim"]:
    batch, kv_heads, rows, slots = weights.shape
    total = _matmul(call, "brs,bsd->brd", weights.reshape(batch, -1, slots), call.value)
    return jnp.where(_own_head(call), total.reshape(batch, kv_heads, rows, kv_heads, -1), 0).sum(3)


def _own_head(call: Call) -> Array:
    return jnp.eye(call.kv_heads, dtype=bool)[None, :, None, :, None]


def _matmul(call: Call, subscripts: str, x: Array, stored: Stored) -> Array:
    joined = stored.data.reshape(*stored.data.shape[:2], -1)
    einsum = functools.partial(jnp.einsum, preferred_element_type=call.score_dtype)
    operands = (operand.astype(call.operand_dtype) for operand in (x, joined))
    return einsum(subscripts, *operands, precision=call.precision)


def _score_by_sums(call: Call, query: Array) -> Array:
    query, key = query.astype(call.score_dtype)[:, None], call.key.data[:, :, :, None]
    return summed_product(query, key, axis=4).transpose(0, 2, 3, 1)


def _weigh_by_sums(call: Call, weights: Array) -> Array:
    weights, value = weights.transpose(0, 3, 1, 2)[..., None], call.value.data[:, :, :, None]
    return summed_product(weights, value, axis=1)
