"""Marks a function's calls in a trace, so that an interpreter can tell them from any other."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array


def marker(name: str, function: Callable[..., Sequence[Array]]) -> Primitive:
    """A primitive that computes `function`, which maps arrays to a sequence of arrays.

    `vmap` and differentiation put the function's own operations in its place. So wherever the
    primitive is found, its operands mean what they meant to the function.
    """
    compiled = jax.jit(function)

    def batched(axis: Any, operands: Sequence[Array], axes: Sequence[int | None]) -> Any:
        results = jax.vmap(function, tuple(axes), axis_size=axis.size)(*operands)
        return results, [0] * len(results)

    def derivative(operands: Sequence[Array], tangents: Sequence[Any]) -> Any:
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

        def of_moving(changed: dict[int, Array]) -> Sequence[Array]:
            return function(*(changed.get(i, x) for i, x in enumerate(operands)))

        return jax.jvp(of_moving, ({i: operands[i] for i in moving},), (moving,))

    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(compiled)
    primitive.def_abstract_eval(lambda *types: compiled.trace(*types).jaxpr.out_avals)
    batching.fancy_primitive_batchers[primitive] = batched
    ad.primitive_jvps[primitive] = derivative
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=True))
    return primitive
