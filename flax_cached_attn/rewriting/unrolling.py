"""Unrolls the scans that run over stacks of arrays, so that those stacks are never built.

A scan copies each slice of its input out and each slice of its output in, which for a stack of
layers is the whole cache twice at every step. `stack_layers` and `unstack_layers` mark where arrays
enter and leave a function, and `without_stacking` hands each one straight to its own iteration.
An operation that it does not know is given the real stack, so the result is always the same.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax._src import config
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Array, Shaped

from flax_cached_attn.core.jaxprs import as_written, interpret, scan_counts
from flax_cached_attn.core.markers import marker

STACK_LAYERS = marker("fca_stack_layers", lambda *layers: [jnp.stack(layers)])
UNSTACK_LAYERS = marker("fca_unstack_layers", jnp.unstack)
# Operations that only call their `jaxpr`. No gradient is taken, so `remat` is one.
_CALLS = ("jit", "remat2")


def stack_layers(*layers: Shaped[Array, "*shape"]) -> Shaped[Array, "layers *shape"]:
    return STACK_LAYERS.bind(*layers)[0]


def unstack_layers(stack: Shaped[Array, "layers *shape"]) -> tuple[Shaped[Array, "*shape"], ...]:
    return tuple(UNSTACK_LAYERS.bind(stack))


def without_stacking(function: Callable[[], Any]) -> Any:
    """`function()`, which takes its arrays from its closure."""
    with config.remat3(False):  # which would hide a scan
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), map(_built, interpret(jaxpr, (), _apply)))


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


def _apply(equation: Any, inputs: list[Any]) -> Sequence[Any]:
    primitive, params = equation.primitive, equation.params
    if primitive is STACK_LAYERS:
        return [_Stack(inputs)]
    if _has_stack(inputs):
        if primitive is UNSTACK_LAYERS:
            return inputs[0].layers
        if primitive.name in _CALLS:
            return interpret(params["jaxpr"], inputs, _apply)
        if primitive.name == "scan":
            return _unrolled(equation, inputs)
    return as_written(equation, [*map(_built, inputs)])


def _unrolled(scan: Any, inputs: list[Any]) -> list[Any]:
    body, order = scan.params["jaxpr"], -1 if scan.params["reverse"] else 1
    fixed, carried = scan_counts(scan)
    constants, carry, stacks = inputs[:fixed], inputs[fixed:][:carried], inputs[fixed + carried :]
    # Under `jit`, the iterations share one trace and one lowering.
    shared, slices = jax.jit(jaxpr_as_fun(body)), []
    for i in range(scan.params["length"])[::order]:
        # With the index hidden, XLA treats the weights as it does in a scan: it compiles each
        # operation once, and holds no more than one layer's slices at a time.
        index, carry = lax.optimization_barrier((jnp.int32(i), carry))
        parts = [x.layers[i] if isinstance(x, _Stack) else _slice(x, index) for x in stacks]
        arguments = [*constants, *carry, *parts]
        is_nested = _has_stack(arguments)
        outputs = interpret(body, arguments, _apply) if is_nested else shared(*arguments)
        carry = outputs[:carried]
        slices.append(outputs[carried:])
    return [*carry, *(_Stack(layers[::order]) for layers in zip(*slices, strict=True))]
