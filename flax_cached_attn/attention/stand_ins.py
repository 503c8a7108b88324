"""Marks the cached layers in a trace, so that one trace serves both a program and its proof.

A layer is trusted to mix tokens. Its result passes through the primitive `stand_in`, which a
program takes for the identity. The proof reads a stand-in there: a function that makes each token's
output from that token's inputs alone. Whatever still mixes tokens, or follows their index in the
call, is then the model's doing.
"""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Bool, Float, Int, Shaped

from flax_cached_attn.attention import masked
from flax_cached_attn.attention.spans import Groups
from flax_cached_attn.core.jaxprs import STAND_IN

Tree = TypeVar("Tree")
DIGEST = 32


@dataclasses.dataclass(frozen=True)
class _StandIn:
    """`function(real, *operands, **settings)` on flat arrays, under `depth` levels of `vmap`."""

    function: Callable[..., Any]
    structure: Any
    settings: tuple[tuple[str, Any], ...]
    depth: int = 0

    def __call__(self, *leaves: Array) -> list[Array]:
        if self.depth:
            return jax.vmap(dataclasses.replace(self, depth=self.depth - 1))(*leaves)
        arguments = self.structure.unflatten(leaves)
        return jax.tree.leaves(self.function(*arguments, **dict(self.settings)))


def stood_in(real: Tree, function: Callable[..., Tree], *operands: Any, **settings: Any) -> Tree:
    """`real`, in whose place the proof reads `function(real, *operands, **settings)`.

    The function is traced only if the proof asks for it. Its settings must be hashable.
    """
    leaves, structure = jax.tree.flatten((real, *operands))
    stand_in = _StandIn(function, structure, tuple(settings.items()))
    results = _PRIMITIVE.bind(*leaves, stand_in=stand_in, results=len(jax.tree.leaves(real)))
    return jax.tree.unflatten(jax.tree.structure(real), results)


@functools.lru_cache(maxsize=256)
def traced(stand_in: _StandIn, operands: tuple[Any, ...]) -> ClosedJaxpr:
    return jax.make_jaxpr(stand_in)(*operands)


def _batched(axis: Any, operands: Any, axes: Any, stand_in: _StandIn, results: int) -> Any:
    if all(at is None for at in axes):  # `jax.jacfwd` maps tangents, and no value may gain an axis.
        return _PRIMITIVE.bind(*operands, stand_in=stand_in, results=results), [None] * results
    operands = [
        jnp.broadcast_to(x, (axis.size, *jnp.shape(x))) if at is None else jnp.moveaxis(x, at, 0)
        for x, at in zip(operands, axes, strict=True)
    ]
    deeper = dataclasses.replace(stand_in, depth=stand_in.depth + 1)
    return _PRIMITIVE.bind(*operands, stand_in=deeper, results=results), [0] * results


_PRIMITIVE = Primitive(STAND_IN)
_PRIMITIVE.multiple_results = True
_PRIMITIVE.def_impl(lambda *x, stand_in, results: x[:results])
_PRIMITIVE.def_abstract_eval(lambda *x, stand_in, results: x[:results])
mlir.register_lowering(_PRIMITIVE, lambda context, *x, stand_in, results: x[:results])
batching.fancy_primitive_batchers[_PRIMITIVE] = _batched
ad.primitive_jvps[_PRIMITIVE] = lambda primals, tangents, **params: (
    _PRIMITIVE.bind(*primals, **params),
    tangents[: params["results"]],
)


def _signal(name: str) -> Primitive:
    """A primitive of the stand-ins, which only the proof interprets. It has its operand's type."""
    signal = Primitive(name)
    signal.def_abstract_eval(lambda x, **params: x)

    def batched(_: Any, operands: Any, axes: Any, **params: Any) -> tuple[Array, int | None]:
        (x,), (axis,) = operands, axes
        moved = x if axis is None else jnp.moveaxis(x, axis, 0)
        return signal.bind(moved, **params), axis and 0

    batching.fancy_primitive_batchers[signal] = batched
    return signal


