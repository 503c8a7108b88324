"""`accelerate`: traces a call of a model once, and runs it rewritten."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax._src import config, debugging
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from flax_cached_attn.core.jaxprs import equations
from flax_cached_attn.core.quantized import DEQUANTIZE, dequantized
from flax_cached_attn.fusion.stages import fused
from flax_cached_attn.kernels.backend import XLA_ONLY
from flax_cached_attn.kernels.copies import Write
from flax_cached_attn.kernels.lowering import chooser_of
from flax_cached_attn.kernels.matmul import FLOATS
from flax_cached_attn.rewriting.interpreter import evaluate
from flax_cached_attn.rewriting.views import View, built

Result = TypeVar("Result")
_PRINTING = (debugging.DebugEffect, debugging.OrderedDebugEffect)


def accelerate(function: Callable[..., Result]) -> Callable[..., Result]:
    """Gives a function that calls a model the fast path that `generate` has.

    Its matmuls and lookups read the weights as they are stored, and a scan over layers updates
    their cache in place. Results are the same to rounding, and so are derivatives.

    Args:
        function: A pure function that returns arrays. Its first argument holds the weights, which
            may come from `quantize`. It is traced at every call, so use the result under `jit`.
    """

    @functools.wraps(function)
    def accelerated(weights: Any, /, *args: Any, **kwargs: Any) -> Result:
        return rewritten(lambda weights: function(dequantized(weights), *args, **kwargs), weights)

    return accelerated


def rewritten(
    function: Callable[..., Result],
    weights: Any,
    *others: Any,
    inspect: Callable[[ClosedJaxpr, Result], None] | None = None,
) -> Result:
    """`function(weights, *others)` on the fast path. It may take more arrays from its closure.

    `inspect` is shown the function's trace and the types of its result, before anything runs.
    """
    leaves, structure = jax.tree.flatten(weights)
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray)}

    def of_arrays(traced: list[Any], *others: Any) -> Result:
        given = dict(zip(arrays, traced, strict=True))
        weights = jax.tree.unflatten(structure, [given.get(i, x) for i, x in enumerate(leaves)])
        return function(weights, *others)

    # With `jax_scan3`, a scan would be a loop over mutable arrays, in which no stack can be found.
    with config.scan3(False):
        closed, shapes = jax.make_jaxpr(of_arrays, return_shape=True)([*arrays.values()], *others)
        if inspect is not None:
            inspect(closed, shapes)
        backend = _backend_for(closed)
        if backend is None:
            outputs = jaxpr_as_fun(closed)(*arrays.values(), *jax.tree.leaves(others))
        else:
            outputs = _run(closed, backend, [*arrays.values()], jax.tree.leaves(others))
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _backend_for(closed: Any) -> str | None:
    """The backend of the model's attention layers, or `None` if it is to run as it was written."""
    if not all(isinstance(effect, _PRINTING) for effect in closed.effects):
        warnings.warn(
            "The model runs without the fast path, because it has side effects other than those "
            "of `jax.debug`, such as an `io_callback` or the use of a `jax.Ref`.",
            stacklevel=2,
        )
        return None
    if not all(map(_is_ordinary, [*closed.in_avals, *closed.out_avals])):
        return None
    found = list(equations(closed))
    if not all(_is_ordinary(v.aval) for equation in closed.eqns for v in equation.outvars):
        return None
    backends = {write.backend for write in map(chooser_of, found) if isinstance(write, Write)}
    if not backends or not backends <= XLA_ONLY:
        return "auto"
    # Without the rewriter, 8-bit weights would be expanded.
    return "xla" if any(equation.primitive is DEQUANTIZE for equation in found) else None


def _is_ordinary(aval: Any) -> bool:
    """Not so an array of symbolic shape, or one whose type says how it is split over devices."""
    return (
        isinstance(aval, jax.core.ShapedArray)
        and all(isinstance(size, int) for size in aval.shape)
        and not (aval.sharding.mesh.explicit_axes or aval.mat.varying)
    )


def _run(closed: Any, backend: str, weights: list[Any], others: list[Any]) -> Sequence[Any]:
    """Runs the rewritten program, except under differentiation, where the original runs."""
    jaxpr, count = closed.jaxpr, len(closed.consts)

    def original(*inputs: Any) -> list[Any]:
        return jax.core.eval_jaxpr(jaxpr, inputs[:count], *inputs[count:])

    @jax.custom_jvp
    def program(*inputs: Any) -> list[Any]:
        return fused(lambda: on_views(inputs), backend)

    def on_views(inputs: Sequence[Any]) -> list[Any]:
        end = count + len(weights)
        views = [*(View.of(x) if _is_matrix(x) else x for x in inputs[count:end]), *inputs[end:]]
        if jaxpr.is_high:  # Flags such as `jax_remat3` wrap the operations that have rules here.
            plain = jax.jit(original).trace(*inputs).lojax.jaxpr
            outputs = evaluate(plain, [*inputs[:count], *views], backend)
        else:
            outputs = evaluate(jaxpr, views, backend, inputs[:count])
        return [built(output) for output in outputs]

    def derivative(inputs: Sequence[Any], tangents: Sequence[Any]) -> Any:
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

        def of_moving(changed: dict[int, Any]) -> list[Any]:
            return original(*(changed.get(i, x) for i, x in enumerate(inputs)))

        return jax.jvp(of_moving, ({i: inputs[i] for i in moving},), (moving,))

    program.defjvp(derivative, symbolic_zeros=True)
    return program(*closed.consts, *weights, *others)


def _is_matrix(array: Any) -> bool:
    is_weak = jax.typeof(array).weak_type
    return array.ndim >= 2 and array.size > 0 and array.dtype in FLOATS and not is_weak
