"""What the cached layers do in the trace from which a model is proved.

A layer is trusted to mix tokens. Its stand-in makes each token's output from that token's inputs
alone, so whatever else mixes tokens in the trace, or follows their index, is the model's doing.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jaxtyping import Array, Bool, Float, Int

from flax_cached_attn.attention import masked
from flax_cached_attn.attention.spans import Groups


def _marker(name: str) -> Primitive:
    """A primitive that returns its operand. Its axes are counted from the last."""
    marker = Primitive(name)
    marker.def_impl(lambda x, **params: x)
    marker.def_abstract_eval(lambda x, **params: x)
    mlir.register_lowering(marker, lambda context, x, **params: [x])

    def batched(_: Any, operands: Any, axes: Any, **params: Any) -> tuple[Array, int | None]:
        (x,), (axis,) = operands, axes
        moved = x if axis is None else jnp.moveaxis(x, axis, 0)
        return marker.bind(moved, **params), axis and 0

    batching.fancy_primitive_batchers[marker] = batched
    return marker


# `[batch, time]` values, each of which belongs to its own token.
POSITIONS = _marker("positions")
# A mask over the call's own tokens on top of the layer's rule: `[2, batch, heads, time, time]`.
MASK = _marker("mask")
# A mask over the slots of the cache, which a step can honour.
SLOT_MASK = _marker("slot_mask")
# Between these two lies the function of a `Recurrent`.
ENTER, LEAVE = _marker("enter_recurrent"), _marker("leave_recurrent")
# The name under which a stand-in averages, with numbers that are not the model's.
SCOPE = "fca_stand_in"


class Shared(NamedTuple):
    """Stands in for `step.KV`."""

    key: Float[Array, "*batch time kv_heads key_dim"]
    value: Float[Array, "*batch time kv_heads value_dim"]
    groups: Groups


def attention(
    call: Any,
    query: Float[Array, "*batch time heads key_dim"],
    project: Callable[[], tuple[Array, Array]] | None,
    positions: Int[Array, "*batch time"] | None,
) -> Float[Array, "*batch time heads value_dim"]:
    """Stands in for `AttentionCall.attend`."""
    arguments, rank = call.arguments, query.ndim
    if call.kv is not None:
        key, value, _ = call.kv
    else:
        key, value = (x.data for x in call.entry.stored) if project is None else project()
    output = jnp.zeros_like(query, shape=(*query.shape[:-1], value.shape[-1]))
    terms = [_mean(query, -1)]
    if project is not None or call.kv is not None:
        axes = (-3, -2) if call.options.static_kv else (-2,)
        terms += [_mean(value, axes), _mean(key, (*axes, -1))]
    for per_token in (positions, call.groups.block_ids):
        if per_token is not None:
            terms.append(jnp.sin(per_token)[..., None, None])
    for per_row in (arguments.lengths, arguments.prefix_lengths):
        if per_row is not None:
            terms.append(jnp.sin(jnp.asarray(per_row))[..., None, None, None])
    if arguments.sinks is not None:
        terms.append(_mean(arguments.sinks[...]).reshape(()))
    if arguments.bias is not None:
        terms.append(_mean(arguments.bias(jnp.arange(2, dtype=jnp.int32))).reshape(()))
    if arguments.mask is not None:
        mask = masked.with_rank(arguments.mask, rank)
        if call.options.static_kv:
            terms.append(_mean(mask, -1).swapaxes(-2, -3))
        elif mask.shape[-1] not in (1, call.time):
            mask = SLOT_MASK.bind(mask, path=call.cache.path)
            terms.append(_mean(mask, -1).swapaxes(-2, -3))
        else:
            _show_mask(call, mask)
    return functools.reduce(_plus, terms, output)


def _show_mask(call: Any, mask: Bool[Array, "*#batch #heads #time #time"]) -> None:
    options, time = call.options, call.time
    keys = jnp.arange(time).reshape((1,) * (mask.ndim - 1) + (time,))
    queries = keys.swapaxes(-1, -2)
    groups, start = call.groups.over(call.kv.groups), jnp.zeros(call.batch, jnp.int32)
    ahead, behind = groups.spans(start, time, options.chunk_size)
    rule = keys <= (queries if ahead is None else queries + ahead[..., None, :, None])
    if behind is not None:
        rule &= queries - keys <= behind[..., None, :, None]
    if options.window:
        rule &= queries - keys < options.window
    shape = (*call.batch, mask.shape[-3], time, time)
    MASK.bind(
        jnp.stack([jnp.broadcast_to(x, shape) for x in (mask, rule)], -5),
        path=call.cache.path,
        is_causal=bool(options.causal or options.reach),
    )


def recurrent(function: Callable[..., Any], initial: Any, x: Any, shape: tuple[int, ...]) -> Any:
    """Stands in for `recurrence.over_chunk`, on tokens of this `[batch, time]` shape."""
    inputs = sum(_mean(leaf.reshape(*shape, -1), -1)[..., 0] for leaf in jax.tree.leaves(x))
    ENTER.bind(jnp.zeros(()))
    _, y = function(initial, x, jnp.full(shape[:1], shape[1], jnp.int32))
    read = LEAVE.bind(sum(jnp.sum(leaf, dtype=jnp.float32) for leaf in jax.tree.leaves(y)))
    inputs += jnp.where(False, read, 0)  # keeps what the function closes over in the trace

    def like(leaf: Array) -> Array:
        return _plus(jnp.zeros_like(leaf), inputs.reshape(shape + (1,) * (leaf.ndim - 2)))

    return jax.tree.map(like, y)


@jax.named_scope(SCOPE)
def _mean(x: Array, axes: Any = None) -> Array:
    return jnp.mean(x, axes, keepdims=True)


def _plus(output: Array, term: Array) -> Array:
    return output + term.reshape((1,) * (output.ndim - term.ndim) + term.shape).astype(output.dtype)