# These ask the proof for values: each token's position, `[batch, time]`; the greatest of those
# positions; and some distances between a query and a key.
POSITIONS, LAST, DISTANCES = _signal("positions"), _signal("last"), _signal("distances")
# These show it digests, `[batch, time, DIGEST]`: of what a layer is given, and of what a recurrence
# computes. That of the source of a layer with `static_kv` has one column.
INPUTS, RECURRENCE, SOURCE = _signal("inputs"), _signal("recurrence"), _signal("source")
# A mask over the call's own tokens on top of the layer's rule: `[2, batch, heads, time, time]`.
MASK = _signal("mask")
# A mask over the slots of the cache, which a step can honour.
SLOT_MASK = _signal("slot_mask")
# The output of an `attention_fn`, which numbers must judge.
CUSTOM = _signal("custom_attention")
SIGNALS = {POSITIONS, LAST, DISTANCES, INPUTS, RECURRENCE, SOURCE, MASK, SLOT_MASK, CUSTOM}


def positions(real: Int[Array, "*batch time"]) -> Int[Array, "*batch time"]:
    return stood_in(real, POSITIONS.bind)


def all_real(is_real: Bool[Array, "..."]) -> Bool[Array, "..."]:
    """Which tokens are real. The proof takes them all to be, and so holds padding to its rule."""
    return stood_in(is_real, jnp.ones_like)


def attention(
    call: Any,
    attend: Callable[..., Array],
    query: Float[Array, "*batch time heads key_dim"],
    project: Callable[[], tuple[Array, Array]] | None,
    function: masked.Attention,
    is_custom: bool,
    rotated_by: Int[Array, "*batch time"] | None,
) -> Float[Array, "*batch time heads value_dim"]:
    """Marks `attend(project, function)`, which does the work of an `AttentionCall`.

    The model's own functions are called once, by `attend`, and what they give is collected here.
    """
    options, arguments = call.options, call.arguments
    held = call.shared.index.reshape(call.batch) if call.entry is None else call.entry.index
    per_token, shared = [query, call.groups.block_ids], [arguments.sink_logits(query.shape[-2])]
    customs: list[Array] = []
    biases: list[Array] = []

    def marked_project() -> tuple[Array, Array]:
        assert project is not None
        if options.static_kv:
            return stood_in(project(), _source)
        per_token.append(key_and_value := project())
        return key_and_value

    def marked_function(*given: Any) -> Array:
        given = stood_in(given, _slots, query, held, reach=options.reach, is_own=call.causal)
        customs.append(function(*given))
        return customs[-1]

    def marked_bias(distances: Int[Array, " n"]) -> Float[Array, "heads n"]:
        biases.append(arguments.bias_table(query.shape[-2], stood_in(distances, DISTANCES.bind)))
        return biases[-1]

    if arguments.bias is not None:
        call.arguments = dataclasses.replace(arguments, bias=marked_bias)
    output = attend(project and marked_project, marked_function if is_custom else function)

    mask, slot_masks, kind = call.given_mask, call.cache.flags.slot_masks, None
    if mask is not None:
        is_square = jnp.shape(mask)[-1:] in ((), (1,), (call.time,))
        is_over_slots = not is_square if slot_masks is None else call.cache.path in slot_masks
        kind = "source" if options.static_kv else "slots" if is_over_slots else "tokens"
        mask = mask if is_square or kind != "tokens" else None
    mask_of = _MaskOf(kind, call.cache.path, options.window, options.chunk_size, options.causal)
    numbers = [x for x in (options.scale, options.logit_softcap) if x is not None]
    fields = options.rope, options.reach, options.chunk_size
    groups = Groups(call.groups.prefix_lengths, call.groups.block_ids)
    if call.shared is not None:
        theirs = jax.tree.map(lambda x: x.reshape(call.batch + x.shape[1:]), call.shared.groups)
        groups = groups.over(theirs)
    return stood_in(
        output,
        _attention,
        held,
        [*per_token, rotated_by],
        [x if x is None else jnp.asarray(x) for x in (arguments.lengths, arguments.prefix_lengths)],
        [*shared, *numbers],
        customs,
        biases,
        mask,
        dataclasses.replace(groups, segment_ids=None, hidden=None),
        # Python's `hash` of `None` or of a string is another number in each process.
        code=zlib.crc32(repr(fields).encode()) % 2**24,
        mask_of=None if mask is None else mask_of,
    )


