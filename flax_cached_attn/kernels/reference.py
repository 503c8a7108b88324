"""The plain kernel: the oracle for the others, which holds every score at once."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from flax_cached_attn.kernels.backend import BASIC, EVERY_PLATFORM, INT8, MASKS, SPANS, Backend
from flax_cached_attn.kernels.call import Call, Stored
from flax_cached_attn.kernels.copies import in_one_buffer, with_own_prompts


def attend(call: Call) -> Float[Array, "batch time heads value_dim"]:
    call = in_one_buffer(with_own_prompts(call))
    query, key, value, visible = as_dense(call)
    scores = jnp.einsum("bthd,bshd->bhts", query, key, precision=call.precision)
    scores = call.capped(scores * call.scale)
    if call.bias is not None:
        scores += dense_bias(call)
    lowest = jnp.finfo(scores.dtype).min
    scores = jnp.where(visible, scores, lowest)
    sinks = -jnp.inf if call.sinks is None else call.sinks.astype(scores.dtype)[None, :, None, None]
    peak = lax.stop_gradient(jnp.maximum(scores.max(-1, keepdims=True, initial=lowest), sinks))
    weights = jnp.where(visible, jnp.exp(scores - peak), 0)
    total = weights.sum(-1, keepdims=True) + jnp.exp(sinks - peak)
    weights /= jnp.where(total == 0, 1, total)
    output = jnp.einsum("bhts,bshd->bthd", weights, value, precision=call.precision)
    return jnp.where(real_queries(call), output, 0).astype(call.query.dtype)


def dense_bias(call: Call) -> Float[Array, "batch heads time capacity"]:
    """The call's bias for every query and slot, to go with the arrays of `as_dense`."""
    assert call.bias is not None
    queries = call.offsets[:, None] + jnp.arange(call.query.shape[1])[None]
    distances = queries[..., None] - call.positions(jnp.arange(call.capacity))[:, None]
    table = call.bias.astype(call.score_dtype)
    return jnp.take(table, call.bias_origin - distances, axis=1, mode="clip").swapaxes(0, 1)


def real_queries(call: Call) -> Bool[Array, "batch time 1 1"]:
    return (jnp.arange(call.query.shape[1])[None] < call.lengths[:, None])[..., None, None]


def as_dense(
    call: Call,
) -> tuple[
    Float[Array, "batch time heads key_dim"],
    Float[Array, "batch capacity heads key_dim"],
    Float[Array, "batch capacity heads value_dim"],
    Bool[Array, "batch #heads time capacity"],
]:
    """The call as ordinary masked attention, with zeros for padding and stale slots."""
    _, time, heads, _ = call.query.shape
    query, *stored = decoded_arrays(call)
    key, value = (jnp.repeat(x, heads // call.kv_heads, axis=2) for x in stored)
    return query, key, value, call.visible(jnp.arange(time), jnp.arange(call.capacity))


def decoded_arrays(
    call: Call,
) -> tuple[
    Float[Array, "batch time heads key_dim"],
    Float[Array, "batch capacity kv_heads key_dim"],
    Float[Array, "batch capacity kv_heads value_dim"],
]:
    """The queries, keys and values in `score_dtype`, with zeros for padding and stale slots."""
    positions = call.positions(jnp.arange(call.capacity))
    live = ((positions >= 0) & (call.lengths > 0)[:, None])[..., None, None]
    new = (positions - call.offsets[:, None])[..., None, None]

    def with_new_tokens(stored: Stored) -> Array:
        data = decoded(stored, live, call.score_dtype)
        if stored.straight_through is not None:
            zeros = jnp.take_along_axis(stored.straight_through, new, axis=1, mode="clip")
            data += jnp.where(live & (new >= 0), zeros, 0).astype(data.dtype)
        return data

    query = jnp.where(real_queries(call), call.query, 0).astype(call.score_dtype)
    return query, with_new_tokens(call.key), with_new_tokens(call.value)


def decoded(stored: Stored, live: Bool[Array, "*#slots 1"], dtype: jnp.dtype) -> Array:
    """As floats, with zeros in the slots that are not `live`."""
    # Zero before scaling: a NaN that is multiplied first would still reach the gradient.
    data = jnp.where(live, stored.data.astype(dtype), 0)
    if stored.scale is None:
        return data
    return data * jnp.where(live, stored.scale[..., None], 0).astype(dtype)


BACKEND = Backend(
    attend=attend,
    platforms=EVERY_PLATFORM,
    features=BASIC
    | INT8
    | MASKS
    | SPANS
    | {"softcap", "bias", "sinks", "unstored", "prompts"}
    | {"key.straight_through", "value.straight_through"},
    follows_length_on=(),
)
