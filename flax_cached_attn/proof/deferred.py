"""Arrays that are computed only at the indices that are read.

A mask for 32,000 tokens has a billion elements in each row, and their logits have more. Nearly
always any part of such an array can be computed alone. XLA cannot be relied on to do that.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from flax_cached_attn.core.jaxprs import Values, as_written
from flax_cached_attn.proof.operations import ELEMENTWISE

# One array of integers for each axis. They have one rank, and broadcast against one another.
Index = tuple[Int[Array, "..."], ...]


@dataclasses.dataclass(eq=False)
class Deferred:
    """An array of this shape, whose elements at an index are `compute(index)`."""

    shape: tuple[int, ...]
    compute: Callable[[Index], Array]
    _latest: tuple[Index, Array] | None = None


def read(array: Deferred | Array, index: Index) -> Array:
    """`array[index]`, in a shape that broadcasts to the index's. An axis of size 1 is broadcast."""
    if not isinstance(array, Deferred):
        if not jnp.ndim(array):
            return array
        sizes = zip(index, array.shape, strict=True)
        return jnp.asarray(array)[tuple(at if size > 1 else _zero(at) for at, size in sizes)]
    if array._latest is None or array._latest[0] is not index:
        array._latest = index, array.compute(index)
    return array._latest[1]


def indices(shape: Sequence[int]) -> Index:
    """The index of every element of an array of this shape."""
    return tuple(jnp.indices(shape, jnp.int32, sparse=True))


def whole(array: Deferred | Array) -> Array:
    if not isinstance(array, Deferred):
        return array
    return jnp.broadcast_to(read(array, indices(array.shape)), array.shape)


def deferring(equation: Any, inputs: Values, is_large: bool) -> Values:
    """The results of one operation. A large one is deferred if it can be."""
    aval = equation.outvars[0].aval
    # If an operand of its size is held whole, as activations are, so is this.
    is_held = any(not isinstance(x, Deferred) and np.size(x) >= aval.size for x in inputs)
    is_product = equation.primitive.name == "dot_general"
    if is_large and (is_product or not is_held) and (compute := _by_index(equation, inputs)):
        return [Deferred(aval.shape, compute)]
    return as_written(equation, [*map(whole, inputs)])


def _by_index(equation: Any, inputs: Values) -> Callable[[Index], Array] | None:
    name, params, aval = equation.primitive.name, equation.params, equation.outvars[0].aval

    def elementwise(index: Index) -> Array:
        operands = [read(x, index) for x in inputs]
        shape = jnp.broadcast_shapes(*map(jnp.shape, operands))
        return as_written(equation, [jnp.broadcast_to(x, shape) for x in operands])[0]

    def moved(axes: Sequence[int | None]) -> Callable[[Index], Array]:
        """`axes` has the result's axis for each of the operand's, or `None` for one of size 1."""
        return lambda index: read(
            inputs[0], tuple(_zero(index[0]) if axis is None else index[axis] for axis in axes)
        )

    def stacked(index: Index) -> Array:
        axis = params["axis"]
        others = (*index[:axis], *index[axis + 1 :])
        which, *parts = jnp.broadcast_arrays(index[axis], *(read(x, others) for x in inputs))
        return lax.select_n(which, *parts)

    def some_columns(axis: int, index: Index) -> Array:
        """Of a product whose last axis is this one of its second operand."""
        columns, (x, weights) = index[-1], map(whole, inputs)
        (product,) = as_written(equation, [x, jnp.take(weights, columns.ravel(), axis)])
        return read(product, (*index[:-1], jnp.arange(columns.size).reshape(columns.shape)))

    if name == "dot_general":
        (_, summed), (_, batch) = params["dimension_numbers"]
        free = [a for a in range(equation.invars[1].aval.ndim) if a not in (*summed, *batch)]
        return functools.partial(some_columns, free[-1]) if free else None
    if name in ("sharding_constraint", "layout_constraint", "reshard"):
        return lambda index: read(inputs[0], index)
    if name in ELEMENTWISE:
        return elementwise
    if name == "stack":
        return stacked
    if name == "tile":
        sizes = equation.invars[0].aval.shape
        return lambda index: read(inputs[0], tuple(map(jnp.remainder, index, sizes)))
    if name == "iota":
        return lambda index: index[params["dimension"]].astype(params["dtype"])
    if name == "broadcast_in_dim":
        pairs = zip(params["broadcast_dimensions"], equation.invars[0].aval.shape, strict=True)
        return moved([axis if size > 1 else None for axis, size in pairs])
    if name == "transpose":
        return moved([params["permutation"].index(axis) for axis in range(aval.ndim)])
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        old = equation.invars[0].aval.shape
        axes = [axis for axis, size in enumerate(aval.shape) if size > 1]
        if [size for size in old if size > 1] == [aval.shape[axis] for axis in axes]:
            return moved([axes.pop(0) if size > 1 else None for size in old])
    return None


def _zero(like: Array) -> Array:
    return jnp.zeros((1,) * like.ndim, like.dtype)
