"""The bridge to ordinary masked attention, Flax's own or a user's `attention_fn`."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Shaped

from flax_cached_attn.attention.rotary import Rotary
from flax_cached_attn.attention.runs import Run
from flax_cached_attn.attention.step import Tokens
from flax_cached_attn.kernels import reference
from flax_cached_attn.kernels.call import Call
from flax_cached_attn.kernels.copies import in_one_buffer, with_own_prompts

# (query, key, value, mask, bias), in Flax's layout. There may be fewer key heads than query heads.
Attention = Callable[[Array, Array, Array, Any, Any], Array]


def attention_fn(
    query: Array,
    key: Array,
    value: Array,
    mask: Any,
    bias: Any,
    *,
    function: Callable[..., Array],
    softcap: float | None,
    mask_is_ours: bool = False,
    takes_groups: bool = False,
    **options: Any,
) -> Array:
    """Calls an `attention_fn` as Flax does: with the options that its signature names.

    Unless it `takes_groups` of query heads on one KV head, the keys and values are repeated.
    """
    if not takes_groups:
        key, value = for_each_head(query, key), for_each_head(query, value)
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
    if bias is not None:
        if not ("bias" in named or takes_any):
            raise ValueError(
                "`attention_fn` takes no `bias`, through which `bias` and `sinks` reach it. Give "
                "it such a parameter, and add that to its scores."
            )
        passed["bias"] = bias
    return function(query, key, value, **passed)


def for_each_head(query: Array, x: Array) -> Array:
    """Keys or values with a head for each head of `query`."""
    group = query.shape[-2] // x.shape[-2]
    return x if group == 1 else jnp.repeat(x, group, axis=-2)


def with_scale(attention: Attention, scale: float) -> Attention:
    """Makes an attention that divides by `sqrt(head_dim)` multiply by `scale` instead."""
    return lambda query, *rest: attention(query * (scale * math.sqrt(query.shape[-1])), *rest)


def with_softcap(attention: Attention, cap: float, precision: Any) -> Attention:
    """Caps the scores of an attention that has no hook for that, by passing them as its bias."""

    def capped(query: Array, key: Array, value: Array, mask: Any, bias: Any) -> Array:
        key, value = for_each_head(query, key), for_each_head(query, value)
        scores = jnp.einsum("...qhd,...khd->...hqk", query, key, precision=precision)
        scores = cap * jnp.tanh(scores / (cap * math.sqrt(query.shape[-1])))
        scores = scores if bias is None else scores + bias
        return attention(jnp.zeros_like(query), key, value, mask, scores)

    return capped


def bidirectional(
    attention: Attention,
    tokens: Tokens,
    rope: Rotary | None,
    bias: Float[Array, "*batch heads time keys"] | None,
    sinks: Float[Array, " heads"] | None,
) -> Array:
    """What Flax's layer does: no causality but that of the mask, which is in Flax's layout."""
    query, key, value, mask = tokens.query, tokens.key, tokens.value, tokens.mask
    *batch, time, _, _ = query.shape
    if tokens.lengths is not None:
        real = Run(tokens.lengths, None, time).is_real
        query, key, value = (jnp.where(real[..., None, None], x, 0) for x in (query, key, value))
        keys = real[..., None, None, :]
        mask = keys if mask is None else keys & with_rank(mask, keys.ndim)
    if rope is not None:
        positions = jnp.arange(time) if tokens.positions is None else tokens.positions
        positions = jnp.broadcast_to(positions, (*batch, time))
        query, key = rope(query, positions), rope(key, positions)
    return _with_sinks(attention, query, key, value, mask, bias, sinks)


def as_kernel(attention: Attention, batch: tuple[int, ...], call: Call) -> Array:
    """Serves a kernel's call by masked attention over every slot."""
    rows, call = call.query.shape[0], in_one_buffer(with_own_prompts(call))

    def with_batch_axes(x: Array) -> Array:
        return jnp.broadcast_to(x, (rows, *x.shape[1:])).reshape(batch + x.shape[1:])

    *arrays, visible = map(with_batch_axes, reference.as_dense(call))
    query, key, value = (x.astype(call.query.dtype) for x in arrays)
    bias = None if call.bias is None else with_batch_axes(reference.dense_bias(call))
    output = _with_sinks(attention, query, key, value, visible, bias, call.sinks)
    return output.reshape(rows, *output.shape[len(batch) :])


def _with_sinks(
    attention: Attention, query: Array, key: Array, value: Array, mask: Any, bias: Any, sinks: Any
) -> Array:
    """The sinks become the bias of one more token, whose key and value are zero."""
    if sinks is not None:
        *batch, time, heads, _ = query.shape
        scores = (*batch, heads, time, key.shape[-3])
        column = jnp.broadcast_to(sinks[:, None, None], (*scores[:-1], 1))
        bias = jnp.broadcast_to(jnp.zeros((), sinks.dtype) if bias is None else bias, scores)
        bias = jnp.concatenate([bias, column], -1)
        if mask is not None:
            mask = jnp.broadcast_to(with_rank(mask, len(scores)), scores)
            mask = jnp.concatenate([mask, jnp.ones_like(column, bool)], -1)
        key, value = (
            jnp.concatenate([x, jnp.zeros_like(x[..., :1, :, :])], -3) for x in (key, value)
        )
    return attention(query, key, value, mask, bias)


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
    given, mask = jnp.shape(mask), with_rank(mask, len(query_shape))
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


def opened_within(
    mask: Bool[Array, "*batch time #heads keys"], ahead: Any
) -> Bool[Array, "*batch time #heads keys"]:
    """Takes the causality out of a mask, for the `[*batch, time]` tokens that each sees `ahead`.

    A token also sees such a later one that sees it. A key that is hidden even from its own query,
    as padding is, stays hidden.
    """
    time = mask.shape[-3]
    if mask.shape[-1] < time:
        return mask
    square = mask[..., :time]
    sees_itself = jnp.diagonal(square, axis1=-3, axis2=-1)[..., None, :, :]
    queries, keys = (
        jax.lax.broadcasted_iota(jnp.int32, square.shape, mask.ndim - n) for n in (3, 1)
    )
    within = (keys > queries) & (keys <= queries + ahead[..., None, None])
    square |= within & square.swapaxes(-1, -3) & sees_itself
    return jnp.concatenate([square, mask[..., time:]], -1)


def with_rank(mask: Any, rank: int) -> Bool[Array, "..."]:
    mask = jnp.asarray(mask).astype(bool)
    return mask.reshape((1,) * (rank - mask.ndim) + mask.shape)