@dataclasses.dataclass(frozen=True)
class _MaskOf:
    """What a mask's last axis is (`"tokens"`, `"slots"` or `"source"`), and its layer's fields."""

    kind: str | None
    path: str
    window: int | None
    chunk_size: int | None
    causal: bool


def _attention(
    real: Float[Array, "*batch time heads value_dim"],
    held: Int[Array, "*batch"],
    per_token: Any,
    per_row: Any,
    shared: Any,
    customs: Sequence[Float[Array, "*batch time heads value_dim"]],
    biases: Sequence[Float[Array, "heads n"]],
    mask: Shaped[Array, "..."] | None,
    groups: Groups,
    code: int,
    mask_of: _MaskOf,
) -> Float[Array, "*batch time heads value_dim"]:
    own = POSITIONS.bind(jnp.broadcast_to(held[..., None], real.shape[:-2]))
    rank, per_token = own.ndim, [own, per_token, [CUSTOM.bind(x) for x in customs]]
    if mask is not None:
        mask = masked.with_rank(mask, real.ndim)
        if mask_of.kind == "slots":
            slots = jax.lax.broadcasted_iota(own.dtype, mask.shape, mask.ndim - 1)
            mask = SLOT_MASK.bind(mask, path=mask_of.path) & (slots <= own[..., None, :, None])
        if mask_of.kind == "tokens":
            _show_mask(mask, own.shape, groups, mask_of)
        else:
            keys = jax.lax.broadcasted_iota(jnp.float32, mask.shape, mask.ndim - 1)
            per_token.append(jnp.where(mask, jnp.cos(keys), 0).sum(-1).swapaxes(-1, -2))
    shared = [shared, np.int32(code), [jnp.tanh(table[:, -2:]).mean(1) for table in biases]]
    total = (
        _summary(per_token, rank) + _summary(per_row, rank - 1, rank) + _summary(shared, 0, rank)
    )
    return _spread(total, real)


def _summary(tree: Any, leading: int, rank: int | None = None) -> Float[Array, "..."]:
    """One number for each index of the arrays' `leading` axes, which depends on all the rest."""
    total = jnp.zeros((1,) * (rank or leading), jnp.float32)
    for number, leaf in enumerate(jax.tree.leaves(tree)):
        is_float = jnp.issubdtype(leaf.dtype, jnp.inexact)
        flat = leaf.reshape(*leaf.shape[:leading], -1).real.astype(jnp.float32)
        weights = np.cos(np.arange(flat.shape[-1], dtype=np.float32) + number)
        part = (jnp.arcsinh(flat) if is_float else jnp.sin(flat)) @ (weights / len(weights) ** 0.5)
        missing = (1,) * (leading - part.ndim), (1,) * (total.ndim - leading)
        total += part.reshape(missing[0] + part.shape + missing[1])
    return total


def _waves(total: Float[Array, "*leading"], shape: tuple[int, ...]) -> Float[Array, "..."]:
    """An array of `[*leading, *shape]` whose elements all differ, and depend on `total`."""
    phases = np.arange(np.prod(shape, dtype=int), dtype=np.float32)
    phases = phases.reshape((1,) * total.ndim + shape)
    return jnp.sin(total.reshape(total.shape + (1,) * len(shape)) + phases) / 2


def _spread(total: Float[Array, "*batch time"], real: Tree) -> Tree:
    """Shows the proof a layer's inputs, and makes outputs of the types of `real` from them."""
    total = INPUTS.bind(_waves(total, (DIGEST,)))[..., 0]
    return jax.tree.map(
        lambda x: jnp.broadcast_to(_waves(total, x.shape[total.ndim :]), x.shape).astype(x.dtype),
        real,
    )


