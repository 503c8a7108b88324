"""Checks of the arrays that an attention layer is called with."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from flax_cached_attn.attention.cross import Projection
from flax_cached_attn.attention.options import Options
from flax_cached_attn.attention.rotary import Rotary


def three_inputs(query: Array, key: Any, value: Any, has_keys: bool) -> list[Any]:
    """The inputs of a drop-in layer's projections, with Flax's defaults.

    If the layer `has_keys`, static or shared, missing inputs stand for those, and stay `None`.
    """
    if jnp.ndim(query) < 2:
        raise ValueError(f"Expected [*batch, time, features] inputs, got {jnp.shape(query)}.")
    if key is None and value is not None:
        raise ValueError("`inputs_v` needs `inputs_k`. To use one array for both, pass `inputs_k`.")
    if key is None and has_keys:
        return [query, None, None]
    key = query if key is None else key
    value = key if value is None else value
    if key.shape[:-2] != query.shape[:-2] or value.shape[:-1] != key.shape[:-1]:
        raise ValueError(
            f"The inputs have shapes {query.shape}, {key.shape} and {value.shape}; they must agree "
            "in batch, and the last two in length. A mask is passed by keyword: `mask=`."
        )
    return [query, key, value]


def projected(
    query: Array, key: Any, value: Any, options: Options
) -> tuple[Array, Projection | None]:
    """`CachedAttention`'s arrays in one dtype, with the keys and values as a `Projection`."""
    if options.value_dim is not None and key is not None:
        value = _latent_values(key, value, options.value_dim, options.rope)
    if key is None and value is None and query.ndim >= 3:
        return jnp.asarray(query), None
    if not (
        query.ndim == jnp.ndim(key) >= 3
        and key.shape[:-1] == jnp.shape(value)[:-1]
        and (query.shape[:-3], query.shape[-1]) == (key.shape[:-3], key.shape[-1])
        and query.shape[-2] % key.shape[-2] == 0
    ):
        shapes = [getattr(x, "shape", None) for x in (query, key, value)]
        raise ValueError(
            "Expected [*batch, time, heads, head_dim] arrays, with the query's heads a "
            f"multiple of the key's; got {shapes[0]}, {shapes[1]} and {shapes[2]}."
        )
    dtype = jnp.result_type(query, key, value)
    if not jnp.issubdtype(dtype, jnp.inexact):
        dtype = jnp.promote_types(dtype, jnp.float32)
    return jnp.asarray(query, dtype), lambda: (jnp.asarray(key, dtype), jnp.asarray(value, dtype))


def _latent_values(key: Array, value: Any, size: int, rope: Rotary | None) -> Array:
    if value is not None or jnp.ndim(key) < 3 or size > key.shape[-1]:
        raise ValueError(
            f"With `value_dim={size}` the values are the keys' first {size} features. Call the "
            f"layer as `(query, key)`, with keys at least that wide; their shape is {key.shape}."
        )
    if rope is not None and rope.turns(key.shape[-1])[:size].any():
        raise ValueError(
            f"`rope` would rotate the keys' first {size} features, which are the values too. "
            "Rotate the others yourself, or give `Rotary` `frequencies` that are 0 for these."
        )
    return key[..., :size]
