"""The bridge to ordinary masked attention, Flax's own or a user's `attention_fn`."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Shaped

from flax_cached_attn.attention.rotary import Rotary
from flax_cached_attn.attention.step import Tokens
from flax_cached_attn.kernels import reference
from flax_cached_attn.kernels.call import Call

# (query, key, value, mask), with as many key heads as query heads.
Attention = Callable[[Array, Array, Array, Any], Array]


def flax_attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Any,
    *,
    softcap: float | None,
    function: Callable[..., Array] = nn.dot_product_attention,
    mask_is_ours: bool = False,
    **options: Any,
) -> Array:
    """Calls an `attention_fn` as Flax does: with the options that its signature names."""
    named = inspect.signature(function).parameters
    if softcap is not None:
        if "qk_attn_weights_einsum" not in named:
            raise ValueError("`logit_softcap` cannot reach into this `attention_fn`; cap it there.")
        # Flax takes these two only together, and only without a precision.
        einsum = functools.partial(jnp.einsum, precision=options.pop("precision", None))
        scores = options.get("qk_attn_weights_einsum") or einsum
        options["qk_attn_weights_einsum"] = lambda *a: softcap * jnp.tanh(scores(*a) / softcap)
        options["attn_weights_value_einsum"] = options.get("attn_weights_value_einsum") or einsum
    takes_any = any(p.kind is p.VAR_KEYWORD for p in named.values())
    passed = {name: v for name, v in options.items() if name in named or name == "module"}
    if "mask" in named or (mask_is_ours and takes_any):
        passed["mask"] = mask
    elif mask_is_ours:
        raise ValueError(
            "`attention_fn` takes no `mask`, so it would attend to padding and to the future. "
            "Give it a `mask` parameter."
        )
    return function(query, key, value, **passed)


def with_scale(attention: Attention, scale: float) -> Attention:
    """Makes an attention that divides by `sqrt(head_dim)` multiply by `scale` instead."""
    return lambda query, *rest: attention(query * (scale * math.sqrt(query.shape[-1])), *rest)


def real_tokens(lengths: Any, time: int) -> Bool[Array, "*batch time"]:
    return jnp.arange(time).reshape((1,) * lengths.ndim + (-1,)) < jnp.asarray(lengths)[..., None]


def bidirectional(attention: Attention, tokens: Tokens, rope: Rotary | None) -> Array:
    """A pass with no cache and no causality but the mask's: what Flax's layer does."""
    query, key, value, mask = tokens.query, tokens.key, tokens.value, tokens.mask
    *batch, time, heads, _ = query.shape
    if tokens.lengths is not None:
        real = real_tokens(tokens.lengths, time)
        query, key, value = (jnp.where(real[..., None, None], x, 0) for x in (query, key, value))
        keys = real[..., None, None, :]
        mask = keys if mask is None else keys & _with_rank(mask, keys.ndim)
    if rope is not None:
        positions = jnp.broadcast_to(jnp.arange(time), (*batch, time))
        query, key = rope(query, positions), rope(key, positions)
    if key.shape[-2] != heads:
        key, value = (jnp.repeat(x, heads // x.shape[-2], axis=-2) for x in (key, value))
    return attention(query, key, value, mask)


def as_kernel(attention: Attention, batch: tuple[int, ...], call: Call) -> Array:
    """Serves a kernel's call by masked attention over every slot."""
    *arrays, visible = (x.reshape(batch + x.shape[1:]) for x in reference.as_dense(call))
    query, key, value = (x.astype(call.query.dtype) for x in arrays)
    output = attention(query, key, value, visible)
    return output.reshape(call.query.shape[0], *output.shape[len(batch) :])


def for_kernel(
    mask: Shaped[Array, "..."] | None, query_shape: tuple[int, ...], slots: int | None, writes: bool
) -> tuple[Bool[Array, "*batch time #heads keys"] | None, bool]:
    """A caller's mask in the layout of `Tokens`, and whether its last axis is the new tokens.

    Args:
        mask: As for Flax.
        query_shape: `[*batch, time, heads, head_dim]`.
        slots: The capacity, if the mask may be over it.
        writes: Whether the keys are the cache's. If not, they are only the new tokens.
    """
    if mask is None:
        return None, False
    *batch, time, heads, _ = query_shape
    given, mask = jnp.shape(mask), _with_rank(mask, len(query_shape))
    keys = mask.shape[-1]
    sizes = zip(mask.shape, (*batch, heads, time), strict=False)
    if (
        mask.ndim != len(query_shape)
        or any(size not in (1, full) for size, full in sizes)
        or (keys not in (1, time, slots) and slots != 0)
    ):
        capacity = f" or the capacity, {slots}" if slots else ""
        raise ValueError(
            f"`mask` has shape {given}; expected one that broadcasts to {(*batch, heads, time)} "
            f"followed by the new tokens, {time}{capacity}."
        )
    if not writes:
        mask = mask[..., :time]
    mask = jnp.broadcast_to(mask, (*batch, mask.shape[-3], time, mask.shape[-1]))
    # One column for several tokens is for every key, as broadcasting makes it in Flax.
    return mask.swapaxes(-2, -3), keys == time


def _with_rank(mask: Any, rank: int) -> Bool[Array, "..."]:
    mask = jnp.asarray(mask).astype(bool)
    return mask.reshape((1,) * (rank - mask.ndim) + mask.shape)
