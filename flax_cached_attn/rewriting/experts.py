"""Matmuls of a mixture of experts that read only the chosen experts, as they are stored.

They serve `lax.ragged_dot`, and a product with `weights[chosen]`, on a CPU's native kernel.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from flax_cached_attn.core.jaxprs import as_written
from flax_cached_attn.kernels import mapped, native
from flax_cached_attn.kernels.call import may_round_inputs
from flax_cached_attn.kernels.lowering import Target, by_target
from flax_cached_attn.kernels.native import matmul as native_matmul
from flax_cached_attn.rewriting import reads
from flax_cached_attn.rewriting.views import Deferred, View, built

_FLOATS = (jnp.float32, jnp.bfloat16)


@dataclasses.dataclass(frozen=True, eq=False)
class Chosen(Deferred):
    """`view[ids]`, of a stack of matrices. It is NaN for an id outside the stack if it `fills`."""

    view: View
    ids: Int[Array, "*ids"]
    fills: bool

    def built(self) -> Array:
        found = reads.rows(self.view, self.ids, "auto")
        return self.filled(self.view.built()[self.clamped] if found is None else found)

    @property
    def clamped(self) -> Int[Array, "*ids"]:
        return self.ids.clip(0, self.view.shape[0] - 1)

    def filled(self, values: Float[Array, "..."]) -> Array:
        inside = lax.expand_dims(self.ids == self.clamped, range(self.ids.ndim, values.ndim))
        return jnp.where(inside, values, jnp.nan) if self.fills else values


def are_served(view: View, backend: str) -> bool:
    """Whether this is a stack of matrices that the kernel reads."""
    return (
        len(view.order) == 3
        and view.order[0] == 0
        and min(view.shape[1:]) >= reads.LEAST_SIDE
        and view.dtype in _FLOATS
        and (view.scales or (view.data.dtype in _FLOATS and view.rounded in (None, jnp.bfloat16)))
        and all(1 in scale.shape[1:] for scale in view.scales)
        and native.is_allowed(backend)
        and Target.default().platform == "cpu"
    )


def ragged_dot(equation: Any, x: Array, view: View, sizes: Int[Array, " experts"]) -> Array | None:
    params, dtype = equation.params, equation.outvars[0].aval.dtype
    numbers = params["ragged_dot_dimension_numbers"]
    (of_x, summed), (batch, _) = numbers.dot_dimension_numbers
    axes = (*of_x, *numbers.lhs_ragged_dimensions, *numbers.rhs_group_dimensions, *batch)
    if (
        x.ndim != 2
        or axes != (1, 0, 0)
        or params["group_offset"] is not None
        or not _suits(equation, x)
    ):
        return None

    def fast(view: View, x: Array, sizes: Array) -> Array:
        rows = lax.broadcasted_iota(sizes.dtype, (len(x), len(sizes)), 0)
        ids = (rows >= sizes.cumsum()[None]).sum(1, jnp.int32)
        return _products(x, view, ids, summed[0], params["precision"]).astype(dtype)

    def plain(view: View, x: Array, sizes: Array) -> Array:
        return as_written(equation, [x, view.built(), sizes])[0]

    return _either(fast, plain, view, x, sizes)


def dot_general(equation: Any, operands: Sequence[Any]) -> Array | None:
    """Of `Chosen` matrices, where the axes of their ids may be batched, summed or free."""
    params, side = equation.params, int(isinstance(operands[1], Chosen))
    chosen, x = operands[side], jnp.asarray(built(operands[1 - side]))
    summed, batch = (
        dict(zip(p[side], p[1 - side], strict=True)) for p in params["dimension_numbers"]
    )
    count, paired, fills = chosen.ids.ndim, summed | batch, chosen.fills
    inner = [axis for axis in paired if axis >= count]
    if len(inner) != 1 or inner[0] in batch or not _suits(equation, x):
        return None
    free = [axis for axis in range(x.ndim) if axis not in paired.values()]

    def fast(view: View, x: Array, ids: Array) -> Array:
        chosen, order = Chosen(view, ids, fills), [paired[axis] for axis in sorted(paired)]
        x = x.transpose(*order[:-1], *free, order[-1])
        x = lax.expand_dims(x, [axis for axis in range(count) if axis not in paired])
        rows = ids.shape + x.shape[count:-1]
        x = jnp.broadcast_to(x, (*rows, x.shape[-1])).reshape(-1, x.shape[-1])
        each = lax.broadcast_in_dim(chosen.clamped, rows, range(count)).ravel()
        y = _products(x, view, each, inner[0] - count + 1, params["precision"])
        y = chosen.filled(y.reshape(*rows, -1)).sum([axis for axis in summed if axis < count])
        # Axes are named by their number among the ids, or by the input's as a negative number.
        of_x, of_ids = [-1 - axis for axis in free], [a for a in range(count) if a not in summed]
        own = [*(axis for axis in of_ids if axis not in batch), count]
        wanted = [*batch, *(of_x + own if side else own + of_x)]
        y = y.transpose([[*of_ids, *of_x, count].index(name) for name in wanted])
        return y.astype(equation.outvars[0].aval.dtype)

    def plain(view: View, x: Array, ids: Array) -> Array:
        return as_written(equation, [Chosen(view, ids, fills).built(), x][:: 1 - 2 * side])[0]

    return _either(fast, plain, chosen.view, x, chosen.ids)


def _suits(equation: Any, x: Array) -> bool:
    names_algorithm = isinstance(
        equation.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset
    )
    result = equation.outvars[0].aval
    return result.size and x.dtype in _FLOATS and result.dtype in _FLOATS and not names_algorithm


def _either(
    fast: Callable[..., Array], plain: Callable[..., Array], view: View, *arrays: Array
) -> Array:
    """`fast` on one CPU, and otherwise `plain`. Both take the view and the arrays."""
    choose = _Either(fast, plain, view.replace(data=None, layer=None, scales=()))
    return by_target(
        choose, {"data": view.data, "layer": view.layer, "scales": view.scales}, *arrays
    )


@dataclasses.dataclass(frozen=True, eq=False)
class _Either:
    """Chooses for `_either`. `form` is the view without its arrays, which are the first operand."""

    fast: Callable[..., Array]
    plain: Callable[..., Array]
    form: View

    def __call__(self, target: Target) -> Callable[..., Array]:
        function = self.fast if target.is_one_cpu else self.plain
        return lambda held, *arrays: function(self.form.replace(**held), *arrays)

    def under_vmap(self, target: Target, *args: Any) -> Array:
        return mapped.each(self(target), *args)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Kernel:
    """The native kernel with these options, as a chooser so that it can serve `vmap`."""

    columns: int
    transposed: bool
    rounded: bool
    narrow: bool

    def __call__(self, target: Target) -> Callable[..., Array]:
        return functools.partial(native_matmul.experts, **vars(self))

    def under_vmap(
        self,
        target: Target,
        x: Float[Array, "#calls rows depth"],
        weights: Array,
        ids: Int[Array, "#calls rows"],
    ) -> Float[Array, "calls rows columns"]:
        calls, (rows, depth) = mapped.count(x, weights, ids), x.shape[1:]
        if not mapped.is_shared(weights):
            matrices = weights.size // (calls * depth * self.columns)
            starts = jnp.arange(calls, dtype=ids.dtype)[:, None] * matrices
            ids = jnp.where(ids < 0, ids, starts + ids)
        x, ids = (mapped.as_rows(array, calls, rows) for array in (x, ids))
        return by_target(self, x, weights, ids).reshape(calls, rows, self.columns)


def _products(
    x: Float[Array, "rows depth"], view: View, ids: Int[Array, " rows"], axis: int, precision: Any
) -> Float[Array, "rows columns"]:
    """Each row times its matrix, summed over that `axis` of the view; zeros for no matrix."""
    narrow = may_round_inputs(precision) if view.scales else x.dtype == view.dtype == jnp.bfloat16
    summed, x, of_result = view.order[axis], x.astype(jnp.float32), []
    for scale in view.scales:
        factors = jnp.take(scale.reshape(len(scale), -1), ids, axis=0, mode="clip")
        if scale.shape[summed] > 1:
            x *= factors
        else:
            of_result.append(factors)
    kernel = _Kernel(
        columns=view.stored_shape[3 - summed],
        transposed=summed == 2,
        rounded=view.rounded is not None and not view.scales,
        narrow=bool(narrow),
    )
    y = by_target(kernel, x, view.data, jnp.where(ids < view.shape[0], view.position(ids), -1))
    for factors in of_result:
        y *= factors
    return y