def marks_a_source(equation: Any) -> bool:
    return equation.primitive is _PRIMITIVE and equation.params["stand_in"].function is _source


def _source(real: tuple[Array, Array]) -> tuple[Array, Array]:
    SOURCE.bind(_waves(_summary(real, real[0].ndim - 3), (1, DIGEST)))
    return real


def _slots(
    real: tuple[Any, ...],
    query: Float[Array, "*batch time heads key_dim"],
    held: Int[Array, "*batch"],
    reach: int | None,
    is_own: bool,
) -> tuple[Any, ...]:
    """The arguments of an `attention_fn` as a cache gives them, but made from positions alone.

    What a query may see is then the same in any call. The other slots, and a ring's order, are not.
    """
    key, value, mask, bias = real[1:]
    own = POSITIONS.bind(jnp.broadcast_to(held[..., None], query.shape[:-2]))
    places = (jnp.arange(key.shape[-3], dtype=own.dtype) + bool(reach)) % key.shape[-3]
    contents = places + 1
    if is_own:
        contents = jnp.where(places <= LAST.bind(jnp.zeros((), own.dtype)), contents, 0)
        ends = (own % reach if reach else own)[..., None, :, None]
        mask = jnp.broadcast_to(places.reshape((1,) * own.ndim + (1, -1)) <= ends, mask.shape)
    elif mask is not None:
        mask = jnp.ones(mask.shape, mask.dtype)

    def like(x: Array) -> Array:
        rates = np.arange(1, x.shape[-1] + 1, dtype=np.float32)
        return jnp.broadcast_to(jnp.sin(contents[:, None, None] * rates[None, None]), x.shape)

    key, value = (like(x).astype(x.dtype) for x in (key, value))
    bias = None if bias is None else jnp.zeros(bias.shape, bias.dtype)
    return query.astype(real[0].dtype), key, value, mask, bias


def _show_mask(
    mask: Bool[Array, "*#batch #heads #time #time"],
    shape: tuple[int, ...],
    groups: Groups,
    layer: _MaskOf,
) -> None:
    *batch, time = shape
    keys = jnp.arange(time).reshape((1,) * (mask.ndim - 1) + (time,))
    queries = keys.swapaxes(-1, -2)
    ahead, behind = groups.spans(jnp.zeros(batch, jnp.int32), time, layer.chunk_size)
    rule = keys <= (queries if ahead is None else queries + ahead[..., None, :, None])
    if behind is not None:
        rule &= queries - keys <= behind[..., None, :, None]
    if layer.window:
        rule &= queries - keys < layer.window
    rows = batch or [1]  # Under `vmap` there may be no batch axis.
    both = [jnp.broadcast_to(x, (*rows, mask.shape[-3], time, time)) for x in (mask, rule)]
    is_causal = bool(layer.causal or layer.window or layer.chunk_size)
    MASK.bind(jnp.stack(both, -5), is_causal=is_causal)


def recurrent(y: Tree, x: Any) -> Tree:
    """Marks the `[batch, time, ...]` outputs `y` that a recurrence has computed from `x`."""
    return stood_in(y, _recurrent, x)


def _recurrent(y: Tree, x: Any) -> Tree:
    """The real outputs reach no later layer, which would magnify their rounding."""

    def digest(leaf: Array) -> Float[Array, "batch time digest"]:
        flat = leaf.reshape(*leaf.shape[:2], -1).real.astype(jnp.float32)
        flat = jnp.pad(flat, ((0, 0), (0, 0), (0, -flat.shape[-1] % DIGEST)))
        return flat.reshape(*flat.shape[:2], -1, DIGEST).sum(-2)

    RECURRENCE.bind(sum(map(digest, jax.tree.leaves(y))))
    return _spread(_summary(x, 2), y)
