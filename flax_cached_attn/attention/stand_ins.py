"""What the cached layers do in the trace from which a model is proved.

A layer is trusted to mix tokens. Its stand-in makes each token's output from that token's inputs
alone, so whatever else mixes tokens in the trace, or follows their index, is the model's doing.
"""

import functools
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jaxtyping import Array, Bool, Float, Int

from flax_cached_attn.attention import masked
from flax_cached_attn.attention.options import Heads, Options
from flax_cached_attn.attention.spans import Groups
from flax_cached_attn.core.checks import is_traced

# Up to this `max_length`, generation gives a layer no other capacity, so a model may rely on it.
_ONE_CAPACITY = 256
# Otherwise an `attention_fn` gets at least so many slots, which hold any two of the proof's calls.
_FEWEST_SLOTS = 61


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
# The output of an `attention_fn`, which numbers must judge.
CUSTOM = _marker("custom_attention")
# Between these two lies the function of a `Recurrent`. The second has a digest of its outputs,
# `[batch, time, DIGEST]`, which numbers must judge.
ENTER, LEAVE = _marker("enter_recurrent"), _marker("leave_recurrent")
DIGEST = 32
# The name under which a stand-in computes with numbers that are not the model's.
SCOPE = "fca_stand_in"


class Shared(NamedTuple):
    """Stands in for `step.KV`."""

    key: Float[Array, "*batch time kv_heads key_dim"]
    value: Float[Array, "*batch time kv_heads value_dim"]
    groups: Groups
    held: Any  # each row's tokens before the call


def attention(
    call: Any,
    query: Float[Array, "*batch time heads key_dim"],
    project: Callable[[], tuple[Array, Array]] | None,
    positions: Int[Array, "*batch time"] | None,
    custom: masked.Attention | None,
) -> Float[Array, "*batch time heads value_dim"]:
    """Stands in for `AttentionCall.attend`. `custom` is what would run in a kernel's place."""
    arguments, rank = call.arguments, query.ndim
    if call.kv is not None:
        key, value, _, held = call.kv
    else:
        key, value = (x.data for x in call.entry.stored) if project is None else project()
        held = held_by(call)
    with jax.named_scope(SCOPE):
        own = POSITIONS.bind(
            held[..., None] + jax.lax.broadcasted_iota(held.dtype, query.shape[:-2], rank - 3)
        )
    output = jnp.zeros_like(query, shape=(*query.shape[:-1], value.shape[-1]))
    terms = [_mean(query, -1), fields(call.options)]
    if project is not None or call.kv is not None:
        axes = (-3, -2) if call.options.static_kv else (-2,)
        terms += [_mean(value, axes), _mean(key, (*axes, -1))]
    for per_token in (own, positions, call.groups.block_ids):
        if per_token is not None:
            terms.append(jnp.sin(per_token)[..., None, None])
    for per_row in (arguments.lengths, arguments.prefix_lengths):
        if per_row is not None:
            terms.append(jnp.sin(jnp.asarray(per_row))[..., None, None, None])
    if arguments.sinks is not None:
        terms.append(_mean(arguments.sinks[...]).reshape(()))
    if arguments.bias is not None:
        table = jnp.tanh(arguments.bias_table(query.shape[-2], own.ravel()))
        terms.append(_mean(table, 0).reshape(*own.shape, 1, 1))
    if custom is not None:
        seen, key, value = arguments.mask, key.astype(query.dtype), value.astype(query.dtype)
        if not call.options.static_kv:
            key, value, seen = _slots(call.options, key, value, own, held)
        terms.append(CUSTOM.bind(custom(query, key, value, seen, None)))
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


def held_by(call: Any) -> Int[Array, "*batch"]:
    return jnp.zeros(call.batch, jnp.int32) if call.entry is None else call.entry.index


def fields(options: Options) -> Float[Array, "..."]:
    """A number for a layer's fields, by which a trace shows whether they follow the length."""
    numbers = [x for x in (options.scale, options.logit_softcap) if x is not None]
    fixed = options.rope, options.chunk_size, *(float(x) for x in numbers if not is_traced(x))
    # Python's `hash` of `None` or of a string is another number in each process.
    code = jax.lax.sin(np.float32(zlib.crc32(repr(fixed).encode()) % 2**24))
    return sum((_mean(x).reshape(()) for x in numbers if is_traced(x)), code)


@jax.named_scope(SCOPE)
def _slots(
    options: Options,
    key: Heads,
    value: Heads,
    positions: Int[Array, "*batch time"],
    held: Int[Array, "*batch"],
) -> tuple[Heads, Heads, Bool[Array, "*batch 1 time slots"]]:
    """Keys, values and a mask as a cache gives them, but which follow from positions alone.

    What a query may see is then the same in any call. The other slots, and a ring's order, are not.
    """
    time, most = positions.shape[-1], options.max_length
    size = most if most and most <= _ONE_CAPACITY else max(2 * time + 3, _FEWEST_SLOTS)
    held = held[..., None]
    places = jax.lax.broadcasted_iota(held.dtype, (*held.shape[:-1], size), held.ndim - 1)
    places = (places + held) % size if options.reach else places
    contents = jnp.where(places < held + time, places + 1, 0)[..., None, None]

    def like(x: Heads) -> Heads:
        shape = (*places.shape, *x.shape[-2:])
        features = jax.lax.broadcasted_iota(jnp.float32, shape, len(shape) - 1)
        return jnp.sin(contents * (1 + features)).astype(x.dtype)

    return like(key), like(value), places[..., None, None, :] <= positions[..., None, :, None]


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


def recurrent(x: Any, y: Any, shape: tuple[int, ...]) -> Any:
    """Stands in for the outputs of a recurrence over `[batch, time]` tokens, begun with `ENTER`.

    Its real outputs reach no later layer, which would magnify their rounding.
    """

    def digest(leaf: Array) -> Float[Array, "batch time digest"]:
        flat = leaf.reshape(*shape, -1).real.astype(jnp.float32)
        flat = jnp.pad(flat, ((0, 0), (0, 0), (0, -flat.shape[-1] % DIGEST)))
        return flat.reshape(*shape, -1, DIGEST).sum(-2)

    read = LEAVE.bind(sum(map(digest, jax.tree.leaves(y))))
    inputs = sum(_mean(leaf.reshape(*shape, -1), -1)[..., 0] for leaf in jax.tree.leaves(x))
    inputs += jnp.where(False, read[0, 0, 0], 0)  # keeps what the function closes over in the trace

    def like(leaf: Array) -> Array:
        return _plus(jnp.zeros_like(leaf), inputs.reshape(shape + (1,) * (leaf.ndim - 2)))

    return jax.tree.map(like, y)


@jax.named_scope(SCOPE)
def _mean(x: Any, axes: Any = None) -> Array:
    return jnp.mean(x, axes, keepdims=True)


def _plus(output: Array, term: Array) -> Array:
    return output + term.reshape((1,) * (output.ndim - term.ndim) + term.shape).astype(output.dtype)
