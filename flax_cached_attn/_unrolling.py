"""Unrolls the scans that run over stacks of arrays, so that those stacks are never built.

A scan copies each slice of its input out and each slice of its output in, which for a stack of
layers is the whole cache twice at every step. `stack_layers` and `unstack_layers` mark where arrays
enter and leave a function, and `without_stacking` hands each one straight to its own iteration.
An operation that it does not know is given the real stack, so the result is always the same.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal, jaxpr_as_fun
from jaxtyping import Array, Shaped

# Operations that only call their `jaxpr`. No gradient is taken, so `remat` is one.
_CALLS = ("jit", "remat2")


@jax.jit
def stack_layers(*layers: Shaped[Array, "*shape"]) -> Shaped[Array, "layers *shape"]:
    return jnp.stack(layers)


@jax.jit
def unstack_layers(stack: Shaped[Array, "layers *shape"]) -> tuple[Shaped[Array, "*shape"], ...]:
    return jnp.unstack(stack)


def without_stacking(function: Callable[[], Any]) -> Any:
    """`function()`, which takes its arrays from its closure."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), map(_built, _evaluate(jaxpr, ())))


@dataclasses.dataclass(frozen=True, eq=False)
class _Stack:
    """A stack that has not been built. A layer is an array, or a further `_Stack`."""

    layers: Sequence[Any]


def _built(value: Any) -> Array:
    return jnp.stack([*map(_built, value.layers)]) if isinstance(value, _Stack) else value


def _slice(stack: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)


def _has_stack(values: Sequence[Any]) -> bool:
    return any(isinstance(value, _Stack) for value in values)


def _evaluate(closed: Any, arguments: Sequence[Any]) -> list[Any]:
    jaxpr = getattr(closed, "jaxpr", closed)
    constants = getattr(closed, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [v.val if isinstance(v, Literal) else values[v] for v in variables]

    for equation in jaxpr.eqns:
        with equation.ctx.manager:
            outputs = _apply(equation, read(equation.invars))
        values.update(zip(equation.outvars, outputs, strict=True))
    return read(jaxpr.outvars)


def _apply(equation: Any, inputs: list[Any]) -> Sequence[Any]:
    primitive, params = equation.primitive, equation.params
    name = params.get("name") if primitive.name == "jit" else None
    if name == "stack_layers":
        return [_Stack(inputs)]
    if _has_stack(inputs):
        if name == "unstack_layers":
            return inputs[0].layers
        if primitive.name in _CALLS:
            return _evaluate(params["jaxpr"], inputs)
        if primitive.name == "scan":
            return _unrolled(equation, inputs)
    outputs = primitive.bind(*map(_built, inputs), **primitive.get_bind_params(params))
    return outputs if primitive.multiple_results else [outputs]


def _unrolled(scan: Any, inputs: list[Any]) -> list[Any]:
    """A scan takes constants, a carry and stacks, and gives the carry and stacks."""
    body, order = scan.params["jaxpr"], -1 if scan.params["reverse"] else 1

    def count_unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(v.aval.shape == aval.shape for v, aval in zip(outer, inner, strict=True))

    carried = count_unstacked(scan.outvars, body.out_avals)
    fixed = count_unstacked(scan.invars, body.in_avals) - carried
    constants, carry, stacks = inputs[:fixed], inputs[fixed:][:carried], inputs[fixed + carried :]
    # Under `jit`, the iterations share one trace and one lowering.
    shared, nested = jax.jit(jaxpr_as_fun(body)), functools.partial(_evaluate, body)
    slices = []
    for i in range(scan.params["length"])[::order]:
        # With the index hidden, XLA treats the weights as it does in a scan: it compiles each
        # operation once, and holds no more than one layer's slices at a time.
        index, carry = lax.optimization_barrier((jnp.int32(i), carry))
        parts = [x.layers[i] if isinstance(x, _Stack) else _slice(x, index) for x in stacks]
        arguments = [*constants, *carry, *parts]
        outputs = nested(arguments) if _has_stack(arguments) else shared(*arguments)
        carry = outputs[:carried]
        slices.append(outputs[carried:])
    return [*carry, *(_Stack(layers[::order]) for layers in zip(*slices, strict=True))]
